{{/*
Every worker group of every model, with its defaults filled in, as a JSON object. Each is under the
name that its pods have in KubeRay.
*/}}
{{- define "paceline.groups" -}}
{{- $values := .Values -}}
{{- if $values.models -}}
  {{- if or $values.groups $values.adapters $values.speech (ne $values.model "HuggingFaceTB/SmolLM2-135M-Instruct") -}}
    {{- fail "With models, each of model, groups, adapters and speech belongs inside a model." -}}
  {{- end -}}
{{- end -}}
{{- $all := dict -}}
{{- range $served, $model := $values.models | default (dict "" (pick $values "model" "groups" "adapters" "speech")) -}}
  {{- $where := empty $served | ternary "" (printf "models.%s." $served) -}}
  {{- if and $model.replicas $model.autoscaling -}}
    {{- fail (printf "models.%s: give either replicas or autoscaling." $served) -}}
  {{- end -}}
  {{- range $name, $given := $model.groups | default (dict "default" dict) -}}
    {{- $group := deepCopy (omit $values.worker "resources") -}}
    {{- range $layer := list (omit $model "vllm_args" "groups" "replicas" "autoscaling" "speech") $given -}}
      {{- range $key, $value := $layer }}{{ $_ := set $group $key $value }}{{ end -}}
    {{- end -}}

    {{- $counted := or $given.replicas $given.autoscaling | empty | ternary $model $given -}}
    {{- $scale := dict "where" (print $where "groups." $name) "given" $counted "replicas" $values.replicas -}}
    {{- $_ := set $group "scale" (include "paceline.scale" $scale | fromJson) -}}

    {{- $words := concat ($values.vllm_args | default list) ($model.vllm_args | default list) ($given.vllm_args | default list) -}}
    {{- include "paceline.requireQuotedNames" (dict "root" $ "words" $words) -}}
    {{- $words = toStrings $words -}}
    {{- if and $model.adapters (not (regexMatch "--enable[-_]lora" (join " " $words))) -}}
      {{- fail (printf "%sadapters need --enable-lora in vllm_args." $where) -}}
    {{- end -}}
    {{- $devices := include "paceline.devices" (dict "root" $ "words" $words) | atoi -}}
    {{- $_ := set $group "gpus" (eq $values.device "gpu" | ternary $devices 0) -}}
    {{- if not (hasKey $group "resources") -}}
      {{- $cache := dig "host_cache" (dig "host_cache" "auto" (pick $values "host_cache")) $group -}}
      {{- $cacheGi := include "paceline.hostCacheGi" (dict "size" $cache "gpus" $group.gpus) | atoi -}}
      {{- $sized := dict "given" ($values.worker.resources | default dict) "devices" $devices "cacheGi" $cacheGi -}}
      {{- $_ := set $group "resources" (include "paceline.workerResources" $sized | fromJson) -}}
    {{- end -}}

    {{- /* Serve's name for the group, as actors/config/deployments.py makes it. */ -}}
    {{- $parts := list (regexReplaceAll "[^A-Za-z0-9-]" $served "_") (eq $name "default" | ternary "" $name) -}}
    {{- $_ := set $group "deployment" (list "Worker" (compact $parts | join ".") | compact | join "-") -}}
    {{- $_ := set $group "name" $name -}}
    {{- $_ := set $group "served" $served -}}

    {{- $pods := list "worker" (include "paceline.slug" $served) $name | compact | join "-" -}}
    {{- if hasKey $all $pods -}}
      {{- fail (printf "Two groups would have pods named %s. Rename one." $pods) -}}
    {{- end -}}
    {{- $_ := set $all $pods $group -}}
  {{- end -}}

  {{- /* To Kubernetes, a model's speakers are one more group of workers, with one device each. */ -}}
  {{- if or $model.speech (kindIs "map" $model.speech) -}}
    {{- $given := kindIs "map" $model.speech | ternary $model.speech dict -}}
    {{- $group := deepCopy (omit $values.worker "resources") -}}
    {{- $_ := set $group "resources" (include "paceline.workerResources" (dict "given" dict "devices" 1 "cacheGi" 0) | fromJson) -}}
    {{- range $key, $value := $given }}{{ $_ := set $group $key $value }}{{ end -}}
    {{- $scale := include "paceline.scale" (dict "where" (print $where "speech") "given" $given "replicas" 1) | fromJson -}}
    {{- $deployment := list "Speaker" (regexReplaceAll "[^A-Za-z0-9-]" $served "_") | compact | join "-" -}}
    {{- range $key, $value := dict "scale" $scale "deployment" $deployment "served" $served "model" $model.model "speaks" true "gpus" (eq $values.device "gpu" | ternary 1 0) -}}
      {{- $_ := set $group $key $value -}}
    {{- end -}}
    {{- $_ := set $all (list "speaker" (include "paceline.slug" $served) | compact | join "-") $group -}}
  {{- end -}}
{{- end -}}
{{- toJson $all -}}
{{- end }}

{{/* A model's name as part of a label, which has 63 characters and few kinds of them. */}}
{{- define "paceline.slug" -}}
{{- $slug := regexReplaceAll "[^a-z0-9]+" (lower .) "-" | trunc 16 | trimAll "-" -}}
{{- eq $slug . | ternary $slug (printf "%s-%s" $slug (sha256sum . | trunc 6)) -}}
{{- end }}

