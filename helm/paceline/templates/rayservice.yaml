{{- $name := include "paceline.name" . -}}
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: {{ $name }}
  labels: {{- include "paceline.labels" . | nindent 4 }}
  {{- /*
  KubeRay would add this by writing the whole object back in its own spelling. It would then own
  parts of the spec, and Helm 4 would refuse every upgrade as a conflict.
  */}}
  finalizers: [ray.io/rayservice-finalizer]
spec:
  serveConfigV2: |
    {{- include "paceline.serveConfig" . | nindent 4 }}
  serveService:
    metadata:
      name: {{ $name }}
    spec: {{ include "paceline.serviceSpec" . }}
  excludeHeadPodFromServeSvc: true
  {{- /*
  The old cluster's time to drain. Clients' open connections may bring it requests for 105 s more:
  CONNECTION_AGE_S and KEEP_ALIVE_S, in actors/api/listener.py.
  */}}
  rayClusterDeletionDelaySeconds: {{ addf 105 .Values.timeouts.gateway_drain_s | ceil | int }}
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
      {{- /* KubeRay adds a group to a running cluster only if it comes after those that are there. */}}
      {{- $groups := include "paceline.groups" . | fromJson }}
      {{- $order := list }}
      {{- range include "paceline.installedGroups" . | fromJsonArray }}{{ $order = append $order .groupName }}{{ end }}
      {{- range $pods := concat $order (keys $groups | sortAlpha) | uniq }}
      {{- with get $groups $pods }}
      - {{ include "paceline.podGroup" (dict "root" $ "role" "worker" "name" $pods "pod" . "replicas" (max 1 .scale.min_replicas)) | indent 8 | trim }}
      {{- end }}
      {{- end }}
