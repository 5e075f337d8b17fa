#!/usr/bin/env bash
# Train over SSH on the first NEED of HOSTS that pass together: launch-with-spares.sh 'n[1-4]' 2 train.py
# The nodes must see this folder and this Python under the same paths.
set -euo pipefail
hosts=$1 need=$2
shift 2

good=$(mktemp)
trap 'rm -f "$good"' EXIT
preflight check "$hosts" --need "$need" --nproc-per-node "${NPROC:-1}" --good-hosts "$good"
mapfile -t nodes <"$good"

launches=()
for rank in "${!nodes[@]}"; do
    printf -v command '%q ' "$(command -v torchrun)" --nnodes "$need" --node-rank "$rank" \
        --nproc-per-node "${NPROC:-1}" --master-addr "${nodes[0]}" "$@"
    ssh -n "${nodes[rank]}" "cd $(printf %q "$PWD") && $command" &
    launches+=($!)
done
for launch in "${launches[@]}"; do wait "$launch"; done