{{/* A fixed count is a range of one, because Serve restarts everything when a policy appears. */}}
{{- define "paceline.scale" -}}
{{- if and .given.replicas .given.autoscaling -}}
  {{- fail (printf "%s: give either replicas or autoscaling." .where) -}}
{{- end -}}
{{- $count := .given.replicas | default .replicas | default 1 -}}
{{- $scale := dict "min_replicas" 1 "upscale_delay_s" 10 "downscale_delay_s" 300 -}}
{{- range $key, $value := .given.autoscaling | default (dict "min_replicas" $count "max_replicas" $count) -}}
  {{- $_ := set $scale $key $value -}}
{{- end -}}
{{- if gt (int $scale.min_replicas) (int $scale.max_replicas) -}}
  {{- fail (printf "%s: min_replicas is above max_replicas." .where) -}}
{{- end -}}
{{- /* It starts with a replica even if it may have none, so that a fault shows at once. */ -}}
{{- if not $scale.min_replicas }}{{ $_ := set $scale "initial_replicas" 1 }}{{ end -}}
{{- toJson $scale -}}
{{- end }}

{{/* Helm has already read an unquoted 0123 as 83, so a number where a name belongs is refused. */}}
{{- define "paceline.requireQuotedNames" -}}
{{- $names := (.root.Files.Get "files/vllm-flags.json" | fromJson).names -}}
{{- $flag := "" -}}
{{- range $word := .words -}}
  {{- if kindIs "string" $word -}}
    {{- if hasPrefix "-" $word }}{{ $flag = replace "_" "-" $word }}{{ end -}}
  {{- else if has $flag $names -}}
    {{- fail (printf "vllm_args: write what follows %s in quotes, or YAML does not keep it as typed." $flag) -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{/* How many devices a replica needs, from the `words` of its vLLM flags. */}}
{{- define "paceline.devices" -}}
{{- $words := .words -}}
{{- /* `python -m deploy` writes this file from actors/config/vllm_flags.py. */ -}}
{{- $known := .root.Files.Get "files/vllm-flags.json" | fromJson -}}
{{- $sizes := dict -}}
{{- range $index, $word := $words -}}
  {{- $parts := splitn "=" 2 $word -}}
  {{- $spelling := replace "_" "-" $parts._0 -}}
  {{- if has (splitList " " $spelling | first) $known.secrets -}}
    {{- fail "Anyone who can read the RayService can read vllm_args. Use api_keys and hfTokenSecret." -}}
  {{- end -}}
  {{- range $flag, $spellings := $known.parallelSizes -}}
    {{- if has $spelling $spellings -}}
      {{- $next := index (append $words "") (add1 $index) -}}
      {{- $_ := set $sizes $flag (contains "=" $word | ternary $parts._1 $next) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- $devices := 1 -}}
{{- range $flag, $size := $sizes -}}
  {{- if not (regexMatch "^0*[1-9][0-9]*$" $size) -}}
    {{- fail (printf "%s must be a whole number above 0." $flag) -}}
  {{- end -}}
  {{- $devices = mul $devices (atoi $size) -}}
{{- end -}}
{{- if and (eq .root.Values.device "cpu") (gt $devices 1) -}}
  {{- fail (printf "A replica of %d devices needs device: gpu." $devices) -}}
{{- end -}}
{{- $devices -}}
{{- end }}

{{/* The whole GiB that a pod needs for a host cache of this `size`. With `auto`, 24 for each GPU. */}}
{{- define "paceline.hostCacheGi" -}}
{{- $size := toString .size | lower -}}
{{- if has $size (list "off" "false" "0") -}}
  0
{{- else if has $size (list "auto" "<nil>") -}}
  {{- mul 24 .gpus -}}
{{- else -}}
  {{- $units := dict "m" 1e6 "g" 1e9 "t" 1e12 "mi" 1048576 "gi" 1073741824 "ti" 1099511627776 -}}
  {{- divf (mulf (regexFind "^[0-9.]+" $size) (regexFind "[mgt]i?" $size | get $units)) $units.gi | ceil | int -}}
{{- end -}}
{{- end }}

{{/*
`worker.resources`, over 4 cores and 24 GiB for each device, and the host cache. Where it names a
resource, that one is not multiplied, so that a default request cannot grow past a given limit.
*/}}
{{- define "paceline.workerResources" -}}
{{- $named := concat (keys (.given.requests | default dict)) (keys (.given.limits | default dict)) -}}
{{- $cpu := has "cpu" $named | ternary 1 .devices | mul 4 -}}
{{- $memory := has "memory" $named | ternary 24 (mul .devices 24 | add .cacheGi) | printf "%dGi" -}}
{{- $resources := dict "requests" (dict "cpu" $cpu "memory" $memory) "limits" (dict "memory" $memory) -}}
{{- range $kind, $amounts := .given -}}
  {{- if and (hasKey $resources $kind) (kindIs "map" $amounts) -}}
    {{- $own := get $resources $kind -}}
    {{- range $key, $amount := $amounts -}}
      {{- $_ := set $own $key $amount -}}
      {{- if kindIs "invalid" $amount }}{{ $_ := unset $own $key }}{{ end -}}
    {{- end -}}
  {{- else -}}
    {{- $_ := set $resources $kind ($amounts | default dict) -}}
  {{- end -}}
{{- end -}}
{{- toJson $resources -}}
{{- end }}

{{/* The groups of pods that the installed RayService has, as JSON. `helm template` sees none. */}}
{{- define "paceline.installedGroups" -}}
{{- $service := lookup "ray.io/v1" "RayService" .Release.Namespace (include "paceline.name" .) -}}
{{- dig "spec" "rayClusterConfig" "workerGroupSpecs" list $service | toJson -}}
{{- end }}
