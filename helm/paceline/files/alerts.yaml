# docs/operations.md says what to do about each. `make generate` copies these into the chart.
groups:
  - name: paceline
    rules:
      - alert: PacelineDown
        expr: up{job="paceline"} == 0 or absent(up{job="paceline"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gateway of {{ $labels.job }} answers.

      - alert: PacelineNoReplica
        expr: max by (job) (paceline_replicas{job="paceline", state="ready"}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No replica of {{ $labels.job }} is ready.

      - alert: PacelineNoAdmission
        expr: max by (job) (up{job="paceline"}) == 1 unless on (job) paceline_queued_requests{job="paceline"}
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The admission actor of {{ $labels.job }} is not answering.

      - alert: PacelineRequestsFailing
        expr: sum by (job) (increase(paceline_requests_total{job="paceline", outcome="failed"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Requests that {{ $labels.job }} had accepted ended in an error.

      - alert: PacelineMissingTargets
        expr: |
          sum by (job) (rate(paceline_requests_total{job="paceline", outcome=~"late|uneven"}[5m]))
            / sum by (job) (rate(paceline_requests_total{job="paceline", outcome=~"good|late|uneven"}[5m]))
            > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the streams of {{ $labels.job }} miss a latency target."

      - alert: PacelineOverloaded
        expr: |
          sum by (job) (rate(paceline_refusals_total{job="paceline", reason=~"queue_full|waited_too_long|too_many_tenants|gateway_full"}[5m]))
            / sum by (job) (rate(paceline_requests_total{job="paceline"}[5m]))
            > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} is turning requests away for want of room."

      - alert: PacelineGapOutOfReach
        expr: max by (job, replica) (avg_over_time(paceline_replica_missing_gap{job="paceline"}[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Decodes alone overrun the gap target on replica {{ $labels.replica }} of {{ $labels.job }}.

      - alert: PacelinePreempting
        expr: sum by (job, replica) (rate(paceline_preemptions_total{job="paceline"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Replica {{ $labels.replica }} of {{ $labels.job }} keeps running out of KV blocks.

      - alert: PacelineLosingWorkers
        expr: sum by (job) (increase(paceline_failovers_total{job="paceline"}[10m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Streams of {{ $labels.job }} keep losing their workers.
