{{/* A pod's volumes as a JSON list, each with the `path` to mount it at. Takes `root` and `role`. */}}
{{- define "paceline.volumes" -}}
{{- $values := .root.Values -}}
{{- $volumes := list -}}
{{- if ne .role "head" -}}
  {{- $source := $values.modelCache | default (dict "emptyDir" dict) -}}
  {{- $volumes = append $volumes (dict "name" "models" "path" "/models" "source" $source) -}}
{{- end -}}
{{- if and (eq .role "worker") $values.compileCache -}}
  {{- $volumes = append $volumes (dict "name" "compiled" "path" "/compiled" "source" $values.compileCache) -}}
{{- end -}}
{{- if and (eq .role "worker") .pod.gpus -}}
  {{- /* vLLM keeps the host cache here. It counts against the pod's memory, which bounds it. */ -}}
  {{- $volumes = append $volumes (dict "name" "shared-mem" "path" "/dev/shm" "source" (dict "emptyDir" (dict "medium" "Memory"))) -}}
{{- end -}}
{{- if eq .role "gateway" -}}
  {{- $list := dict "configMap" (dict "name" (printf "%s-key-list" (include "paceline.name" .root))) -}}
  {{- $volumes = append $volumes (dict "name" "key-list" "path" "/keys/list" "source" $list) -}}
  {{- range $secret := include "paceline.keySecrets" .root | fromJsonArray -}}
    {{- /* Optional, so that deleting the Secret revokes its keys and stops no pod from starting. */ -}}
    {{- $source := dict "secret" (dict "secretName" $secret "optional" true) -}}
    {{- $name := printf "keys-%s" (sha256sum $secret | trunc 10) -}}
    {{- $volumes = append $volumes (dict "name" $name "path" (print "/keys/secrets/" $secret) "source" $source) -}}
  {{- end -}}
{{- end -}}
{{- toJson $volumes -}}
{{- end }}

{{/* A Secret stays mounted after its last key has gone, since new mounts mean a second cluster. */}}
{{- define "paceline.keySecrets" -}}
{{- $names := .Values.keySecrets | default list -}}
{{- range .Values.api_keys }}{{ $names = append $names .secret.name }}{{ end -}}
{{- range $group := include "paceline.installedGroups" . | fromJsonArray -}}
  {{- range dig "template" "spec" "volumes" list $group -}}
    {{- if hasPrefix "keys-" .name }}{{ $names = append $names .secret.secretName }}{{ end -}}
  {{- end -}}
{{- end -}}
{{- uniq $names | sortAlpha | toJson -}}
{{- end }}

{{/* The folder for compiled kernels and graphs, or nothing if no volume can take them. */}}
{{- define "paceline.compileFolder" -}}
{{- if .Values.compileCache -}}
  /compiled
{{- else if not (regexMatch `"readOnly":true|^\{"image":` (toJson .Values.modelCache)) -}}
  /models/compiled
{{- end -}}
{{- end }}
