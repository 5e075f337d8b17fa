#!/usr/bin/env bash
# Train over SSH on the first NEED of HOSTS that pass together: launch-with-spares.sh 'n[1-4]' 2 resume.py
# If one of them fails later, the job starts again on a spare.
set -euo pipefail
hosts=$1 need=$2
shift 2

exec preflight run "$hosts" --need "$need" --nproc-per-node "${NPROC:-1}" --restarts "${RESTARTS:-3}" \
    -- "$(dirname "$0")/launch-over-ssh.sh" "$@"
