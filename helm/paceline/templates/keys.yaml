{{- /*
The list of keys is a mounted file, as the keys are. KubeRay holds back a changed Serve config while
a second cluster is starting, and a revocation cannot wait for that.
*/ -}}
{{- $keys := list -}}
{{- range $key := .Values.api_keys -}}
  {{- range $class := without ($key.classes | default list) "default" "flex" -}}
    {{- if not (hasKey ($.Values.classes | default dict) $class) -}}
      {{- fail (printf "api_keys names the class %s, which is not in classes." $class) -}}
    {{- end -}}
  {{- end -}}
  {{- $file := printf "/keys/secrets/%s/%s" $key.secret.name $key.secret.key -}}
  {{- $keys = append $keys (set (omit $key "secret") "file" $file) -}}
{{- end -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "paceline.name" . }}-key-list
  labels: {{- include "paceline.labels" . | nindent 4 }}
data:
  keys.json: {{ toPrettyJson $keys | toJson }}
