{{- if .Values.monitoring.serviceMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "mqa.metadata" (dict "root" . "labels" .Values.monitoring.labels) | nindent 2 }}
spec:
  # The alerts and the dashboard select job="mqa-server".
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "mqa.selector" . | nindent 6 }}
  endpoints:
    - port: metrics
      # Short enough to see a failed device before the liveness probe restarts its pod.
      interval: 15s
      relabelings:
        # A pod keeps its name when it is replaced, and not its address.
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_name], targetLabel: instance}
{{- end }}
