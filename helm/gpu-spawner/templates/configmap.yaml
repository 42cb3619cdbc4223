apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Values.name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "gpu-spawner.labels" . | nindent 4 }}
data:
  gpu_config.yaml: |
    {{- include "gpu-spawner.config" . | nindent 4 }}
