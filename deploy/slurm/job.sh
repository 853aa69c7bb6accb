#!/usr/bin/env bash
# Runs a training command until it has finished, through time limits, preemptions and crashes.
#
#   sbatch --nodes=8 --ntasks-per-node=1 job.sh torchrun --nproc-per-node=8 train.py
#   sbatch --nodes=8 --ntasks-per-node=8 job.sh python train.py
#
# Write the loop with ckpt.steps and rescue=True, or rescue="hosts" to survive a node's failure too.
# The warning before the time limit must leave time for two steps and a save.
#
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# Where PyTorch's ranks and torchrun's agents meet. Jobs that share a node get different ports.
read -r MASTER_ADDR < <(scontrol show hostnames)
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
export PET_MASTER_ADDR=$MASTER_ADDR PET_MASTER_PORT=$MASTER_PORT PET_NNODES=$SLURM_JOB_NUM_NODES
# Slurm kills a job 30 s after its SIGTERM, which may be too soon for the steps that are left.
# shellcheck disable=SC2016
task='PET_NODE_RANK=$SLURM_NODEID exec tiepoint run --rescue-after=10 "$@"'
# In an array, one task's own id stands for all of them.
job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}

# srun passes the warning on. The ranks get Slurm's SIGTERM themselves, and need srun to live.
trap 'warned=true; kill -USR1 $!' USR1
trap : TERM
for _ in 1 2 3; do
  srun --kill-on-bad-exit bash -c "$task" task "$@" &
  while kill -0 $! 2>/dev/null; do wait $!; done
  wait $!
  status=$?
  [[ $status != 0 && $status != 127 ]] || break
  # A job that has been cancelled must not come back.
  until state=$(squeue --noheader --jobs="$job" --format=%T); do sleep 5; done
  [[ $state == RUNNING ]] || break
  if [[ $status == 75 || ${warned:-} ]]; then exec scontrol requeue "$job"; fi
done
exit "$status"
