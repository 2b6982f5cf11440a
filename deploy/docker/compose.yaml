# One node, with MinIO as its store. In this folder:
#
#     echo "S3_PASSWORD=$(openssl rand -hex 16)" >.env
#     docker compose up --detach --wait
#     docker compose exec aenv aenv-server env
name: aenv

services:
  aenv:
    image: aenv
    build:
      context: ../..
      dockerfile: deploy/docker/Dockerfile
    privileged: true
    ports:
      - 127.0.0.1:8000:8000
    environment:
      AENV_STORE: s3://sandboxes
      AWS_ENDPOINT_URL: http://s3:9000
      AWS_REGION: us-east-1
      AWS_ACCESS_KEY_ID: aenv
      AWS_SECRET_ACCESS_KEY: ${S3_PASSWORD:?choose a password of eight characters or more for the S3 server}
      AWS_EC2_METADATA_DISABLED: "true"
    volumes:
      # ublk's devices appear after the container has started.
      - /dev:/dev
      - home:/var/lib/aenv
      - assets:/var/cache/aenv
    depends_on:
      s3:
        condition: service_healthy
    healthcheck:
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8000/health"]
      interval: 5s
      # The first start fetches a kernel and builds the template `base`.
      start_period: 15m
    # Stopping pauses every sandbox and uploads it.
    stop_grace_period: 15m
    restart: unless-stopped

  s3:
    image: ${S3_IMAGE:-minio/minio}
    command: [server, /data]
    environment:
      MINIO_ROOT_USER: aenv
      MINIO_ROOT_PASSWORD: ${S3_PASSWORD:?choose a password of eight characters or more for the S3 server}
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
    volumes:
      - objects:/data
    healthcheck:
      test: [CMD, mc, ready, local]
      interval: 2s
      start_period: 1m
    restart: unless-stopped

volumes:
  home:
  assets:
  objects:
