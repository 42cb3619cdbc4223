{{- $name := include "gpu-spawner.roleName" . }}
{{- $own := include "gpu-spawner.labels" . | fromYaml }}
{{- with .Values.grafanaDashboard }}
{{- if .create }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ printf "%s.dashboard" $name | quote }}
  namespace: {{ .namespace | default $.Release.Namespace | quote }}
  labels:
    {{- merge dict (.labels | default dict) $own | toYaml | nindent 4 }}
data:
  gpu-spawner.json: |
    {{- $.Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
{{- end }}
{{- with .Values.prometheusRule }}
{{- if .create }}
{{- $selector := .selector | default (printf "namespace=%q" $.Release.Namespace) }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name | quote }}
  namespace: {{ .namespace | default $.Release.Namespace | quote }}
  labels:
    {{- merge dict (.labels | default dict) $own | toYaml | nindent 4 }}
spec:
  {{- $file := $.Files.Get "files/alerts.yaml" | fromYaml }}
  {{- range $file.groups }}
    {{- range .rules }}
      {{- $_ := set . "expr" (replace `namespace=~".*"` $selector .expr) }}
    {{- end }}
  {{- end }}
  {{- toYaml $file | nindent 2 }}
{{- end }}
{{- end }}
