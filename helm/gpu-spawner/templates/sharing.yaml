{{- if .Values.sharingConfigMap.create }}
{{- $entries := dict }}
{{- range (.Values.config | default dict).sharing }}
  {{- $name := include "gpu-spawner.text" .name }}
  {{- if hasKey $entries $name }}
    {{- fail (printf "config.sharing: two entries are named %s." $name) }}
  {{- end }}
  {{- $_ := set $entries $name . }}
{{- else }}
  {{- fail "sharingConfigMap.create is true, but config.sharing has no entries." }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Values.sharingConfigMap.name | quote }}
  namespace: {{ .Values.sharingConfigMap.namespace | quote }}
  labels:
    {{- include "gpu-spawner.labels" . | nindent 4 }}
  annotations:
    gpu-spawner/sharing-keys: {{ keys $entries | sortAlpha | join "," | quote }}
    # The device plugin cannot start without it while the ClusterPolicy names it.
    helm.sh/resource-policy: keep
data:
  {{- range $name, $entry := $entries }}
  {{ quote $name }}: |
    {{- include "gpu-spawner.pluginConfig" $entry | nindent 4 }}
  {{- end }}
{{- end }}
