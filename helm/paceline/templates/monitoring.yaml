{{- $name := include "paceline.name" . }}
{{- $monitoring := .Values.monitoring }}
{{- $labels := merge (include "paceline.labels" . | fromYaml) $monitoring.labels | toJson }}

{{- if $monitoring.monitors }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels: {{ $labels }}
spec:
  selector:
    matchLabels:
      {{- include "paceline.selector" . | nindent 6 }}
      app.kubernetes.io/component: gateway
  endpoints:
    - port: http
      interval: {{ toJson $monitoring.interval }}
      {{- /* Tenants' series need a key: an admin's if there is one, and otherwise Ray's token. */}}
      {{- $credentials := dict "name" (include "paceline.rayTokenSecret" . | trimAll "\"") "key" "auth_token" }}
      {{- range reverse (.Values.api_keys | default list) }}{{ if .admin }}{{ $credentials = .secret }}{{ end }}{{ end }}
      authorization:
        credentials: {{ toJson $credentials }}
      {{- /* Each gateway reports the whole cluster. Made alike, their targets merge into one. */}}
      relabelings:
        - {action: replace, targetLabel: __address__, replacement: "{{ include "paceline.host" . }}"}
        - {action: replace, targetLabel: job, replacement: "{{ include "paceline.job" . }}"}
        - {action: labeldrop, regex: pod|container|node}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}-ray
  labels: {{ $labels }}
spec:
  selector:
    matchLabels: {{- include "paceline.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ toJson $monitoring.interval }}
      authorization:
        credentials: {name: {{ include "paceline.rayTokenSecret" . }}, key: auth_token}
{{- end }}

{{- if $monitoring.alerts }}
{{- $job := printf "job=%q" (include "paceline.job" .) }}
{{- $rules := .Files.Get "files/alerts.yaml" | replace `job="paceline"` $job | fromYaml }}
{{- /* The operator's Alertmanager routes by namespace, and sums drop that label. */}}
{{- range (first $rules.groups).rules }}{{ $_ := set .labels "namespace" $.Release.Namespace }}{{ end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{ $labels }}
spec: {{- toYaml $rules | nindent 2 }}
{{- end }}

{{- if $monitoring.dashboards }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboards
  labels: {{ merge (include "paceline.labels" . | fromYaml) $monitoring.dashboardLabels | toJson }}
data: {{- (.Files.Glob "files/paceline-*.json").AsConfig | nindent 2 }}
{{- end }}
