#!/usr/bin/env bash
# Runs a training command beside a coordinator and a writer on every node.
#
#   sbatch --nodes=8 --ntasks-per-node=8 job.sh /shared/checkpoints my-run python train.py
#
# The root is a shared folder or s3://BUCKET/PREFIX. The command finds its target in TIEPOINT_TARGET.
#
# Two minutes before the time limit the ranks get SIGUSR1. Give their Checkpointer
# stop_on=[signal.SIGUSR1], so that they save and stop, and the job is then put back into the queue.
# With rescue=True they use the keepers that are started here, which outlive the ranks' job step.
# Slurm's own SIGTERM ends the daemons too, so no save can follow it. For a preemption to give the same
# notice as the time limit, the cluster needs PreemptParameters=send_user_signal and a GraceTime.
#
#SBATCH --job-name=tiepoint
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append
set -euo pipefail

root=$1 run=$2
shift 2
coordinator=$SLURMD_NODENAME:${TIEPOINT_PORT:-7461}
listen=${TIEPOINT_LISTEN_HOST:-0.0.0.0}

# srun passes the environment on, so the token is in no file and on no command line.
TIEPOINT_TOKEN=$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')
export TIEPOINT_TOKEN TIEPOINT_TARGET=grpc://$coordinator/$run
export TIEPOINT_KEEPER=@tiepoint-slurm-$SLURM_JOB_ID-$RANDOM

# It exits if the port is taken.
exec {ready}< <(exec tiepointd --root "$root" --listen "$listen:${coordinator##*:}" --coordinate-only)
daemons=($!)
trap 'kill "${daemons[@]}"; wait' EXIT
read -r -u "$ready"

# Starts a program on every node, in a job step of its own, and waits for its first line.
on_each_node() {
  exec {ready}< <(exec srun --overlap --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" \
    --ntasks-per-node=1 --kill-on-bad-exit=0 --wait=0 --cpu-bind=none "$@")
  daemons+=($!)
  for ((node = 0; node < SLURM_JOB_NUM_NODES; ++node)); do read -r -t 300 -u "$ready"; done
}

# If a writer dies, the saves go on with the others.
on_each_node tiepointd --root "$root" --listen "$listen:0" --writer-of "$coordinator"
on_each_node tiepointd --keeper "$TIEPOINT_KEEPER"

srun --overlap "$@" &
training=$! warned=false status=0
# srun passes this signal on to its tasks.
trap 'warned=true; kill -USR1 "$training" 2>/dev/null || true' USR1
while kill -0 "$training" 2>/dev/null; do wait "$training" || true; done
wait "$training" || status=$?

# A rescue needs the keepers and the daemons for a little longer.
if ((status != 0)); then
  sleep 3
  while saves=$(tiepoint status "$TIEPOINT_TARGET") && [[ $saves != "no save is under way" ]]; do
    sleep 1
  done
fi
if $warned; then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
