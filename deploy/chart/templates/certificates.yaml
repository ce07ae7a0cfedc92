{{- if and .Values.access.tls.enabled (not .Values.access.tls.existingSecret) }}
{{- $name := include "mqa.name" . }}
{{- /* Nothing renews these, so a short life would end in an outage. */}}
{{- $days := 3650 }}

{{- $ca := dict }}
{{- with (lookup "v1" "Secret" .Release.Namespace (print $name "-ca")).data }}
{{- $ca = buildCustomCert (get . "tls.crt") (get . "tls.key") }}
{{- else }}
{{- $ca = genCA (print $name "-ca") $days }}
{{- end }}
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata: {{- include "mqa.metadata" (dict "root" . "suffix" "-ca") | nindent 2 }}
data:
  tls.crt: {{ b64enc $ca.Cert }}
  tls.key: {{ b64enc $ca.Key }}

{{- /* Wildcards, so that scaling needs no new certificate. */}}
{{- $pods := printf "*.%s.%s" $name .Release.Namespace }}
{{- $leaves := dict "-tls" (list $pods (print $pods ".svc") (print $pods ".svc." .Values.clusterDomain)) }}
{{- if .Values.access.tls.mutual }}
{{- $_ := set $leaves "-client" list }}
{{- end }}

{{- range $suffix, $hosts := $leaves }}
{{- $kept := lookup "v1" "Secret" $.Release.Namespace (print $name $suffix) }}
{{- $issue := list $ca.Cert $hosts | toJson | sha256sum }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata: {{- include "mqa.metadata" (dict "root" $ "suffix" $suffix) | nindent 2 }}
  annotations:
    # The certificate is kept until its authority or its names change.
    checksum/issue: {{ quote $issue }}
{{- if eq $issue (dig "metadata" "annotations" "checksum/issue" "" $kept) }}
data: {{ toJson $kept.data }}
{{- else }}
{{- $leaf := genSignedCert (print $name $suffix) nil $hosts $days $ca }}
data:
  ca.crt: {{ b64enc $ca.Cert }}
  tls.crt: {{ b64enc $leaf.Cert }}
  tls.key: {{ b64enc $leaf.Key }}
{{- end }}
{{- end }}
{{- end }}
