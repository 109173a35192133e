{{- /*
It has no selector. KubeRay writes one, for the one cluster that should have the clients, because
the RayService names this Service as its own.
*/ -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "paceline.name" . }}
  labels:
    {{- include "paceline.labels" . | nindent 4 }}
    app.kubernetes.io/component: gateway
  annotations: {{ toJson .Values.service.annotations }}
spec: {{ include "paceline.serviceSpec" . }}
