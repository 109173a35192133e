{{/* Each worker group by name, with its defaults filled in, as JSON. */}}
{{- define "paceline.groups" -}}
{{- $groups := dict -}}
{{- range $name, $given := .Values.groups | default (dict "default" dict) -}}
  {{- $group := deepCopy $.Values.worker -}}
  {{- range $key, $value := $given }}{{ $_ := set $group $key $value }}{{ end -}}

  {{- if and $group.replicas $group.autoscaling -}}
    {{- fail (printf "groups.%s: give either replicas or autoscaling." $name) -}}
  {{- end -}}
  {{- /* A fixed count is a range of one, because Serve restarts everything when a policy appears. */ -}}
  {{- $count := $group.replicas | default $.Values.replicas | default 1 -}}
  {{- $scale := dict "min_replicas" 1 "upscale_delay_s" 10 "downscale_delay_s" 300 -}}
  {{- range $key, $value := $group.autoscaling | default (dict "min_replicas" $count "max_replicas" $count) -}}
    {{- $_ := set $scale $key $value -}}
  {{- end -}}
  {{- if gt (int $scale.min_replicas) (int $scale.max_replicas) -}}
    {{- fail (printf "groups.%s: min_replicas is above max_replicas." $name) -}}
  {{- end -}}

  {{- $words := concat ($.Values.vllm_args | default list) ($group.vllm_args | default list) | toStrings -}}
  {{- /* `python -m deploy` writes this file from actors/vllm_flags.py. */ -}}
  {{- $known := $.Files.Get "files/vllm-flags.json" | fromJson -}}
  {{- $sizes := dict -}}
  {{- range $index, $word := $words -}}
    {{- $parts := splitn "=" 2 $word -}}
    {{- $spelling := replace "_" "-" $parts._0 -}}
    {{- if has (splitList " " $spelling | first) $known.secrets -}}
      {{- fail "Anyone who can read the RayService can read vllm_args. Use api_keys and hfTokenSecret." -}}
    {{- end -}}
    {{- range $flag, $spellings := $known.parallelSizes -}}
      {{- if has $spelling $spellings -}}
        {{- $next := index (append $words "") (add1 $index) -}}
        {{- $_ := set $sizes $flag (contains "=" $word | ternary $parts._1 $next) -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
  {{- $gpus := 1 -}}
  {{- range $flag, $size := $sizes -}}
    {{- if not (regexMatch "^0*[1-9][0-9]*$" $size) -}}
      {{- fail (printf "%s must be a whole number above 0." $flag) -}}
    {{- end -}}
    {{- $gpus = mul $gpus (atoi $size) -}}
  {{- end -}}
  {{- if and (eq $.Values.device "cpu") (gt $gpus 1) -}}
    {{- fail (printf "A replica of %d devices needs device: gpu." $gpus) -}}
  {{- end -}}

  {{- $_ := set $group "scale" $scale -}}
  {{- $_ := set $group "gpus" (eq $.Values.device "gpu" | ternary $gpus 0) -}}
  {{- $_ := set $groups $name $group -}}
{{- end -}}
{{- toJson $groups -}}
{{- end }}

{{/*
The application's `args`. Any change to them restarts every replica, so targets and counts are left
to `deployments`. Each pod offers one unit of a Ray resource named after its group, and each replica
takes one.
*/}}
{{- define "paceline.args" -}}
{{- $args := omit .Values "gap_ms" "ttft_ms" "classes" "gateways" "global" "image" "hfTokenSecret" "rayTokenSecret" "modelCache" "env" "podAnnotations" "head" "gateway" "worker" "podSecurityContext" "securityContext" "service" "ingress" "podDisruptionBudget" "networkPolicy" "gcsFaultTolerance" "monitoring" -}}
{{- $groups := dict -}}
{{- range $name, $group := include "paceline.groups" . | fromJson -}}
  {{- $pod := dict "resources" (dict (print "worker-" $name) 1) -}}
  {{- $_ := set $groups $name (merge $pod (pick $group "chunk_size" "vllm_args")) -}}
{{- end -}}
{{- $keys := list -}}
{{- /* Only the names that keys refer to are here. Their targets are in Admission's user_config. */ -}}
{{- $named := dict -}}
{{- range $number, $key := .Values.api_keys -}}
  {{- range $class := without ($key.classes | default list) "default" "flex" -}}
    {{- if not (hasKey ($.Values.classes | default dict) $class) -}}
      {{- fail (printf "api_keys names the class %s, which is not in classes." $class) -}}
    {{- end -}}
    {{- $_ := set $named $class dict -}}
    {{- $_ := set $args "classes" $named -}}
  {{- end -}}
  {{- $keys = append $keys (set (omit $key "secret") "env" (printf "PACELINE_API_KEY_%d" $number)) -}}
{{- end -}}
{{- range $key, $value := dict "host" "0.0.0.0" "port" 8000 "replicas" 1 "groups" $groups "api_keys" $keys -}}
  {{- $_ := set $args $key $value -}}
{{- end -}}
{{- /* JSON, because toYaml writes large whole numbers with an exponent. */ -}}
{{- toPrettyJson $args -}}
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
          resources: {gateway: 1}
          runtime_env:
            env_vars:
              RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD: "0"
              RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP: "0"
      {{- range $name, $group := include "paceline.groups" . | fromJson }}
      - name: {{ eq $name "default" | ternary "Worker" (print "Worker-" $name) }}
        max_surge_percent: {{ $group.surgePercent }}
        autoscaling_config:
          {{- toYaml $group.scale | nindent 10 }}
          metrics_interval_s: 1
          look_back_period_s: 5
          policy: {policy_function: "actors.autoscaling:by_demand"}
      {{- end }}
{{- end }}
