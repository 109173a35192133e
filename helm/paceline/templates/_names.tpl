{{/* KubeRay refuses a RayService with a longer name. */}}
{{- define "paceline.name" -}}
{{- $name := contains .Chart.Name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) -}}
{{- $name | replace "." "-" | trunc 47 | trimSuffix "-" -}}
{{- end }}

{{/* No version here: a change to a pod's labels makes KubeRay build a second cluster. */}}
{{- define "paceline.selector" -}}
app.kubernetes.io/part-of: paceline
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "paceline.labels" -}}
{{ include "paceline.selector" . }}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "paceline.image" -}}
{{- $repository := required "Set image.repository to the image built from deploy/Dockerfile." .Values.image.repository -}}
{{- printf "%s:%v" $repository (.Values.image.tag | default .Chart.AppVersion) | quote -}}
{{- end }}

{{- define "paceline.rayTokenSecret" -}}
{{- .Values.rayTokenSecret | default (printf "%s-ray-token" (include "paceline.name" .)) | quote -}}
{{- end }}

{{- define "paceline.host" -}}
{{ include "paceline.name" . }}.{{ .Release.Namespace }}.svc:{{ .Values.service.port }}
{{- end }}

{{/* The `job` label of this release's series. */}}
{{- define "paceline.job" -}}
{{ .Release.Namespace }}/{{ include "paceline.name" . }}
{{- end }}

{{/* The Ray resource that only one group's pods offer. KubeRay takes any `*gpu` for a GPU count. */}}
{{- define "paceline.slot" -}}
{{ . }}-slot
{{- end }}

{{- define "paceline.serviceSpec" -}}
{type: {{ .Values.service.type }}, ports: [{name: http, port: {{ .Values.service.port }}, targetPort: http}]}
{{- end }}
