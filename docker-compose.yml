# One node with its jobs in a volume, on port 8000:    docker compose up
# PostgreSQL, S3 and several workers, on port 8001:    docker compose up --scale worker=3 api worker
#
# Ports are published to this machine alone. Set JAX2TFLITE_TOKENS in .env before you widen them.
name: jax2tflite

x-node: &node
  build: . # Each service to a tag of its own, since Compose builds them at once. They share every layer.
  pull_policy: build
  restart: unless-stopped
  stop_grace_period: 35s # Past JAX2TFLITE_DRAIN_SECONDS.
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  env_file:
    - { path: .env, required: false } # Any other JAX2TFLITE_* setting.

# What is under `environment` wins over .env, so these two take their values from it.
x-access: &access
  JAX2TFLITE_ALLOW_ANONYMOUS: ${JAX2TFLITE_ALLOW_ANONYMOUS-true} # Tokens, once set, are required all the same.
  JAX2TFLITE_ALLOWED_HOSTS: jax2tflite,api,${JAX2TFLITE_ALLOWED_HOSTS-} # As other containers call the service.

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: jax2tflite
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:-jax2tflite}

x-member: &member
  <<: *node
  profiles: [cluster]
  environment:
    <<: [*access, *s3-keys]
    AWS_ENDPOINT: http://s3:8333
    JAX2TFLITE_DATABASE_URL: postgresql://jax2tflite@postgres/jax2tflite
    PGPASSWORD: ${POSTGRES_PASSWORD:-jax2tflite} # Not in the URL, where it would have to be percent-encoded.
    JAX2TFLITE_STORAGE_URL: s3://jax2tflite
  depends_on:
    postgres: { condition: service_healthy }
    s3: { condition: service_healthy }

services:
  jax2tflite:
    <<: *node
    image: jax2tflite
    ports: ["127.0.0.1:8000:8000"]
    environment: *access
    volumes: ["data:/data"]

  api:
    <<: *member
    ports: ["127.0.0.1:8001:8000"]
    command: [serve, --host, 0.0.0.0, --no-worker]

  worker:
    <<: *member
    command: [worker, --host, 0.0.0.0, --metrics-port, "8000"] # Which also answers the image's health check.

  postgres:
    profiles: [cluster]
    image: postgres:18
    restart: unless-stopped
    environment:
      POSTGRES_USER: jax2tflite
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-jax2tflite}
    volumes: ["postgres:/var/lib/postgresql"]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, jax2tflite]
      interval: 5s

  s3:
    profiles: [cluster]
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    # Only S3 asks for the keys, so only it listens beyond the container.
    command: >-
      server -s3 -s3.ip.bind=0.0.0.0 -s3.port.iceberg=0 -ip=127.0.0.1 -ip.bind=127.0.0.1
      -master.telemetry=false -master.volumePreallocate=false
    environment: *s3-keys
    volumes: ["s3:/data"]
    healthcheck: # Healthy once the bucket is there.
      test: >-
        echo s3.bucket.list | weed shell | grep -q jax2tflite ||
        { echo s3.bucket.create -name jax2tflite | weed shell; false; }
      interval: 10s
      start_period: 60s

volumes:
  data:
  postgres:
  s3:
