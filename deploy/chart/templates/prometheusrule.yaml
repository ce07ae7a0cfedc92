{{- if .Values.monitoring.prometheusRule }}
{{- /* Narrowed to this release, or two releases would each alert for both. */}}
{{- $job := `job="mqa-server"` }}
{{- $release := printf "%s, namespace=%q, service=%q" $job .Release.Namespace (include "mqa.name" .) }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "mqa.metadata" (dict "root" . "labels" .Values.monitoring.labels) | nindent 2 }}
spec: {{- .Files.Get "files/alerts.yaml" | replace $job $release | nindent 2 }}
{{- end }}
