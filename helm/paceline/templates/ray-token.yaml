{{- if not .Values.rayTokenSecret -}}
{{- $name := include "paceline.rayTokenSecret" . -}}
{{- /* Pods read the token as they start, so a new one would lock them out of a running cluster. */ -}}
{{- $existing := lookup "v1" "Secret" .Release.Namespace (trimAll "\"" $name) -}}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "paceline.labels" . | nindent 4 }}
data:
  auth_token: {{ dig "data" "auth_token" (randAlphaNum 64 | b64enc) $existing | quote }}
{{- end }}
