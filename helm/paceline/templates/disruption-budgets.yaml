{{- if .Values.podDisruptionBudget.enabled }}
{{- $least := dict "gateway" (sub (int .Values.gateways) 1) }}
{{- range $pods, $group := include "paceline.groups" . | fromJson }}
{{- $_ := set $least $pods (sub (int $group.scale.min_replicas) 1 | max 0) }}
{{- end }}
{{- /* Without a Redis, evicting the head restarts every pod. `headgroup` is KubeRay's name. */}}
{{- $_ := set $least "headgroup" (empty .Values.gcsFaultTolerance.redisAddress | ternary 1 0) }}
{{- range $group, $count := $least }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "paceline.name" $ }}-{{ $group }}
  labels: {{- include "paceline.labels" $ | nindent 4 }}
spec:
  {{- /* Not maxUnavailable, which needs an owner that Kubernetes knows how to count. */}}
  minAvailable: {{ $count }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "paceline.selector" $ | nindent 6 }}
      ray.io/group: {{ $group }}
{{- end }}
{{- end }}
