{{- define "mqa.args" -}}
- serve
- --port=50051
- --metrics-port=9464
- --state-dir=/var/lib/mqa
{{- range $flag, $value := .Values.server }}
{{- if kindIs "bool" $value }}
- --{{ ternary "" "no-" $value }}{{ $flag }}
{{- else }}
{{- /* Helm reads numbers as floats, and would print a large one with an exponent. */}}
- {{ printf "--%s=%s" $flag (kindIs "string" $value | ternary $value (toJson $value)) | quote }}
{{- end }}
{{- end }}
{{- if .Values.tcpLanes }}
- --lane-port=50052
{{- end }}
{{- if .Values.scheduler.container }}
- --lane-dir=/run/mqa
{{- end }}
{{- if .Values.configFile }}
- --config-file=/etc/mqa/config/caches.toml
{{- end }}
{{- if .Values.tuningTable }}
- --tuning-table=/etc/mqa/config/tuning.json
{{- end }}
{{- if .Values.access.token.enabled }}
- --token-file=/etc/mqa/token/token
{{- end }}
{{- if .Values.access.tls.enabled }}
- --tls-cert-file=/etc/mqa/tls/tls.crt
- --tls-key-file=/etc/mqa/tls/tls.key
{{- end }}
{{- if .Values.access.tls.mutual }}
{{- if not .Values.access.tls.enabled }}
{{- fail "access.tls.mutual needs access.tls.enabled" }}
{{- end }}
- --tls-client-ca-file=/etc/mqa/tls/ca.crt
{{- end }}
{{- end }}

{{- define "mqa.container" -}}
{{- $hint := "is empty; install with values-mi300x.yaml, values-mi355x.yaml or values-nvidia.yaml" -}}
{{- $repository := required (print "image.repository " $hint) .Values.image.repository -}}
{{- $gpu := dict (required (print "gpu.resource " $hint) .Values.gpu.resource) 1 -}}
{{- $env := dict "HOME" "/tmp" "TRITON_CACHE_DIR" "/var/cache/mqa/triton" -}}
{{- /* An AMD GPU's core dump would overfill /tmp, and the pod would be evicted with its log. */ -}}
{{- $_ := set $env "HSA_DISABLE_COREDUMP_ON_EXCEPTION" "1" -}}
name: server
image: {{ printf "%s:%s" $repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
args: {{- include "mqa.args" . | nindent 2 }}
env:
  {{- range $name, $value := mergeOverwrite $env (.Values.env | default dict) }}
  - {name: {{ quote $name }}, value: {{ toJson $value }}}
  {{- end }}
ports:
  - {name: grpc, containerPort: 50051}
  - {name: metrics, containerPort: 9464}
  {{- if .Values.tcpLanes }}
  - {name: lanes, containerPort: 50052}
  {{- end }}
# Liveness is not probed until this passes, so a long warm-up is not cut short.
startupProbe:
  httpGet: {path: /readyz, port: metrics}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: {{ divf .Values.startupSeconds 5 | ceil | int }}
readinessProbe:
  httpGet: {path: /readyz, port: metrics}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: 2
# A restart loses the caches, so one slow answer must not cause it.
livenessProbe:
  httpGet: {path: /livez, port: metrics}
  periodSeconds: 10
  timeoutSeconds: 10
  failureThreshold: 3
resources: {{- merge (dict "limits" $gpu) .Values.resources | toYaml | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
# Whole folders: a file mounted by subPath would not follow its Secret.
volumeMounts:
  - {name: kernels, mountPath: /var/cache/mqa}
  - {name: state, mountPath: /var/lib/mqa}
  - {name: tmp, mountPath: /tmp}
  {{- if .Values.scheduler.container }}
  - {name: lanes, mountPath: /run/mqa}
  {{- end }}
  {{- if or .Values.configFile .Values.tuningTable }}
  - {name: config, mountPath: /etc/mqa/config, readOnly: true}
  {{- end }}
  {{- if .Values.access.token.enabled }}
  - {name: token, mountPath: /etc/mqa/token, readOnly: true}
  {{- end }}
  {{- if .Values.access.tls.enabled }}
  - {name: tls, mountPath: /etc/mqa/tls, readOnly: true}
  {{- end }}
{{- end }}
