# A Prometheus rule file, which works as it is. The chart narrows each selector to one hub.
groups:
  - name: gpu-spawner
    rules:
      - alert: GpuSpawnerSnapshotStale
        # A watch that has never worked has no age. Only that of the hub's own servers is always permitted.
        expr: >-
          gpu_spawner_snapshot_age_seconds{namespace=~".*"} > 60
          or gpu_spawner_watch_up{namespace=~".*", watch="servers"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The hub cannot read {{ $labels.watch }} from Kubernetes.
          description: It no longer knows which GPUs are free or who holds them. The hub's log says why.

      - alert: GpuSpawnerLedgerNotWriting
        expr: gpu_spawner_ledger_writing{namespace=~".*"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The hub cannot write its ledger of GPU-hours.
          description: Records are kept in memory, and a restart would lose them. The hub's log says why.

      - alert: GpuSpawnerConfigRefused
        expr: gpu_spawner_config_valid{namespace=~".*"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The hub's gpu_config has an error, and is not in force.
          description: The hub could not start again with this file. Its page /hub/gpu/admin shows the error.

      - alert: GpuSpawnerNeedsRestart
        expr: gpu_spawner_config_needs_restart{namespace=~".*"} == 1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: A change to gpu_config waits for a restart of the hub.
          description: The hub's page /hub/gpu/admin names the keys.

      - alert: GpuSpawnerServersFailing
        expr: >-
          sum without (reason)
          (increase(gpu_spawner_refusals_total{namespace=~".*", reason=~"pod_failed|unavailable"}[15m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: GPU servers keep failing to start.
          description: The cause is not a shortage or a limit. The hub's log has what each user was told.

      - alert: GpuSpawnerLongWaits
        # A server that runs while it waits may stay in line for days, and keeps nobody from working.
        expr: gpu_spawner_longest_blocked_wait_seconds{namespace=~".*"} > 600
        for: 10m
        labels: {severity: info}
        annotations:
          summary: Users wait more than 10 minutes for a GPU, with no server meanwhile.
          description: The hub's page /hub/gpu/admin shows the line, and who holds the GPUs.

      - alert: GpuSpawnerIdleWhileFull
        expr: gpu_spawner_idle_gpus{namespace=~".*"} > 0 and gpu_spawner_free_gpus{namespace=~".*"} == 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: No {{ $labels.mode }} {{ $labels.model }} is free, while some are idle.
          description: Stop idle servers at /hub/gpu/admin, or set `idle` in gpu_config.
