{{/*
How long each layer waits for a stopping pod: Serve 10 s longer than the actor, Ray 10 s longer
than Serve, and Kubernetes 10 s longer than Ray. This is Ray's wait. The head outlasts the rest,
because its controller does the stopping.
*/}}
{{- define "paceline.rayDrain" -}}
{{- $timeouts := .root.Values.timeouts -}}
{{- $gateway := addf $timeouts.notice_s $timeouts.gateway_drain_s -}}
{{- $actor := dict "worker" $timeouts.drain_s "gateway" $gateway "head" (maxf $timeouts.drain_s $gateway) -}}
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
    {{- /* Old gateways cannot use a new model's workers, so a new model gets a new cluster. */}}
    paceline/model: {{ toJson $values.model }}
    {{- with $values.podAnnotations }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  terminationGracePeriodSeconds: {{ add $drain 10 }}
  {{- /* Only the head talks to Kubernetes, for the autoscaler. */}}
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
      env:
        - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "{{ $drain }}"}
        {{- /* By default Ray's actors, and so the engines, yield the CPU to every other process. */}}
        - {name: RAY_worker_niceness, value: "0"}
        - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
        {{- if ne .role "head" }}
        - {name: HF_HOME, value: /models/huggingface}
        {{- with $values.hfTokenSecret }}
        - {name: HF_TOKEN, valueFrom: {secretKeyRef: {{ toJson . }}}}
        {{- end }}
        {{- end }}
        {{- if eq .role "gateway" }}{{ include "paceline.keyVariables" .root | nindent 8 }}{{ end }}
        {{- range $values.env }}
        - {{ toJson . }}
        {{- end }}
      ports:
        - {name: metrics, containerPort: 8080}
        {{- if eq .role "head" }}
        - {name: gcs-server, containerPort: 6379}
        - {name: dashboard, containerPort: 8265}
        {{- /* KubeRay insists on this one. */}}
        - {name: serve, containerPort: 8000}
        {{- else if eq .role "gateway" }}
        - {name: http, containerPort: 8000}
        {{- end }}
      livenessProbe:
        {{- include "paceline.rayProbe" . | nindent 8 }}
        initialDelaySeconds: 30
        {{- /* Ten minutes, in which a lost head may come back. */}}
        failureThreshold: 120
      readinessProbe:
        {{- if eq .role "gateway" }}
        httpGet: {path: /health, port: 8000}
        periodSeconds: 2
        timeoutSeconds: 5
        failureThreshold: 2
        {{- else }}
        {{- include "paceline.rayProbe" . | nindent 8 }}
        {{- end }}
  {{- if ne .role "head" }}
      volumeMounts:
        - {name: models, mountPath: /models}
  volumes:
    - {{ set (deepCopy ($values.modelCache | default (dict "emptyDir" dict))) "name" "models" | toJson }}
  {{- end }}
{{- end }}

{{- define "paceline.keyVariables" -}}
{{- range $number, $key := .Values.api_keys }}
- {name: PACELINE_API_KEY_{{ $number }}, valueFrom: {secretKeyRef: {{ toJson $key.secret }}}}
{{- end }}
{{- end }}

{{/*
A group of pods that hold one replica each. KubeRay does not pass a changed count on to a running
cluster, so the bounds are wide and Ray's autoscaler starts a pod for each replica that Serve wants.
*/}}
{{- define "paceline.podGroup" -}}
groupName: {{ .name }}
replicas: {{ int .replicas }}
minReplicas: 0
maxReplicas: 1000
resources: { {{- .name }}: "1"}
rayStartParams: {}
template: {{- include "paceline.pod" . | nindent 2 }}
{{- end }}
