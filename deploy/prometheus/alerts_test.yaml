# promtool test rules deploy/prometheus/alerts_test.yaml
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: A cluster that stops answering is down
    interval: 1m
    input_series:
      - series: up{job="paceline"}
        values: 1x4 0x10
    alert_rule_test:
      - {alertname: PacelineDown, eval_time: 6m, exp_alerts: []}
      - alertname: PacelineDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: {job: paceline, severity: critical}
            exp_annotations:
              summary: No gateway of paceline answers.

  - name: So is one that is no longer a target
    interval: 1m
    input_series:
      - series: up{job="other"}
        values: 1x10
    alert_rule_test:
      - {alertname: PacelineDown, eval_time: 1m, exp_alerts: []}
      - alertname: PacelineDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: paceline, severity: critical}
            exp_annotations:
              summary: No gateway of paceline answers.

  - name: A draining replica is not a ready one
    interval: 1m
    input_series:
      - series: paceline_replicas{job="paceline", state="ready"}
        values: 1x4 0x10
      - series: paceline_replicas{job="paceline", state="draining"}
        values: 0x4 1x10
    alert_rule_test:
      - {alertname: PacelineNoReplica, eval_time: 4m, exp_alerts: []}
      - alertname: PacelineNoReplica
        eval_time: 7m
        exp_alerts:
          - exp_labels: {job: paceline, severity: critical}
            exp_annotations:
              summary: No replica of paceline is ready.

  - name: Gateways answer, and admission's series are gone
    interval: 1m
    input_series:
      - series: up{job="paceline"}
        values: 1x15
      - series: paceline_queued_requests{job="paceline", admission="a"}
        values: 0x4 stale
    alert_rule_test:
      - {alertname: PacelineNoAdmission, eval_time: 6m, exp_alerts: []}
      - alertname: PacelineNoAdmission
        eval_time: 8m
        exp_alerts:
          - exp_labels: {job: paceline, severity: warning}
            exp_annotations:
              summary: The admission actor of paceline is not answering.

  - name: One failure is enough, and a gateway's replacement is not one
    interval: 1m
    input_series:
      - series: paceline_requests_total{job="paceline", gateway="a", outcome="failed"}
        values: 3x4 stale
      - series: paceline_requests_total{job="paceline", gateway="b", outcome="failed"}
        values: _x5 0x4 1x4
    alert_rule_test:
      - {alertname: PacelineRequestsFailing, eval_time: 9m, exp_alerts: []}
      - alertname: PacelineRequestsFailing
        eval_time: 11m
        exp_alerts:
          - exp_labels: {job: paceline, severity: warning}
            exp_annotations:
              summary: Requests that paceline had accepted ended in an error.

  - name: Late streams rise from 5% to 25%, and cancelled ones do not count
    interval: 1m
    input_series:
      - series: paceline_requests_total{job="paceline", outcome="good"}
        values: 0+95x20 1975+75x20
      - series: paceline_requests_total{job="paceline", outcome="late"}
        values: 0+5x20 125+25x20
      - series: paceline_requests_total{job="paceline", outcome="cancelled"}
        values: 0+500x41
    alert_rule_test:
      - {alertname: PacelineMissingTargets, eval_time: 20m, exp_alerts: []}
      - alertname: PacelineMissingTargets
        eval_time: 40m
        exp_alerts:
          - exp_labels: {job: paceline, severity: warning}
            exp_annotations:
              summary: 25% of the streams of paceline miss a latency target.

  - name: A full queue is overload, and a wrong key is not
    interval: 1m
    input_series:
      - series: paceline_requests_total{job="paceline", outcome="good"}
        values: 0+100x41
      - series: paceline_refusals_total{job="paceline", reason="unauthorized"}
        values: 0+100x41
      - series: paceline_refusals_total{job="paceline", reason="queue_full"}
        values: 0x20 5+5x20
    alert_rule_test:
      - {alertname: PacelineOverloaded, eval_time: 20m, exp_alerts: []}
      - alertname: PacelineOverloaded
        eval_time: 40m
        exp_alerts:
          - exp_labels: {job: paceline, severity: warning}
            exp_annotations:
              summary: paceline is turning requests away for want of room.

  - name: Only the replica that stays over the gap is named
    interval: 1m
    input_series:
      - series: paceline_replica_missing_gap{job="paceline", replica="a"}
        values: 1x20
      - series: paceline_replica_missing_gap{job="paceline", replica="b"}
        values: 0x9 1 0x9
    alert_rule_test:
      - {alertname: PacelineGapOutOfReach, eval_time: 9m, exp_alerts: []}
      - alertname: PacelineGapOutOfReach
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: paceline, replica: a, severity: warning}
            exp_annotations:
              summary: Decodes alone overrun the gap target on replica a of paceline.

  - name: Only the replica that preempts often is named
    interval: 1m
    input_series:
      - series: paceline_preemptions_total{job="paceline", replica="a"}
        values: 0+30x20
      - series: paceline_preemptions_total{job="paceline", replica="b"}
        values: 0+1x20
    alert_rule_test:
      - {alertname: PacelinePreempting, eval_time: 9m, exp_alerts: []}
      - alertname: PacelinePreempting
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: paceline, replica: a, severity: warning}
            exp_annotations:
              summary: Replica a of paceline keeps running out of KV blocks.

  - name: One lost worker passes, and a run of them does not
    interval: 1m
    input_series:
      - series: paceline_failovers_total{job="paceline"}
        values: 0 40x39 41+1x40
    alert_rule_test:
      - {alertname: PacelineLosingWorkers, eval_time: 35m, exp_alerts: []}
      - alertname: PacelineLosingWorkers
        eval_time: 75m
        exp_alerts:
          - exp_labels: {job: paceline, severity: warning}
            exp_annotations:
              summary: Streams of paceline keep losing their workers.
