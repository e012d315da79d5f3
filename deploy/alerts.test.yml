rule_files:
  - alerts.yml

tests:
  - name: a hang fires at once and ends with its verdict; a suspect waits
    interval: 1m
    input_series:
      - {series: 'gputop_monitor_running{instance="a",file="g.prom"}', values: 1x20}
      - {series: 'gputop_last_update_timestamp_seconds{instance="a",file="g.prom"}', values: 0+60x20}
      - series: 'gputop_verdict{instance="a",host="r7",pid="41",worker="gw0",test="t.py::a",verdict="hang",kind="k"}'
        values: _ 1 1 stale
      - series: 'gputop_verdict{instance="a",host="r7",pid="41",worker="gw1",verdict="suspect",kind="k"}'
        values: 1x20
    alert_rule_test:
      - {eval_time: 0m, alertname: GputopHang}
      - eval_time: 1m
        alertname: GputopHang
        exp_alerts:
          - exp_labels:
              {instance: a, host: r7, pid: "41", worker: gw0, test: "t.py::a", verdict: hang, kind: k, severity: critical}
            exp_annotations:
              summary: t.py::a is hung on r7 (gw0, k)
              description: "To see why, run there: gputop-tests attach 41"
      - {eval_time: 3m, alertname: GputopHang}
      - {eval_time: 9m, alertname: GputopSuspect}
      - eval_time: 10m
        alertname: GputopSuspect
        exp_alerts:
          - exp_labels: {instance: a, host: r7, pid: "41", worker: gw1, verdict: suspect, kind: k, severity: warning}
            exp_annotations:
              summary: A worker shows no progress on r7 (gw1, k)
              description: "It may be working. To see, run there: gputop-tests attach 41"
      - {eval_time: 20m, alertname: GputopMonitorDead}

  - name: a killed monitor is reported, and its last verdict is no longer believed
    interval: 1m
    input_series:
      - {series: 'gputop_monitor_running{instance="a",file="g.prom"}', values: 1x10}
      - {series: 'gputop_last_update_timestamp_seconds{instance="a",file="g.prom"}', values: 0x10}
      - series: 'gputop_verdict{instance="a",host="r7",pid="41",worker="gw0",verdict="hang",kind="k"}'
        values: 1x10
    alert_rule_test:
      - {eval_time: 5m, alertname: GputopHang}
      - eval_time: 5m
        alertname: GputopMonitorDead
        exp_alerts:
          - exp_labels: {instance: a, file: g.prom, severity: warning}
            exp_annotations:
              summary: The monitor that writes g.prom on a was killed or cannot write
              description: Start it again, or delete the file.

  - name: the file of a finished run reports its kill and crash for ten minutes, then nothing
    interval: 1m
    input_series:
      - {series: 'gputop_monitor_running{instance="a",file="g.prom"}', values: 0x20}
      - {series: 'gputop_last_update_timestamp_seconds{instance="a",file="g.prom"}', values: 0x20}
      - {series: 'gputop_last_incident_timestamp_seconds{instance="a",host="r7",pid="41",type="kill"}', values: 0x20}
      - {series: 'gputop_last_incident_timestamp_seconds{instance="a",host="r7",pid="41",type="crash"}', values: 0x20}
    alert_rule_test:
      - eval_time: 9m
        alertname: GputopKill
        exp_alerts:
          - exp_labels: {instance: a, host: r7, pid: "41", type: kill, severity: warning}
            exp_annotations: {summary: A stuck or overdue test was ended on r7 (run 41)}
      - eval_time: 9m
        alertname: GputopCrash
        exp_alerts:
          - exp_labels: {instance: a, host: r7, pid: "41", type: crash, severity: warning}
            exp_annotations: {summary: A worker crashed on r7 (run 41)}
      - {eval_time: 11m, alertname: GputopKill}
      - {eval_time: 11m, alertname: GputopCrash}
      - {eval_time: 11m, alertname: GputopMonitorDead}

  - name: a faulty GPU is one alert however many runs see it; a link must stay down
    interval: 1m
    input_series:
      - {series: 'gputop_monitor_running{instance="a",file="g.prom"}', values: 1x10}
      - {series: 'gputop_last_update_timestamp_seconds{instance="a",file="g.prom"}', values: 0+60x10}
      - {series: 'gputop_gpu_fault{instance="a",host="r7",pid="41",gpu="0",name="W7900"}', values: 0x10}
      - {series: 'gputop_gpu_fault{instance="a",host="r7",pid="41",gpu="1",name="W7900"}', values: 1x10}
      - {series: 'gputop_gpu_fault{instance="a",host="r7",pid="42",gpu="1",name="W7900"}', values: 1x10}
      - {series: 'gputop_run_connected{instance="a",host="r7",pid="41"}', values: 0 0 1x8}
      - {series: 'gputop_run_connected{instance="a",host="r8",pid="43"}', values: 0x10}
    alert_rule_test:
      - eval_time: 3m
        alertname: GputopGpuFault
        exp_alerts:
          - exp_labels: {instance: a, host: r7, gpu: "1", name: W7900, severity: critical}
            exp_annotations: {summary: GPU 1 (W7900) on r7 is lost or does not respond}
      - {eval_time: 4m, alertname: GputopHostUnreachable}
      - eval_time: 6m
        alertname: GputopHostUnreachable
        exp_alerts:
          - exp_labels: {instance: a, host: r8, pid: "43", severity: warning}
            exp_annotations: {summary: "The link to r8 is down, so hangs there go unseen"}
