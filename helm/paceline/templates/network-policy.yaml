{{- if .Values.networkPolicy.enabled -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "paceline.name" . }}
  labels: {{- include "paceline.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "paceline.selector" . | nindent 6 }}
  {{- /* Egress stays open, for DNS, the model's download, Redis and the Kubernetes API. */}}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "paceline.selector" . | nindent 14 }}
    - from: [{{ toJson .Values.networkPolicy.operator }}]
      ports: [{port: 8265}]
    - ports: [{port: 8000}, {port: 8080}]
      {{- with .Values.networkPolicy.clients }}
      from: {{ toJson . }}
      {{- end }}
{{- end }}
