apiVersion: v1
kind: Pod
metadata:
  name: {{ include "paceline.name" . }}-test
  labels: {{- include "paceline.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  securityContext: {{ toJson .Values.podSecurityContext }}
  imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
  {{- /* Where the gateways run, the image is likely to be there already. */}}
  nodeSelector: {{ toJson .Values.gateway.nodeSelector }}
  tolerations: {{ toJson .Values.gateway.tolerations }}
  containers:
    - name: ask
      image: {{ include "paceline.image" . }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      securityContext: {{ toJson .Values.securityContext }}
      resources:
        limits: {cpu: 200m, memory: 128Mi}
      command: [python3, -c, {{ .Files.Get "files/ask.py" | toJson }}]
      env:
        - {name: PACELINE_URL, value: "http://{{ include "paceline.host" . }}"}
        {{- with .Values.api_keys }}
        - {name: PACELINE_API_KEY_0, valueFrom: {secretKeyRef: {{ toJson (first .).secret }}}}
        {{- end }}
