#!/usr/bin/env bash
# Runs a training command beside a coordinator and a writer on every node.
#
#   sbatch --nodes=8 --ntasks-per-node=8 job.sh /shared/checkpoints my-run python train.py
#
# The root is a shared folder or s3://BUCKET/PREFIX. The command finds its target in TIEPOINT_TARGET.
#
#SBATCH --job-name=tiepoint
#SBATCH --requeue
set -euo pipefail

root=$1 run=$2
shift 2
coordinator=$SLURMD_NODENAME:${TIEPOINT_PORT:-7461}
listen=${TIEPOINT_LISTEN_HOST:-0.0.0.0}

# srun passes the environment on, so the token is in no file and on no command line.
TIEPOINT_TOKEN=$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')
export TIEPOINT_TOKEN TIEPOINT_TARGET=grpc://$coordinator/$run

# It exits if the port is taken.
exec {ready}< <(exec tiepointd --root "$root" --listen "$listen:${coordinator##*:}" --coordinate-only)
daemons=($!)
trap 'kill "${daemons[@]}"; wait' EXIT
read -r -u "$ready"

# If a writer dies, the saves go on with the others.
exec {ready}< <(exec srun --overlap --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" \
  --ntasks-per-node=1 --kill-on-bad-exit=0 --wait=0 --cpu-bind=none \
  tiepointd --root "$root" --listen "$listen:0" --writer-of "$coordinator")
daemons+=($!)
for ((node = 0; node < SLURM_JOB_NUM_NODES; ++node)); do read -r -t 300 -u "$ready"; done

srun --overlap "$@"
