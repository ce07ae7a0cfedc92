{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "mqa.metadata" (dict "root" .) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "mqa.selector" . | nindent 6 }}
  # With no egress rule: the server opens no connection.
  policyTypes: [Ingress, Egress]
  {{- $rules := list }}
  {{- range $port, $peers := dict "grpc" .Values.networkPolicy.clients "metrics" .Values.networkPolicy.scrapers }}
  {{- /* A rule without peers would admit everyone. */}}
  {{- if $peers }}
  {{- $rules = append $rules (dict "from" $peers "ports" (list (dict "port" $port))) }}
  {{- end }}
  {{- end }}
  ingress: {{- toYaml $rules | nindent 4 }}
{{- end }}
