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
        # A model that has scaled to zero is available. One that cannot be loaded has no replicas' series.
        expr: |
          (max by (job, model) (paceline_replicas{job="paceline", state="ready"}) == 0
            unless max by (job, model) (paceline_model_available{job="paceline"}) == 1)
          or max by (job, model) (paceline_model_available{job="paceline"}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No replica of {{ $labels.job }}{{ with $labels.model }} for {{ . }}{{ end }} is ready.

      - alert: PacelineNoAdmission
        expr: max by (job) (up{job="paceline"}) == 1 unless on (job) paceline_queued_requests{job="paceline"}
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The admission actor of {{ $labels.job }} is not answering.

      - alert: PacelineRequestsFailing
        expr: sum by (job, model) (increase(paceline_requests_total{job="paceline", outcome="failed"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Requests that {{ $labels.job }} had accepted ended in an error.

      - alert: PacelineMissingTargets
        expr: |
          sum by (job, model, class) (rate(paceline_requests_total{job="paceline", outcome=~"late|uneven"}[5m]))
            / sum by (job, model, class) (rate(paceline_requests_total{job="paceline", outcome=~"good|late|uneven"}[5m]))
            > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the{{ with $labels.class }} {{ . }}{{ end }} streams of {{ $labels.job }} miss a latency target."

      - alert: PacelineOverloaded
        expr: |
          sum by (job) (rate(paceline_refusals_total{job="paceline", reason=~"queue_full|waited_too_long|too_many_tenants|gateway_full"}[5m]))
            / sum by (job) (rate(paceline_requests_total{job="paceline"}[5m]))
            > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} is turning requests away for want of room."

      - alert: PacelineRateLimiting
        expr: sum by (job, model) (rate(paceline_refusals_total{job="paceline", reason="rate_limited"}[5m])) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: A tenant of {{ $labels.job }} keeps running into its key's tokens_per_minute.

      - alert: PacelineBestEffortStarved
        expr: |
          max by (job, model) (paceline_queued_best_effort_requests{job="paceline"}) > 0
            unless sum by (job, model) (rate(paceline_requests_total{job="paceline", outcome="done"}[10m])) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: Best-effort requests wait in {{ $labels.job }}, and none finishes.

      - alert: PacelineUnusableReplica
        expr: max by (job, model) (paceline_replicas{job="paceline", state="unusable"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A replica of {{ $labels.job }} holds a device and gets no requests.

      - alert: PacelineBrokenAdapter
        expr: max by (job, model) (paceline_adapters{job="paceline", state="broken"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: An adapter of {{ $labels.job }} cannot be found or read.

      - alert: PacelineRefusedKey
        expr: max by (job) (paceline_refused_keys{job="paceline"}) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The list of API keys of {{ $labels.job }} has a fault, which `paceline status` names.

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
