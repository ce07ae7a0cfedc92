{{- if and .Values.access.token.enabled (not .Values.access.token.existingSecret) }}
{{- $kept := lookup "v1" "Secret" .Release.Namespace (include "mqa.tokenSecret" .) }}
apiVersion: v1
kind: Secret
metadata: {{- include "mqa.metadata" (dict "root" . "suffix" "-token") | nindent 2 }}
data:
  token: {{ dig "data" "token" (randAlphaNum 48 | b64enc) $kept | quote }}
{{- end }}
