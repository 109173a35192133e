apiVersion: v1
kind: Service
metadata:
  name: {{ include "paceline.name" . }}
  labels:
    {{- include "paceline.labels" . | nindent 4 }}
    app.kubernetes.io/component: gateway
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "paceline.selector" . | nindent 4 }}
    app.kubernetes.io/component: gateway
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
