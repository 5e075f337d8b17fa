# For `promtool test rules`.
rule_files: [../../../launcher/cron/alerts.yml]
tests:
  - name: faults
    interval: 1m
    input_series:
      - {series: preflight_last_run_timestamp_seconds, values: 0+60x40}
      - {series: 'preflight_problem{host="n1", check="gpu.lost", status="fail", blame="node"}', values: 1x40}
      - {series: 'preflight_problem{host="n2", check="net.route", status="fail", blame="link"}', values: 1x40}
      - {series: 'preflight_problem{host="n3", check="net.route", status="fail", blame="link"}', values: 1x40}
      - {series: 'preflight_problem{host="n4", check="node.reachable", status="fail", blame="job"}', values: 1x40}
      - {series: 'preflight_problem{host="n5", check="host.shm", status="unknown", blame="none"}', values: 1x40}
      - {series: 'preflight_problem{host="n6", check="gpu.pcie", status="warn", blame="node"}', values: 1x40}
      - {series: 'preflight_problem{host="n7", check="gpu.busy", status="fail", blame="job"}', values: 1x40}
    promql_expr_test:
      - expr: count by (alertname, host) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="PreflightNodeBad", host="n1"}', value: 1}
      - expr: count by (alertname, host) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="PreflightNodeBad", host="n1"}', value: 1}
          - {labels: '{alertname="PreflightLinkBad"}', value: 1}
          - {labels: '{alertname="PreflightNodeUnchecked", host="n4"}', value: 1}
          - {labels: '{alertname="PreflightNodeUnchecked", host="n5"}', value: 1}
          - {labels: '{alertname="PreflightNodeDegraded", host="n6"}', value: 1}
  - name: the check stopped running
    interval: 1m
    input_series:
      - {series: preflight_last_run_timestamp_seconds, values: 0x40}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 25m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 35m
        exp_samples: [{labels: '{alertname="PreflightStale"}', value: 1}]
  - name: no metrics
    interval: 1m
    input_series: []
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 35m
        exp_samples: [{labels: '{alertname="PreflightAbsent"}', value: 1}]
