{{- if .Values.monitoring.dashboard }}
{{- $labels := merge (dict) (.Values.monitoring.labels | default dict) (dict "grafana_dashboard" "1") }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "mqa.metadata" (dict "root" . "suffix" "-dashboard" "labels" $labels) | nindent 2 }}
data:
  mqa-server.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
