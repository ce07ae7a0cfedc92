apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "mqa.metadata" (dict "root" .) | nindent 2 }}
spec:
  replicas: {{ int .Values.replicas }}
  serviceName: {{ include "mqa.name" . | quote }}
  podManagementPolicy: Parallel
  updateStrategy: {type: {{ .Values.updateStrategy }}}
  selector:
    matchLabels: {{- include "mqa.selector" . | nindent 6 }}
  template:
    metadata:
      # No version here: a change to the template replaces the pods, and their caches with them.
      labels:
        {{- merge (include "mqa.selector" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      # The server reads these two files only when it starts. Secrets it follows by itself.
      {{- $checksum := list .Values.configFile .Values.tuningTable | toJson | sha256sum }}
      annotations:
        {{- merge (dict "checksum/config" $checksum) (.Values.podAnnotations | default dict) | toYaml | nindent 8 }}
    spec:
      # A Service named `mqa` would set MQA_PORT, which the server reads as a flag.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ index .Values.server "drain-seconds" | ceil | int | add 20 }}
      {{- with .Values.gpu.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
        {{- with .Values.gpu.groups }}
        supplementalGroups: {{ toJson . }}
        {{- end }}
      {{- with .Values.nodeSelector }}
      nodeSelector: {{ toJson . }}
      {{- end }}
      {{- with .Values.gpu.nodeLabels }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  {{- range $label, $values := . }}
                  - {key: {{ quote $label }}, operator: In, values: {{ toJson $values }}}
                  {{- end }}
      {{- end }}
      tolerations:
        - {key: {{ quote .Values.gpu.resource }}, operator: Exists, effect: NoSchedule}
        {{- range .Values.tolerations }}
        - {{ toJson . }}
        {{- end }}
      containers:
        - {{- include "mqa.container" . | nindent 10 }}
        {{- if .Values.scheduler.container }}
        - {{ include "mqa.scheduler" . }}
        {{- end }}
      volumes:
        - {name: tmp, emptyDir: {sizeLimit: {{ .Values.tmpSize | default "4Gi" }}}}
        # Outlives a container, so that the next one knows what crashed it.
        - {name: state, emptyDir: {sizeLimit: 16Mi}}
        {{- if .Values.scheduler.container }}
        # Holds only a socket. A lane's memory is passed through it, and needs no /dev/shm.
        - {name: lanes, emptyDir: {sizeLimit: 1Mi}}
        {{- range .Values.scheduler.volumes }}
        - {{ toJson . }}
        {{- end }}
        {{- end }}
        {{- with include "mqa.schedulerSecret" . }}
        - name: client
          secret:
            secretName: {{ quote . }}
            defaultMode: 288 # 0440
            items:
              - {key: ca.crt, path: ca.crt}
              {{- if $.Values.access.tls.mutual }}
              - {key: tls.crt, path: tls.crt}
              - {key: tls.key, path: tls.key}
              {{- end }}
        {{- end }}
        {{- if not .Values.kernelCache.persistent }}
        - {name: kernels, emptyDir: {sizeLimit: {{ .Values.kernelCache.size }}}}
        {{- end }}
        {{- if or .Values.configFile .Values.tuningTable }}
        - {name: config, configMap: {name: {{ include "mqa.name" . }}-config}}
        {{- end }}
        {{- if .Values.access.token.enabled }}
        - name: token
          secret:
            secretName: {{ include "mqa.tokenSecret" . | quote }}
            defaultMode: 288 # 0440
            items:
              - {key: token, path: token}
        {{- end }}
        {{- if .Values.access.tls.enabled }}
        - name: tls
          secret:
            secretName: {{ include "mqa.tlsSecret" . | quote }}
            defaultMode: 288 # 0440
            items:
              - {key: tls.crt, path: tls.crt}
              - {key: tls.key, path: tls.key}
              {{- if .Values.access.tls.mutual }}
              - {key: ca.crt, path: ca.crt}
              {{- end }}
        {{- end }}
  {{- if .Values.kernelCache.persistent }}
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete, whenScaled: Retain}
  volumeClaimTemplates:
    - metadata: {name: kernels}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: {{ .Values.kernelCache.size }}}}
        {{- with .Values.kernelCache.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
  {{- end }}
