#!/usr/bin/env bash
# Starts torchrun on each of PREFLIGHT_HOSTS, which `preflight run --watch` sets, and ends when the first one fails.
# The nodes must see this folder and this Python under the same paths.
set -euo pipefail
IFS=, read -ra nodes <<<"$PREFLIGHT_HOSTS"

for rank in "${!nodes[@]}"; do
    # ssh passes on no variables. Those that start with PYTHON bring preflight's hook into the ranks.
    printf -v command '%q ' env PYTHONPATH="${PYTHONPATH-}" PYTHON_PREFLIGHT_WATCH="$PYTHON_PREFLIGHT_WATCH" \
        ${PYTHON_PREFLIGHT:+PYTHON_PREFLIGHT="$PYTHON_PREFLIGHT"} \
        "$(command -v torchrun)" --nnodes "${#nodes[@]}" --node-rank "$rank" --nproc-per-node "${NPROC:-1}" \
        --master-addr "${nodes[0]}" "$@"
    ssh -n "${nodes[rank]}" "cd $(printf %q "$PWD") && $command" &
done
for _ in "${nodes[@]}"; do wait -n; done
