{{- $name := include "paceline.name" . -}}
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: {{ $name }}
  labels: {{- include "paceline.labels" . | nindent 4 }}
spec:
  serveConfigV2: |
    {{- include "paceline.serveConfig" . | nindent 4 }}
  {{- /* KubeRay's Service takes in every worker pod. It only tells KubeRay that the cluster is up. */}}
  serveService:
    metadata:
      name: {{ $name }}-ray-pods
  excludeHeadPodFromServeSvc: true
  {{- /* After an upgrade, the old cluster stays for as long as a worker would drain. */}}
  rayClusterDeletionDelaySeconds: {{ include "paceline.rayDrain" (dict "root" . "role" "worker") }}
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions:
      mode: token
      secretName: {{ include "paceline.rayTokenSecret" . }}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      securityContext: {{ toJson .Values.securityContext }}
    {{- with .Values.gcsFaultTolerance }}
    {{- if .redisAddress }}
    gcsFaultToleranceOptions:
      redisAddress: {{ toJson .redisAddress }}
      {{- with .passwordSecret }}
      redisPassword: {valueFrom: {secretKeyRef: {{ toJson . }}}}
      {{- end }}
    {{- end }}
    {{- end }}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template: {{- include "paceline.pod" (dict "root" . "role" "head" "pod" .Values.head) | nindent 8 }}
    workerGroupSpecs:
      - {{ include "paceline.podGroup" (dict "root" . "role" "gateway" "name" "gateway" "pod" .Values.gateway "replicas" .Values.gateways) | indent 8 | trim }}
      {{- range $name, $group := include "paceline.groups" . | fromJson }}
      - {{ include "paceline.podGroup" (dict "root" $ "role" "worker" "name" (print "worker-" $name) "pod" $group "replicas" $group.scale.min_replicas) | indent 8 | trim }}
      {{- end }}
