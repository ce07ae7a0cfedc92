{{/* The scheduler's variables. `mqa-server info` and `bench` read the same ones. */}}
{{- define "mqa.schedulerEnv" -}}
{{- $access := .Values.access -}}
MQA_ADDRESS: localhost:50051
{{- if $access.token.enabled }}
MQA_TOKEN_FILE: /etc/mqa/token/token
{{- end }}
{{- if include "mqa.schedulerSecret" . }}
MQA_CA_FILE: /etc/mqa/client/ca.crt
{{- /* Any first label matches the generated certificate. */}}
MQA_SERVER_NAME: {{ printf "localhost.%s.%s.svc" (include "mqa.name" .) .Release.Namespace | quote }}
{{- if $access.tls.mutual }}
MQA_CERT_FILE: /etc/mqa/client/tls.crt
MQA_KEY_FILE: /etc/mqa/client/tls.key
{{- end }}
{{- end }}
{{- end }}

{{/* Empty unless the chart made the certificates, for only then does it know their authority. */}}
{{- define "mqa.schedulerSecret" -}}
{{- $tls := .Values.access.tls -}}
{{- if and .Values.scheduler.container $tls.enabled (not $tls.existingSecret) -}}
{{- include "mqa.name" . }}{{ ternary "-client" "-tls" $tls.mutual -}}
{{- end -}}
{{- end }}

{{- define "mqa.scheduler" -}}
{{- $container := deepCopy .Values.scheduler.container -}}

{{- $env := $container.env | default list -}}
{{- $defaults := include "mqa.schedulerEnv" . | fromYaml -}}
{{- range $env }}{{ $_ := unset $defaults .name }}{{ end -}}
{{- range $name, $value := $defaults }}{{ $env = prepend $env (dict "name" $name "value" $value) }}{{ end -}}

{{- $folders := dict "lanes" "/run/mqa" -}}
{{- if .Values.access.token.enabled }}{{ $_ := set $folders "token" "/etc/mqa/token" }}{{ end -}}
{{- if include "mqa.schedulerSecret" . }}{{ $_ := set $folders "client" "/etc/mqa/client" }}{{ end -}}
{{- $mounts := $container.volumeMounts | default list -}}
{{- range $name, $path := $folders }}
{{- $mounts = append $mounts (dict "name" $name "mountPath" $path "readOnly" true) -}}
{{- end -}}

{{- $restricted := dict "allowPrivilegeEscalation" false "capabilities" (dict "drop" (list "ALL")) -}}
{{- $_ := set $container "securityContext" ($container.securityContext | default $restricted) -}}
{{- merge (dict "name" "scheduler" "env" $env "volumeMounts" $mounts) $container | toJson -}}
{{- end }}
