# A key that is commented out has no default. docs/kubernetes.md has an example.

image:
  # Required. No image is published; deploy/docker/Dockerfile builds one.
  # repository:
  # By default the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# Required. A guest's port is PORT-ID.DOMAIN. Add :PORT if clients use another than 443.
# domain:

# Required: either the Secret, or both values.
secrets: {}
  # With the keys AENV_API_KEY and AENV_CLUSTER_SECRET.
  # existingSecret:
  # apiKey:
  # 16 characters or more. Of several, with commas between, the first is shown and all are accepted.
  # clusterSecret:

etcd:
  # Required: a list of client URLs, https with caSecret and http without.
  # urls:
  prefix: /aenv
  # A Secret with ca.crt.
  caSecret: ""
  # A Secret with tls.crt and tls.key, to show etcd.
  clientSecret: ""

store:
  # Required: s3://bucket/prefix.
  # url:
  # For any server but AWS's.
  endpoint: ""
  region: ""
  # Either the Secret, or both values, or neither if the service account or the machine has a role.
  # With the keys AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
  # existingSecret:
  # accessKeyId:
  # secretAccessKey:

# Of the nodes and schedulers. It has no rights in Kubernetes.
serviceAccount:
  annotations: {}

cluster:
  # For mutual TLS between the parts: a Secret with ca.crt, tls.crt and tls.key. The certificate is for the
  # DNS name aenv.internal, with both server and client usage.
  tlsSecret: ""
  leaseSeconds: 10

gateway:
  replicas: 2
  # To serve TLS itself: a Secret with tls.crt and tls.key for *.DOMAIN.
  tlsSecret: ""
  # A second Service, for clients outside. With tlsSecret it has only port 443, and otherwise only 80.
  publicService:
    enabled: false
    type: LoadBalancer
    annotations: {}
  # For the host *.DOMAIN.
  ingress:
    enabled: false
    className: ""
    tlsSecret: ""
    annotations: {}
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  nodeSelector: {}
  tolerations: []
  podAnnotations: {}
  extraEnv: []

scheduler:
  replicas: 2
  # How long a node may be away before it is given up.
  giveUpAfter: 2m
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  nodeSelector: {}
  tolerations: []
  podAnnotations: {}
  extraEnv: []

node:
  # On the host. Two releases that share a machine need different homes.
  homePath: /var/lib/aenv
  assetsPath: /var/cache/aenv
  # The server's other settings, by their variables, such as AENV_CACHE_SIZE: 200GiB.
  settings: {}
  # When a pod ends: how long its sandboxes have to move, and then how long the rest have to pause.
  drainTimeoutSeconds: 1800
  shutdownTimeoutSeconds: 900
  # OnDelete leaves it to you when each node is upgraded.
  updateStrategy: RollingUpdate
  maxUnavailable: 1
  priorityClassName: ""
  # Set no memory limit: reaching it would end every sandbox of the node.
  resources:
    requests: {cpu: "1", memory: 1Gi}
  # Only machines with the label aenv/node=true get a privileged pod, unless this names other labels.
  nodeSelector: {}
  tolerations: []
  podAnnotations: {}
  extraEnv: []

# Or json.
logFormat: text

metrics:
  # Every pod serves /metrics on port 9464, with no key, and has the prometheus.io annotations.
  enabled: false
  # Who may reach that port, as NetworkPolicy peers. By default any pod of the cluster.
  from: []
  # For the Prometheus operator, which must be installed.
  podMonitor:
    enabled: false
    labels: {}

networkPolicy:
  enabled: true
  # Who may reach the gateways, as NetworkPolicy peers. By default anyone.
  gatewayFrom: []
