# Prometheus rules for the metrics of `gputop-tests --metrics-file` (docs/reference/alerts.md).
# Check changes with: promtool test rules deploy/alerts.test.yml
groups:
  - name: gputop-tests
    rules:
      # A monitor that is killed leaves its last file behind, so rules about the present ask for a fresh one.
      - record: instance:gputop_monitor_fresh:count
        expr: >-
          count by (instance) (
            gputop_monitor_running == 1 and time() - gputop_last_update_timestamp_seconds < 120
          )

      - alert: GputopHang
        expr: gputop_verdict{verdict="hang"} and on (instance) instance:gputop_monitor_fresh:count
        labels:
          severity: critical
        annotations:
          summary: '{{ or $labels.test "A worker" }} is hung on {{ $labels.host }} ({{ $labels.worker }}, {{ $labels.kind }})'
          description: 'To see why, run there: gputop-tests attach {{ $labels.pid }}'

      - alert: GputopSuspect
        expr: gputop_verdict{verdict="suspect"} and on (instance) instance:gputop_monitor_fresh:count
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: '{{ or $labels.test "A worker" }} shows no progress on {{ $labels.host }} ({{ $labels.worker }}, {{ $labels.kind }})'
          description: 'It may be working. To see, run there: gputop-tests attach {{ $labels.pid }}'

      # With --on-hang kill a hang is over before the next scrape, and this is what reports it.
      - alert: GputopKill
        expr: time() - gputop_last_incident_timestamp_seconds{type="kill"} < 600
        labels:
          severity: warning
        annotations:
          summary: 'A stuck or overdue test was ended on {{ $labels.host }} (run {{ $labels.pid }})'

      - alert: GputopCrash
        expr: time() - gputop_last_incident_timestamp_seconds{type="crash"} < 600
        labels:
          severity: warning
        annotations:
          summary: 'A worker crashed on {{ $labels.host }} (run {{ $labels.pid }})'

      - alert: GputopGpuFault
        expr: >-
          max by (instance, host, gpu, name) (gputop_gpu_fault) == 1
          and on (instance) instance:gputop_monitor_fresh:count
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: 'GPU {{ $labels.gpu }} ({{ $labels.name }}) on {{ $labels.host }} is lost or does not respond'

      - alert: GputopHostUnreachable
        expr: gputop_run_connected == 0 and on (instance) instance:gputop_monitor_fresh:count
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: 'The link to {{ $labels.host }} is down, so hangs there go unseen'

      - alert: GputopMonitorDead
        expr: time() - gputop_last_update_timestamp_seconds >= 120 and gputop_monitor_running == 1
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: 'The monitor that writes {{ $labels.file }} on {{ $labels.instance }} was killed or cannot write'
          description: 'Start it again, or delete the file.'
