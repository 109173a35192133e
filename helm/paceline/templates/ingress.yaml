{{- $ingress := .Values.ingress -}}
{{- if $ingress.enabled -}}
{{- $host := required "Set ingress.host." $ingress.host -}}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "paceline.name" . }}
  labels: {{- include "paceline.labels" . | nindent 4 }}
  annotations: {{ toJson $ingress.annotations }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ toJson . }}
  {{- end }}
  {{- with $ingress.tlsSecret }}
  tls:
    - {hosts: [{{ toJson $host }}], secretName: {{ toJson . }}}
  {{- end }}
  rules:
    - host: {{ toJson $host }}
      http:
        paths:
          {{- range $ingress.paths }}
          - path: {{ toJson . }}
            pathType: Prefix
            backend:
              service:
                name: {{ include "paceline.name" $ }}
                port: {name: http}
          {{- end }}
{{- end }}
