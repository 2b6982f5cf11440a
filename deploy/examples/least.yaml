# The values that have no default.
image:
  repository: your-image
domain: sandboxes.example
secrets:
  existingSecret: aenv-keys
etcd:
  urls: [http://etcd.example:2379]
store:
  url: s3://sandboxes/prod
