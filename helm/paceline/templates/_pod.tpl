{{/*
How long each layer waits for a stopping pod: Serve 10 s longer than the actor, Ray 10 s longer
than Serve, and Kubernetes 10 s longer than Ray. This is Ray's wait. The head always waits it out,
so it stays only until its controller has stopped the actors that are idle.
*/}}
{{- define "paceline.rayDrain" -}}
{{- $timeouts := .root.Values.timeouts -}}
{{- $gateway := addf $timeouts.notice_s $timeouts.gateway_drain_s -}}
{{- $actor := dict "worker" (addf $gateway $timeouts.drain_s) "gateway" $gateway "head" $timeouts.notice_s -}}
{{- get $actor .role | ceil | int | add 20 -}}
{{- end }}

{{- define "paceline.rayProbe" -}}
httpGet: {path: /api/healthz, port: 52365}
periodSeconds: 5
timeoutSeconds: 5
{{- end }}

{{/* A pod template. Takes `root`, `role` (head, gateway or worker) and that role's values as `pod`. */}}
{{- define "paceline.pod" -}}
{{- $values := .root.Values -}}
{{- $drain := include "paceline.rayDrain" . | atoi -}}
{{- $resources := deepCopy (.pod.resources | default dict) -}}
{{- if .pod.gpus -}}
  {{- $_ := set $resources "limits" (set ($resources.limits | default dict) .pod.gpuResource .pod.gpus) -}}
{{- end -}}
metadata:
  labels:
    {{- include "paceline.selector" .root | nindent 4 }}
    app.kubernetes.io/component: {{ .role }}
  annotations:
    {{- /* KubeRay overlooks a change to the tolerations themselves. */}}
    paceline/tolerations: {{ .pod.tolerations | default list | toJson | sha256sum | trunc 16 | quote }}
    {{- with $values.podAnnotations }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  terminationGracePeriodSeconds: {{ add $drain 10 }}
  {{- /* Only the head talks to Kubernetes, for the autoscaler and `unlist-workers`. */}}
  automountServiceAccountToken: {{ eq .role "head" }}
  {{- /* A Service named `vllm` or `ray` would otherwise set variables that those programs read. */}}
  enableServiceLinks: false
  securityContext: {{ toJson $values.podSecurityContext }}
  imagePullSecrets: {{ toJson $values.image.pullSecrets }}
  {{- range $key, $value := pick .pod "nodeSelector" "tolerations" "affinity" }}
  {{ $key }}: {{ toJson $value }}
  {{- end }}
  containers:
    - name: ray
      image: {{ include "paceline.image" .root }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      securityContext: {{ toJson $values.securityContext }}
      resources: {{ toJson $resources }}
      env: {{ include "paceline.variables" . }}
      ports:
        - {name: metrics, containerPort: 8080}
        {{- if eq .role "head" }}
        - {name: gcs-server, containerPort: 6379}
        - {name: dashboard, containerPort: 8265}
        {{- else if eq .role "gateway" }}
        {{- /* No other pod names this port, so the Service reaches only gateways. */}}
        - {name: http, containerPort: 8000}
        {{- end }}
      livenessProbe:
        {{- include "paceline.rayProbe" . | nindent 8 }}
        initialDelaySeconds: 30
        {{- /* Ten minutes, in which a lost head may come back. */}}
        failureThreshold: 120
      readinessProbe:
        {{- if eq .role "gateway" }}
        httpGet: {path: /ready, port: 8000}
        periodSeconds: 2
        timeoutSeconds: 5
        failureThreshold: 2
        {{- else if eq .role "worker" }}
        {{- /* Open while an engine takes requests, so that a disruption budget counts replicas. */}}
        tcpSocket: {port: 8001}
        periodSeconds: 2
        timeoutSeconds: 5
        failureThreshold: 2
        {{- else }}
        {{- include "paceline.rayProbe" . | nindent 8 }}
        {{- end }}
  {{- $volumes := include "paceline.volumes" . | fromJsonArray }}
  {{- with $volumes }}
      volumeMounts:
        {{- range . }}
        - {{ dict "name" .name "mountPath" .path | toJson }}
        {{- end }}
  {{- end }}
  {{- if eq .role "head" }}
    - name: unlist-workers
      image: {{ include "paceline.image" .root }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      securityContext: {{ toJson $values.securityContext }}
      resources:
        requests: {cpu: 10m, memory: 64Mi}
        limits: {cpu: 200m, memory: 256Mi}
      command: [python3, -c, {{ .root.Files.Get "files/unlist_workers.py" | toJson }}]
      env:
        - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
        - {name: CLUSTER, valueFrom: {fieldRef: {fieldPath: "metadata.labels['ray.io/cluster']"}}}
  {{- end }}
  {{- with $volumes }}
  volumes:
    {{- range . }}
    - {{ set .source "name" .name | toJson }}
    {{- end }}
  {{- end }}
{{- end }}

{{/* A pod's environment, as a JSON list. The values' `env` has the last word. */}}
{{- define "paceline.variables" -}}
{{- $values := .root.Values -}}
{{- $own := dict "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S" (include "paceline.rayDrain" .) "RAY_USAGE_STATS_ENABLED" "0" -}}
{{- /* By default Ray's actors, and so the engines, yield the CPU to every other process. */ -}}
{{- $_ := set $own "RAY_worker_niceness" "0" -}}
{{- /* Actors and engines then write to the pod's log, without the chatter of Ray's own servers. */ -}}
{{- $_ := merge $own (dict "RAY_LOG_TO_STDERR" "1" "RAY_BACKEND_LOG_LEVEL" "warning" "RAY_LOGGER_LEVEL" "warning") -}}
{{- if eq .role "head" -}}
  {{- /* Serve would give up for good after three failed starts, as in an outage of the Hub. */ -}}
  {{- $_ := set $own "RAY_SERVE_MAX_PER_REPLICA_RETRY_COUNT" "1000000" -}}
{{- else -}}
  {{- $_ := set $own "HF_HOME" "/models/huggingface" -}}
{{- end -}}
{{- if eq .role "worker" -}}
  {{- $_ := set $own "PACELINE_READY_PORT" "8001" -}}
  {{- with $folder := include "paceline.compileFolder" .root -}}
    {{- range $name, $part := dict "VLLM_CACHE_ROOT" "vllm" "TRITON_CACHE_DIR" "triton" "FLASHINFER_WORKSPACE_BASE" "flashinfer" "CUDA_CACHE_PATH" "cuda" -}}
      {{- $_ := set $own $name (printf "%s/%s" $folder $part) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- range $values.env }}{{ $_ := unset $own .name }}{{ end -}}
{{- $variables := list -}}
{{- range $name, $value := $own }}{{ $variables = append $variables (dict "name" $name "value" $value) }}{{ end -}}
{{- /* The head needs the token too, to settle which commit of a private model is served. */ -}}
{{- with $values.hfTokenSecret -}}
  {{- $variables = append $variables (dict "name" "HF_TOKEN" "valueFrom" (dict "secretKeyRef" .)) -}}
{{- end -}}
{{- concat $variables ($values.env | default list) | toJson -}}
{{- end }}

{{/*
A group of pods that hold one actor each. KubeRay does not pass a changed count on to a running
cluster, so the bounds are wide and Ray's autoscaler starts a pod for each actor that Serve wants.
*/}}
{{- define "paceline.podGroup" -}}
groupName: {{ .name }}
replicas: {{ int .replicas }}
minReplicas: 0
maxReplicas: 1000
{{- /* Stated in full: Ray's autoscaler fails on a pod with no CPU request, and sees no MIG device. */}}
resources:
  CPU: "1"
  GPU: "{{ int .pod.gpus }}"
  {{ include "paceline.slot" .name }}: "1"
rayStartParams: {}
template: {{- include "paceline.pod" . | nindent 2 }}
{{- end }}
