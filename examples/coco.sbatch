#!/bin/bash
# COCO on two machines of four cards. From the checkout: sbatch examples/coco.sbatch /path/to/coco
# NOT RUN on a cluster. The run's folder must be on a disk that the first machine of any job can see.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --time=24:00:00
# The signal saves the run before the time is up. Submitting the job again goes on from there.
#SBATCH --signal=TERM@120
set -euo pipefail
# torchrun would kill the ranks 30 s after the signal, which a slow disk may need for the save.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=110

run=runs/coco
if [ -e "$run/last.pt" ]; then
    flags=(--resume "$run")
else
    flags=(--cfg timm-anchor-free --data "coco=$1" --hyp examples/coco.yaml --out "$run")
fi

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
# Some versions of Slurm do not pass --cpus-per-task on to srun, and would give each machine's ranks one core.
srun --cpus-per-task "$SLURM_CPUS_PER_TASK" torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node 4 \
    --rdzv-backend c10d --rdzv-endpoint "$first:29500" --rdzv-id "$SLURM_JOB_ID" \
    train.py "${flags[@]}"
