{{- if or .Values.configFile .Values.tuningTable }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "mqa.metadata" (dict "root" . "suffix" "-config") | nindent 2 }}
data:
  {{- with .Values.configFile }}
  caches.toml: {{ toJson . }}
  {{- end }}
  {{- with .Values.tuningTable }}
  tuning.json: {{ toJson . }}
  {{- end }}
{{- end }}
