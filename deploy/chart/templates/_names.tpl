{{/* The release names everything, so that a pod's address is short and easy to predict. */}}
{{- define "mqa.name" -}}
{{- /* A Service's name is a DNS label, and a StatefulSet adds 11 characters to its own. */ -}}
{{- if not (regexMatch "^[a-z][a-z0-9-]{0,51}$" .Release.Name) -}}
{{- fail (printf "the release's name is %q; it must be a letter and up to 51 letters, digits and hyphens" .Release.Name) -}}
{{- end -}}
{{- .Release.Name -}}
{{- end }}

{{- define "mqa.selector" -}}
app.kubernetes.io/name: mqa-server
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes the root context as `root`, and optionally a `suffix` for the name and more `labels`. */}}
{{- define "mqa.metadata" -}}
{{- $labels := include "mqa.selector" .root | fromYaml -}}
{{- $_ := set $labels "app.kubernetes.io/version" .root.Chart.AppVersion -}}
{{- $_ := set $labels "app.kubernetes.io/managed-by" .root.Release.Service -}}
name: {{ print (include "mqa.name" .root) (.suffix | default "") | quote }}
namespace: {{ .root.Release.Namespace | quote }}
labels: {{- merge $labels (.labels | default dict) | toYaml | nindent 2 }}
{{- end }}

{{- define "mqa.tokenSecret" -}}
{{- .Values.access.token.existingSecret | default (print (include "mqa.name" .) "-token") -}}
{{- end }}

{{- define "mqa.tlsSecret" -}}
{{- .Values.access.tls.existingSecret | default (print (include "mqa.name" .) "-tls") -}}
{{- end }}
