{{- define "gpu-spawner.labels" -}}
app.kubernetes.io/name: gpu-spawner
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- /* Cluster-scoped, so it has the namespace in it: each hub in a cluster has its own. */}}
{{- define "gpu-spawner.roleName" -}}
{{ .Values.name }}.{{ .Release.Namespace }}
{{- end }}

{{- define "gpu-spawner.config" -}}
{{- $config := .Values.config | default dict | deepCopy }}
{{- $scope := .Values.rbac.scope }}
{{- $watch := eq $scope "cluster" | ternary "cluster" "namespace" }}
{{- $given := $config.watch | default $watch | lower }}
{{- if ne $given $watch }}
{{- fail (printf "config.watch is %s, but rbac.scope is %s. Leave config.watch out and set rbac.scope, which it follows." $given $scope) }}
{{- end }}
{{- if and (eq $scope "none") (not $config.pools) }}
{{- fail "With rbac.scope none the hub cannot read Nodes, so it would offer no GPU. Describe the GPU nodes in config.pools." }}
{{- end }}
{{- set $config "watch" $watch | toYaml }}
{{- end }}
