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

  - name: A model that sleeps is not down, and one that cannot be loaded is
    interval: 1m
    input_series:
      - series: paceline_replicas{job="paceline", model="asleep", state="ready"}
        values: 0x5
      - series: paceline_model_available{job="paceline", model="asleep"}
        values: 1x5
      - series: paceline_model_available{job="paceline", model="broken"}
        values: 0x5
    alert_rule_test:
      - alertname: PacelineNoReplica
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: paceline, model: broken, severity: critical}
            exp_annotations:
              summary: No replica of paceline for broken is ready.

  - name: A busy class does not hide a small one that is late
    interval: 1m
    input_series:
      - series: paceline_requests_total{job="paceline", class="default", outcome="good"}
        values: 0+1000x20
      - series: paceline_requests_total{job="paceline", class="agent", outcome="late"}
        values: 0+5x20
    alert_rule_test:
      - alertname: PacelineMissingTargets
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: paceline, class: agent, severity: warning}
            exp_annotations:
              summary: 100% of the agent streams of paceline miss a latency target.

  - name: A burst over a rate limit passes, and half an hour of it does not
    interval: 1m
    input_series:
      - series: paceline_refusals_total{job="paceline", reason="rate_limited"}
        values: 0 40x39 41+1x40
    alert_rule_test:
      - {alertname: PacelineRateLimiting, eval_time: 35m, exp_alerts: []}
      - alertname: PacelineRateLimiting
        eval_time: 75m
        exp_alerts:
          - exp_labels: {job: paceline, severity: info}
            exp_annotations:
              summary: A tenant of paceline keeps running into its key's tokens_per_minute.

  - name: A long best-effort queue is fine while it moves
    interval: 1m
    input_series:
      - series: paceline_queued_best_effort_requests{job="paceline"}
        values: 500x90
      - series: paceline_requests_total{job="paceline", outcome="done"}
        values: 0+1x40 40x50
    alert_rule_test:
      - {alertname: PacelineBestEffortStarved, eval_time: 40m, exp_alerts: []}
      - alertname: PacelineBestEffortStarved
        eval_time: 85m
        exp_alerts:
          - exp_labels: {job: paceline, severity: info}
            exp_annotations:
              summary: Best-effort requests wait in paceline, and none finishes.

  - name: A replica stays unusable, and an adapter stays broken
    interval: 1m
    input_series:
      - series: paceline_replicas{job="paceline", state="unusable"}
        values: 0x4 1x20
      - series: paceline_adapters{job="paceline", state="broken"}
        values: 0x4 1x20
    alert_rule_test:
      - {alertname: PacelineUnusableReplica, eval_time: 12m, exp_alerts: []}
      - {alertname: PacelineBrokenAdapter, eval_time: 8m, exp_alerts: []}
      - alertname: PacelineUnusableReplica
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: paceline, severity: warning}
            exp_annotations:
              summary: A replica of paceline holds a device and gets no requests.
      - alertname: PacelineBrokenAdapter
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: paceline, severity: warning}
            exp_annotations:
              summary: An adapter of paceline cannot be found or read.

  - name: One gateway that refuses an entry of the list of keys is enough
    interval: 1m
    input_series:
      - series: paceline_refused_keys{job="paceline", gateway="a"}
        values: 0x4 2x10
      - series: paceline_refused_keys{job="paceline", gateway="b"}
        values: 0x15
    alert_rule_test:
      - {alertname: PacelineRefusedKey, eval_time: 6m, exp_alerts: []}
      - alertname: PacelineRefusedKey
        eval_time: 8m
        exp_alerts:
          - exp_labels: {job: paceline, severity: warning}
            exp_annotations:
              summary: The list of API keys of paceline has a fault, which `paceline status` names.
