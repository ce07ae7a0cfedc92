{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "mqa.metadata" (dict "root" .) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "mqa.selector" . | nindent 6 }}
  # The server opens no connection, so only a scheduler has egress rules.
  policyTypes: [Ingress, Egress]
  {{- $rules := list }}
  {{- /* A rule without peers would admit everyone. */}}
  {{- with .Values.networkPolicy.clients }}
  {{- $ports := list (dict "port" "grpc") }}
  {{- if $.Values.tcpLanes }}
  {{- $ports = append $ports (dict "port" "lanes") }}
  {{- end }}
  {{- $rules = append $rules (dict "from" . "ports" $ports) }}
  {{- end }}
  {{- with .Values.networkPolicy.scrapers }}
  {{- $rules = append $rules (dict "from" . "ports" (list (dict "port" "metrics"))) }}
  {{- end }}
  {{- range .Values.scheduler.ingress }}
  {{- if not .ports }}
  {{- fail "a rule in scheduler.ingress has no ports, so it would open the server's too" }}
  {{- end }}
  {{- $rules = append $rules . }}
  {{- end }}
  ingress: {{- toYaml $rules | nindent 4 }}
  {{- with .Values.scheduler.egress }}
  egress: {{ toJson . }}
  {{- end }}
{{- end }}
