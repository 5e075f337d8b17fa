# Prometheus alert rules for a check that runs every ten minutes: `for: 15m` asks for two runs in a row.
groups:
  - name: preflight
    rules:
      - alert: PreflightNodeBad
        expr: preflight_problem{status="fail", blame="node"} == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.host }} fails {{ $labels.check }}"
          description: "`preflight history {{ $labels.host }} --history history.db` says why, and report.html has the fix."

      # One alert for a check: a split fabric would otherwise raise one for every node.
      - alert: PreflightLinkBad
        expr: count without (host) (preflight_problem{status="fail", blame="link"}) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.check }} fails between healthy nodes ({{ $value }} involved)"

      - alert: PreflightNodeDegraded
        expr: preflight_problem{status="warn", blame="node"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.host }} has a warning in {{ $labels.check }}"

      # A refused key, say, hides a node's faults and ends its other alerts. That is no recovery.
      - alert: PreflightNodeUnchecked
        expr: >
          count without (check, status, blame) (
            preflight_problem{status="unknown"} or preflight_problem{check=~"node[.].*", blame="job"}
          ) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.host }} could not be fully checked"

      # The node exporter serves a file for ever, however old it is.
      - alert: PreflightStale
        expr: time() - preflight_last_run_timestamp_seconds > 30 * 60
        labels: {severity: warning}
        annotations:
          summary: "preflight's metrics are more than 30 minutes old"

      - alert: PreflightAbsent
        expr: absent(preflight_last_run_timestamp_seconds)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "no node exporter serves preflight's metrics"
