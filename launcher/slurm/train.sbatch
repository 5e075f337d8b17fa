#!/bin/bash
# Asks for more nodes than the job needs, checks them all, and trains on those that passed together.
#
#     sbatch --nodes=17 train.sbatch train.py --epochs 3     16 nodes and a spare
#     SPARES=2 sbatch --nodes=18 train.sbatch train.py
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
ranks=${SLURM_GPUS_ON_NODE:-1}
port=${MASTER_PORT:-29500}
good=$(mktemp)
trap 'rm -f "$good"' EXIT

# With too few good nodes this fails, and the job ends here with the reasons in its log.
preflight check --need "$need" --good-hosts "$good" --output "preflight-$SLURM_JOB_ID.json" \
    --python "$(command -v python3)" --nproc-per-node "$ranks" --master-port "$port"

srun --nodes="$need" --ntasks="$need" --nodelist="$(paste -s -d , "$good")" --kill-on-bad-exit \
    sh -c 'exec torchrun --node-rank "$SLURM_NODEID" "$@"' sh \
    --nnodes "$need" --nproc-per-node "$ranks" --master-addr "$(head -n 1 "$good")" --master-port "$port" "$@"
