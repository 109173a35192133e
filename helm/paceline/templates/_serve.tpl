{{/*
The application's `args`. Targets and counts are left to `deployments`, which Serve applies without
building the application again.
*/}}
{{- define "paceline.args" -}}
{{- $args := omit .Values "gap_ms" "ttft_ms" "classes" "gateways" "groups" "speech" "models" "api_keys" "global" "image" "keySecrets" "hfTokenSecret" "rayTokenSecret" "modelCache" "compileCache" "env" "podAnnotations" "head" "gateway" "worker" "podSecurityContext" "securityContext" "service" "ingress" "podDisruptionBudget" "networkPolicy" "gcsFaultTolerance" "monitoring" -}}
{{- $models := dict -}}
{{- range $served, $model := .Values.models -}}
  {{- $_ := set $models $served (pick $model "model" "vllm_args" "adapters" "gap_ms" "ttft_ms") -}}
  {{- $_ := set $args "models" $models -}}
{{- end -}}
{{- range $pods, $group := include "paceline.groups" . | fromJson -}}
  {{- /* A replica takes all that its pod offers, and so has the pod's cores and memory to itself. */ -}}
  {{- $own := dict "cpus" 1 "resources" (dict (include "paceline.slot" $pods) 1) -}}
  {{- /* A gateway must know if it may have to wake the group. */ -}}
  {{- if not $group.scale.min_replicas }}{{ $_ := set $own "autoscaling" (dict "min_replicas" 0 "max_replicas" 1) }}{{ end -}}
  {{- $model := get $models $group.served | default $args -}}
  {{- if $group.speaks -}}
    {{- $_ := set $model "speech" $own -}}
  {{- else -}}
    {{- $_ := set $model "groups" (set ($model.groups | default dict) $group.name (merge $own (pick $group "chunk_size" "host_cache" "vllm_args"))) -}}
  {{- end -}}
{{- end -}}
{{- if include "paceline.asksForKeys" . }}{{ $_ := set $args "api_keys_file" "/keys/list/keys.json" }}{{ end -}}
{{- /* KubeRay gives every pod this variable, and Prometheus has the token for Ray's own metrics. */ -}}
{{- if .Values.monitoring.monitors }}{{ $_ := set $args "metrics_key_env" "RAY_AUTH_TOKEN" }}{{ end -}}
{{- range $key, $value := dict "host" "0.0.0.0" "port" 8000 "replicas" 1 -}}
  {{- $_ := set $args $key $value -}}
{{- end -}}
{{- /* JSON, because toYaml writes large whole numbers with an exponent. */ -}}
{{- toPrettyJson $args -}}
{{- end }}

{{/* Not empty if the release has keys, or had some: revoking the last one must not open it. */}}
{{- define "paceline.asksForKeys" -}}
{{- if not (hasKey .Values "api_keys") -}}
  {{- fail "api_keys is empty. Fill it in, or remove it to serve with no keys." -}}
{{- end -}}
{{- $installed := lookup "ray.io/v1" "RayService" .Release.Namespace (include "paceline.name" .) -}}
{{- if or .Values.api_keys (contains `"api_keys_file":` (dig "spec" "serveConfigV2" "" $installed)) }}yes{{ end -}}
{{- end }}

{{- define "paceline.serveConfig" -}}
# Gateways listen on their own port. A proxy on a worker's pod would cut streams as that pod died.
proxy_location: Disabled
applications:
  - name: paceline
    import_path: cluster:build_app
    route_prefix: null
    args: {{- include "paceline.args" . | nindent 6 }}
    deployments:
      - name: Admission
        user_config: {{ pick .Values "gap_ms" "ttft_ms" "classes" | toJson }}
      - name: Gateway
        num_replicas: {{ int .Values.gateways }}
        ray_actor_options:
          num_cpus: 0
          resources: { {{- include "paceline.slot" "gateway" }}: 1}
          runtime_env:
            env_vars:
              RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD: "0"
              RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP: "0"
              PYTHONMALLOC: malloc
      {{- range $group := include "paceline.groups" . | fromJson }}
      - name: {{ $group.deployment }}
        {{- $isLone := le (int $group.scale.min_replicas) (int ($group.replicaPods | default 1)) }}
        max_surge_percent: {{ kindIs "invalid" $group.surgePercent | ternary (ternary 100 0 $isLone) $group.surgePercent }}
        autoscaling_config:
          {{- toYaml $group.scale | nindent 10 }}
          metrics_interval_s: 1
          look_back_period_s: 5
          policy: {policy_function: "actors.autoscaling:by_demand"}
      {{- end }}
{{- end }}
