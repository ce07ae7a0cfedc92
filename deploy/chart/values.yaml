# Install with one of values-mi300x.yaml, values-mi355x.yaml and values-nvidia.yaml.

# Pods. Each has one GPU and its own caches.
replicas: 1

image:
  repository: ""
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

gpu:
  # The device plugin's name for a GPU. A taint of this name is tolerated.
  resource: ""
  # A node must have each of these labels, with one of the values listed.
  nodeLabels: {}
  # Ids of the node's groups that may open the GPU's device files.
  groups: []
  runtimeClassName: ""

# Flags of `mqa-server serve`, such as `max-queue: 128` or `max-cache-bytes: 100Gi`.
server:
  # "::" on an IPv6 cluster.
  host: 0.0.0.0
  # Not `auto`, which would serve from the CPU if the GPU could not be opened.
  device: gpu
  # Whether small calls are replayed as captured graphs.
  graphs: true
  drain-seconds: 10
  log-format: json

# Whether clients in other pods may use `lane="tcp"`. It opens port 50052 to those of the gRPC port.
tcpLanes: false

# Runs your scheduler beside each server, where it can use `lane=True`.
scheduler:
  # As in a pod's spec, without the name. The chart adds the lanes' folder and the credentials.
  container: {}
  volumes: []
  # NetworkPolicy rules for the scheduler's own traffic. They apply to the whole pod.
  ingress: []
  egress: []

# The text of a --config-file, which declares index, KV, latent and compressor caches, and of a
# --tuning-table. Give them with --set-file.
configFile: ""
tuningTable: ""

# A pod that is not warm after this long is restarted.
startupSeconds: 1800

# A replaced pod loses its caches. With OnDelete, you choose when each one goes.
updateStrategy: RollingUpdate

kernelCache:
  # Whether compiled kernels outlive the pod, in a PersistentVolumeClaim. Fixed at install.
  persistent: false
  size: 10Gi
  # By default, the cluster's.
  storageClassName: ""

# The limit of /tmp, which holds the compilers' working files. A pod that exceeds it is evicted.
tmpSize: 4Gi

access:
  token:
    enabled: true
    # A Secret with the key `token`. By default, one is generated.
    existingSecret: ""
  tls:
    enabled: true
    # A Secret with tls.crt, tls.key and, for mutual TLS, ca.crt. By default, one is generated.
    existingSecret: ""
    # Whether clients need certificates too.
    mutual: false

# For the names in a generated certificate.
clusterDomain: cluster.local

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may reach the gRPC and lane ports. An empty list admits no one.
  clients:
    - podSelector: {}
  # Likewise for the metrics port.
  scrapers:
    - namespaceSelector: {}

disruptionBudget:
  enabled: true
  maxUnavailable: 1

monitoring:
  # These two need the Prometheus Operator.
  serviceMonitor: false
  prometheusRule: false
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard: false
  # Labels by which your Prometheus and Grafana select the three.
  labels: {}

# The GPU is added to the limits.
resources:
  requests:
    cpu: 2
    # Raise it with max-request-bytes, max-reply-bytes and max-queue-bytes.
    memory: 10Gi

# Further variables, by name.
env: {}
nodeSelector: {}
tolerations: []
priorityClassName: ""
podAnnotations: {}
podLabels: {}
