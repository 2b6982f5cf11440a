# Every option of the chart, with the secrets as values.
image:
  repository: your-image
  tag: "1"
  pullPolicy: Always
  pullSecrets: [pull]
domain: sandboxes.example:8443
secrets:
  apiKey: replace-this-key
  clusterSecret: replace-this-new-secret,replace-this-old-secret
etcd:
  urls: [https://etcd-1.example:2379, https://etcd-2.example:2379]
  prefix: /prod
  caSecret: etcd-ca
  clientSecret: etcd-client
store:
  url: s3://sandboxes/prod
  endpoint: https://s3.example
  region: us-east-1
  accessKeyId: replace-this-id
  secretAccessKey: replace-this-secret
serviceAccount:
  annotations: {example/role: sandboxes}
cluster:
  tlsSecret: aenv-internal
  leaseSeconds: 20
gateway:
  replicas: 3
  tlsSecret: wildcard
  publicService:
    enabled: true
    type: NodePort
    annotations: {example/scheme: internal}
  ingress:
    enabled: true
    className: public
    tlsSecret: wildcard
    annotations: {example/read-timeout: 24h}
  resources:
    limits: {memory: 1Gi}
  nodeSelector: {pool: services}
  tolerations: [{key: services, operator: Exists}]
  podAnnotations: {example/team: sandboxes}
  extraEnv: [{name: RUST_BACKTRACE, value: "1"}]
scheduler:
  replicas: 3
  giveUpAfter: 5m
  resources:
    limits: {memory: 2Gi}
  nodeSelector: {pool: services}
  tolerations: [{key: services, operator: Exists}]
  podAnnotations: {example/team: sandboxes}
  extraEnv: [{name: RUST_BACKTRACE, value: "1"}]
node:
  homePath: /mnt/nvme/aenv
  assetsPath: /mnt/nvme/aenv-assets
  settings:
    AENV_CACHE_SIZE: 200GiB
    AENV_MEMORY_LIMIT: 224GiB
    AENV_DISK_OPERATIONS: 1000000
    AENV_BARE_BUILDS: true
    AENV_SIZES: md=2:4GiB,lg=4:8GiB
  drainTimeoutSeconds: 3600
  shutdownTimeoutSeconds: 600
  updateStrategy: RollingUpdate
  maxUnavailable: 10%
  priorityClassName: system-node-critical
  resources:
    requests: {cpu: "60", memory: 240Gi}
  nodeSelector: {pool: metal}
  tolerations: [{key: metal, operator: Exists}]
  podAnnotations: {example/team: sandboxes}
  extraEnv: [{name: RUST_BACKTRACE, value: "1"}]
logFormat: json
metrics:
  enabled: true
  from:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
networkPolicy:
  enabled: true
  gatewayFrom:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: ingress}
