#!/bin/bash
# Asks for more nodes than the job needs, and trains on those that pass together. If the job dies or hangs, it is
# started again, on a spare where a node was at fault. The program must resume from its own checkpoint.
#
#     sbatch --nodes=17 train.sbatch train.py --epochs 3     16 nodes and a spare
#     SPARES=2 RESTARTS=5 STALL=600 sbatch --nodes=18 train.sbatch train.py
#
# Submit it from an environment that has preflight and torchrun on its PATH.
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --no-kill
set -euo pipefail

: "${1:?usage: sbatch train.sbatch PROGRAM [ARGUMENTS...]}"
need=$((SLURM_JOB_NUM_NODES - ${SPARES:-1}))
printf -v program '%q ' "$@"

# With exec, the signals that Slurm sends this script reach preflight, which passes them on.
exec preflight run --need "$need" --restarts "${RESTARTS:-3}" --stall "${STALL:-300}" \
    --output "preflight-$SLURM_JOB_ID.json" --incidents "preflight-$SLURM_JOB_ID.jsonl" -- \
    srun --nodes="$need" --ntasks="$need" --nodelist='{hosts}' --kill-on-bad-exit bash -c \
    "exec torchrun --nnodes $need --node-rank \$SLURM_NODEID --nproc-per-node ${SLURM_GPUS_ON_NODE:-1} \
    --master-addr {master} --master-port ${MASTER_PORT:-29500} $program"
