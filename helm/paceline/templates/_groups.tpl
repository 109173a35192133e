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

    {{- $words := concat ($values.vllm_args | default list) ($model.vllm_args | default list) ($given.vllm_args | default list) -}}
    {{- include "paceline.requireQuotedNames" (dict "root" $ "words" $words) -}}
    {{- $words = toStrings $words -}}
    {{- if and $model.adapters (not (regexMatch "--enable[-_]lora" (join " " $words))) -}}
      {{- fail (printf "%sadapters need --enable-lora in vllm_args." $where) -}}
    {{- end -}}
    {{- $layout := include "paceline.layout" (dict "root" $ "words" $words) | fromJson -}}
    {{- $devices := int $layout.podDevices -}}
    {{- $counted := or $given.replicas $given.autoscaling | empty | ternary $model $given -}}
    {{- $scale := dict "where" (print $where "groups." $name) "given" $counted "replicas" $values.replicas "pods" $layout.pods -}}
    {{- $_ := set $group "scale" (include "paceline.scale" $scale | fromJson) -}}
    {{- $_ := set $group "replicaPods" $layout.nodes -}}
    {{- $_ := set $group "gpus" (eq $values.device "gpu" | ternary $devices 0) -}}
    {{- if not (hasKey $group "resources") -}}
      {{- $cache := dig "host_cache" (dig "host_cache" "auto" (pick $values "host_cache")) $group -}}
      {{- $cacheGi := include "paceline.hostCacheGi" (dict "size" $cache "gpus" $group.gpus "nodes" $layout.nodes) | atoi -}}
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
    {{- $scale := include "paceline.scale" (dict "where" (print $where "speech") "given" $given "replicas" 1 "pods" 1) | fromJson -}}
    {{- $deployment := list "Speaker" (regexReplaceAll "[^A-Za-z0-9-]" $served "_") | compact | join "-" -}}
    {{- range $key, $value := dict "scale" $scale "deployment" $deployment "served" $served "speaks" true "gpus" (eq $values.device "gpu" | ternary 1 0) -}}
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

{{/*
Serve counts workers, of which each replica has `pods`. A fixed count is a range of one, because
Serve restarts everything when a policy appears.
*/}}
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
{{- range $key := list "min_replicas" "max_replicas" }}{{ $_ := set $scale $key (mul (get $scale $key) $.pods) }}{{ end -}}
{{- /* It starts with a replica even if it may have none, so that a fault shows at once. */ -}}
{{- if not $scale.min_replicas }}{{ $_ := set $scale "initial_replicas" .pods }}{{ end -}}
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

{{/* The pods that the `words` of vLLM's flags call for, as actors/config/layout.py reads them. */}}
{{- define "paceline.layout" -}}
{{- $words := .words -}}
{{- /* `python -m deploy` writes this file from actors/config/vllm_flags.py. */ -}}
{{- $known := .root.Files.Get "files/vllm-flags.json" | fromJson -}}
{{- $sizes := dict -}}
{{- $sharesExperts := false -}}
{{- range $index, $word := $words -}}
  {{- $parts := splitn "=" 2 $word -}}
  {{- $spelling := replace "_" "-" $parts._0 -}}
  {{- if has (splitList " " $spelling | first) $known.secrets -}}
    {{- fail "Anyone who can read the RayService can read vllm_args. Use api_keys and hfTokenSecret." -}}
  {{- end -}}
  {{- if has $spelling $known.expertParallel }}{{ $sharesExperts = true }}{{ end -}}
  {{- if has $spelling $known.noExpertParallel }}{{ $sharesExperts = false }}{{ end -}}
  {{- range $flag, $spellings := $known.sizes -}}
    {{- if has $spelling $spellings -}}
      {{- $next := index (append $words "") (add1 $index) -}}
      {{- $_ := set $sizes $flag (contains "=" $word | ternary $parts._1 $next) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- $rank := 1 -}}
{{- range $flag, $size := $sizes -}}
  {{- if not (regexMatch "^0*[1-9][0-9]*$" $size) -}}
    {{- fail (printf "%s must be a whole number above 0." $flag) -}}
  {{- end -}}
  {{- if has $flag $known.rankSizes }}{{ $rank = mul $rank (atoi $size) }}{{ end -}}
{{- end -}}
{{- $data := get $sizes "--data-parallel-size" | atoi | default 1 -}}
{{- $nodes := get $sizes "--nnodes" | atoi | default 1 -}}
{{- with get $sizes "--data-parallel-size-local" | atoi -}}
  {{- if mod $data . }}{{ fail "--data-parallel-size-local must divide --data-parallel-size." }}{{ end -}}
  {{- if eq $nodes 1 }}{{ $nodes = div $data . }}{{ end -}}
{{- end -}}
{{- $each := div (mul $rank $data) $nodes -}}
{{- if or (mod (mul $rank $data) $nodes) (mod (max $each $rank) (min $each $rank)) -}}
  {{- fail (printf "The parallel sizes call for %d x %d devices, which --nnodes %d does not divide evenly." $data $rank $nodes) -}}
{{- end -}}
{{- if $sharesExperts -}}
  {{- dict "podDevices" $each "nodes" $nodes "pods" $nodes | toJson -}}
{{- else -}}
  {{- $nodes = div $nodes $data | max 1 -}}
  {{- dict "podDevices" (div $rank $nodes) "nodes" $nodes "pods" (mul $nodes $data) | toJson -}}
{{- end -}}
{{- end }}

{{/* The whole GiB that a pod needs for its part of a host cache of this `size`. `auto` is 24 a GPU. */}}
{{- define "paceline.hostCacheGi" -}}
{{- $size := toString .size | lower -}}
{{- if has $size (list "off" "false" "0") -}}
  0
{{- else if has $size (list "auto" "<nil>") -}}
  {{- mul 24 .gpus -}}
{{- else -}}
  {{- $units := dict "m" 1e6 "g" 1e9 "t" 1e12 "mi" 1048576 "gi" 1073741824 "ti" 1099511627776 -}}
  {{- divf (mulf (regexFind "^[0-9.]+" $size) (regexFind "[mgt]i?" $size | get $units)) $units.gi .nodes | ceil | int -}}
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
