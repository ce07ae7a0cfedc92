# Every option of the chart, but existing Secrets. The server runs on the CPU, so that it can start.
replicas: 2
image: {tag: "1.10", pullPolicy: Always, pullSecrets: [pull]}
gpu: {groups: [44, 1000110], runtimeClassName: gpu}
server:
  device: cpu
  graphs: false
  backend: torch
  decode-kernel: paged_decode
  max-request-bytes: 134217728
  max-reply-bytes: 134217728
  max-rows: 512
  max-cache-bytes: 171798691840
  max-caches: 8
  max-scratch-bytes: 67108864
  max-queue: 32
  max-queue-bytes: 536870912
  max-streams: 4
  lane-bytes: 1Mi
  hang-seconds: 60
  drain-seconds: 45.5
  log-level: debug
tcpLanes: true
scheduler:
  container:
    image: mqa-server
    command: [mqa-server, bench, --path=lane, --json]
    args: [--batch=1, --context=64, --heads=8, --k=4, --warmup=1, --calls=16]
    env: [{name: HOME, value: /work}]
    ports: [{name: http, containerPort: 8000}]
    volumeMounts: [{name: work, mountPath: /work}]
  volumes: [{name: work, emptyDir: {sizeLimit: 1Mi}}]
  ingress: [{from: [{podSelector: {matchLabels: {app: router}}}], ports: [{port: http}]}]
  egress: [{to: [{podSelector: {matchLabels: {app: store}}}]}]
configFile: |
  # Text that stays text: {{ .Release.Name }} "quoted" <b> \n é
  version = 1

  [[index_caches]]
  name = "index"
  layers = 1
  num_blocks = 2
  warm = [{heads = 8}]

  [[latent_caches]]
  name = "latent"
  layers = 1
  num_blocks = 2
  format = "fp8_656"
  warm = [{heads = 8}]

  [[compressor_caches]]
  name = "state"
  layers = 1
  num_blocks = 2
  ratio = 4
tuningTable: |
  {"version": 1, "arch": "cpu", "entries": [{
    "operation": "logits", "heads": 8, "rows": 1, "longest": 4, "split_kv": 7,
    "cache": {"format": "fp8_e4m3fn", "layout": "plain", "head_dim": 128, "block_size": 64}
  }, {
    "operation": "sparse_attend", "heads": 8, "rows": 1, "longest": 128, "split_kv": 2,
    "cache": {"format": "fp8_656", "block_size": 64}
  }]}
startupSeconds: 601
updateStrategy: OnDelete
kernelCache: {persistent: true, size: 2Gi, storageClassName: fast}
tmpSize: 1Gi
access: {tls: {mutual: true}}
clusterDomain: cluster.test
networkPolicy:
  clients:
    - {namespaceSelector: {matchLabels: {team: models}}, podSelector: {matchLabels: {app: scheduler}}}
    - ipBlock: {cidr: 192.0.2.0/24}
  scrapers:
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}
disruptionBudget: {maxUnavailable: 50%}
monitoring: {serviceMonitor: true, prometheusRule: true, dashboard: true, labels: {release: "on"}}
resources: {requests: {cpu: 500m}, limits: {memory: 16Gi}}
env: {OMP_NUM_THREADS: "1", NOTE: "a: b\n# c"}
nodeSelector: {pool: "007"}
tolerations: [{key: team, operator: Equal, value: models, effect: NoSchedule}]
priorityClassName: serving
podAnnotations: {note: "{a: b}"}
podLabels: {tier: "true"}
