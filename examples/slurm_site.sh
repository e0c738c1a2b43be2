#!/bin/bash
# One site as a Slurm job that requeues itself until the run has ended. The arguments are torchrun's:
#
#   sbatch --nodes 2 --gpus-per-node 8 --cpus-per-task 64 \
#     slurm_site.sh cluster_site.py s3://bucket/run-7 oslo /scratch/run-7
#
# The script that it runs must save on SIGTERM, and exit with 0 only once the run has ended.
#
#SBATCH --job-name=hsgd-site
#SBATCH --ntasks-per-node=1
#SBATCH --time=4:00:00
#SBATCH --signal=TERM@180
#SBATCH --requeue
#SBATCH --open-mode=append

set -u
# Restarts for any cause count, those that Slurm makes by itself too.
max_restarts=${MAX_RESTARTS:-20}
restarts=${SLURM_RESTART_COUNT:-0}
# torchrun kills its workers so long after SIGTERM. Keep it a little under --signal's seconds.
seconds_to_save=170

if (($# == 0)) || [[ ! $max_restarts =~ ^(0|[1-9][0-9]*)$ ]]; then
  echo "usage: [MAX_RESTARTS=20] [WORKERS_PER_NODE=gpu] sbatch slurm_site.sh SCRIPT [ARGUMENT...]" >&2
  exit 2
fi
if ((restarts > max_restarts)); then
  echo "Giving up: Slurm has restarted this job $restarts times, and MAX_RESTARTS is $max_restarts." >&2
  exit 1
fi

# On scancel and pre-emption this shell gets SIGTERM too, and must outlast the save.
trap : TERM

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
# Some releases of srun do not inherit --cpus-per-task. --wait ends nodes that outlive a failed one.
srun --cpus-per-task "${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit=0 --wait "$seconds_to_save" \
  torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${WORKERS_PER_NODE:-gpu}" \
  --rdzv-backend c10d --rdzv-endpoint "$first_node:$((20000 + SLURM_JOB_ID % 10000))" \
  --rdzv-id "$SLURM_JOB_ID.$restarts" --shutdown-timeout "$seconds_to_save" "$@"
status=$?

if ((status == 0)); then
  exit 0
elif [[ $(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T) != RUNNING ]]; then
  echo "Slurm is ending this job, and requeues it if that is due." >&2
elif ((restarts == max_restarts)); then
  echo "Giving up after $restarts restarts. The run has not ended." >&2
else
  # --requeue alone covers neither the time limit nor a failed step.
  echo "Requeueing: restart $((restarts + 1)) of at most $max_restarts." >&2
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
