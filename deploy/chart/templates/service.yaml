apiVersion: v1
kind: Service
metadata: {{- include "mqa.metadata" (dict "root" .) | nindent 2 }}
spec:
  # A cache lives in one pod, so each pod gets a name and nothing balances among them.
  clusterIP: None
  # Resolvers would remember a warming pod's name as missing for a while after it is ready.
  publishNotReadyAddresses: true
  selector: {{- include "mqa.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: metrics, port: 9464, targetPort: metrics}
    {{- if .Values.tcpLanes }}
    - {name: lanes, port: 50052, targetPort: lanes}
    {{- end }}
