# For `promtool test rules`, beside the rules that the chart makes for the namespace jupyterhub.
rule_files: [rules.yaml]
tests:
  - name: a watch that falls silent, and one that never worked, but not one that is not permitted
    interval: 1m
    input_series:
      - {series: 'gpu_spawner_snapshot_age_seconds{namespace="jupyterhub", watch="pods"}', values: 10x9 70+60x9}
      - {series: 'gpu_spawner_watch_up{namespace="jupyterhub", watch="servers"}', values: 0x7 1x12}
      - {series: 'gpu_spawner_watch_up{namespace="jupyterhub", watch="nodes"}', values: 0x20}
    promql_expr_test:
      - expr: &firing count by (alertname, watch, model) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples: [{labels: '{alertname="GpuSpawnerSnapshotStale", watch="servers"}', value: 1}]
      - {expr: *firing, eval_time: 12m, exp_samples: []}
      - expr: *firing
        eval_time: 16m
        exp_samples: [{labels: '{alertname="GpuSpawnerSnapshotStale", watch="pods"}', value: 1}]

  - name: a ledger that stays down, but not a brief outage, nor another hub's
    interval: 1m
    input_series:
      - {series: 'gpu_spawner_ledger_writing{namespace="jupyterhub"}', values: 0x5 1x5 0x15}
      - {series: 'gpu_spawner_ledger_writing{namespace="other"}', values: 0x30}
    promql_expr_test:
      - {expr: *firing, eval_time: 15m, exp_samples: []}
      - {expr: *firing, eval_time: 23m, exp_samples: [{labels: '{alertname="GpuSpawnerLedgerNotWriting"}', value: 1}]}

  - name: a bad configuration that stays, but not one that is soon corrected, and a restart that is put off
    interval: 1m
    input_series:
      - {series: 'gpu_spawner_config_valid{namespace="jupyterhub"}', values: 0x3 1x5 0x10 1x60}
      - {series: 'gpu_spawner_config_needs_restart{namespace="jupyterhub"}', values: 1x80}
    promql_expr_test:
      - {expr: *firing, eval_time: 12m, exp_samples: []}
      - {expr: *firing, eval_time: 17m, exp_samples: [{labels: '{alertname="GpuSpawnerConfigRefused"}', value: 1}]}
      - {expr: *firing, eval_time: 65m, exp_samples: [{labels: '{alertname="GpuSpawnerNeedsRestart"}', value: 1}]}

  - name: failing pods, but not a full cluster or a single failure
    interval: 1m
    input_series:
      - {series: 'gpu_spawner_refusals_total{namespace="jupyterhub", reason="taken"}', values: 0+5x40}
      - {series: 'gpu_spawner_refusals_total{namespace="jupyterhub", reason="pod_failed"}', values: 0x9 1x10 1+1x19}
    promql_expr_test:
      - {expr: *firing, eval_time: 18m, exp_samples: []}
      - {expr: *firing, eval_time: 26m, exp_samples: [{labels: '{alertname="GpuSpawnerServersFailing"}', value: 1}]}

  - name: a long wait, but not one of a server that runs meanwhile
    interval: 1m
    input_series:
      - {series: 'gpu_spawner_longest_wait_seconds{namespace="jupyterhub"}', values: 7200+60x25}
      - {series: 'gpu_spawner_longest_blocked_wait_seconds{namespace="jupyterhub"}', values: 0+60x25}
    promql_expr_test:
      - {expr: *firing, eval_time: 15m, exp_samples: []}
      - {expr: *firing, eval_time: 22m, exp_samples: [{labels: '{alertname="GpuSpawnerLongWaits"}', value: 1}]}

  - name: idle GPUs of a full model, but not where some are free, or free is unknown
    interval: 1m
    input_series:
      - {series: 'gpu_spawner_idle_gpus{namespace="jupyterhub", model="A100", mode="exclusive"}', values: 2x70}
      - {series: 'gpu_spawner_free_gpus{namespace="jupyterhub", model="A100", mode="exclusive"}', values: 0x70}
      - {series: 'gpu_spawner_idle_gpus{namespace="jupyterhub", model="T4", mode="shared"}', values: 2x70}
      - {series: 'gpu_spawner_free_gpus{namespace="jupyterhub", model="T4", mode="shared"}', values: 1x70}
      - {series: 'gpu_spawner_idle_gpus{namespace="jupyterhub", model="V100", mode="exclusive"}', values: 2x70}
    alert_rule_test:
      - {alertname: GpuSpawnerIdleWhileFull, eval_time: 50m, exp_alerts: []}
      - alertname: GpuSpawnerIdleWhileFull
        eval_time: 65m
        exp_alerts:
          - exp_labels: {namespace: jupyterhub, model: A100, mode: exclusive, severity: info}
            exp_annotations:
              summary: No exclusive A100 is free, while some are idle.
              description: Stop idle servers at /hub/gpu/admin, or set `idle` in gpu_config.
