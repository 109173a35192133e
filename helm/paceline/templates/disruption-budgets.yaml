{{- if .Values.podDisruptionBudget.enabled }}
{{- $counts := dict "gateway" .Values.gateways }}
{{- range $name, $group := include "paceline.groups" . | fromJson }}
{{- $_ := set $counts (print "worker-" $name) $group.scale.min_replicas }}
{{- end }}
{{- range $group, $count := $counts }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "paceline.name" $ }}-{{ $group }}
  labels: {{- include "paceline.labels" $ | nindent 4 }}
spec:
  {{- /* Not maxUnavailable, which needs an owner that Kubernetes knows how to count. */}}
  minAvailable: {{ sub (int $count) 1 }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "paceline.selector" $ | nindent 6 }}
      ray.io/group: {{ $group }}
{{- end }}
{{- end }}
