# `docker compose up` needs no setting: the worker makes the tokens, and `docker compose exec gateway cat /tokens/full`
# shows the full one. With an NVIDIA GPU, run `docker compose up gateway-gpu` instead.
x-common: &common
  build: .
  user: "1000"
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  stop_grace_period: 30s

x-tokens: &tokens
  HEDGEROW_TOKEN: ${HEDGEROW_TOKEN:-}
  HEDGEROW_INFERENCE_TOKEN: ${HEDGEROW_INFERENCE_TOKEN:-}

services:
  worker: &worker
    <<: *common
    command: >-
      worker --host 0.0.0.0 --grpc-port 50051 --state-dir /state
      --token-file /tokens/full --inference-token-file /tokens/inference
    environment:
      <<: *tokens
      HEDGEROW_CACHE_DIR: /state/cache
    ports: ["127.0.0.1:50051:50051"]
    volumes: ["state:/state", "tokens:/tokens"]
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - >-
          import grpc; from grpc_health.v1 import health_pb2 as pb, health_pb2_grpc as rpc;
          reply = rpc.HealthStub(grpc.insecure_channel('127.0.0.1:50051')).Check(pb.HealthCheckRequest(), timeout=5);
          raise SystemExit(reply.status != reply.SERVING)
      start_period: 60s
      interval: 10s

  gateway: &gateway
    <<: *common
    command: >-
      serve --host 0.0.0.0 --port 8080 --worker worker:50051
      --token-file /tokens/full --inference-token-file /tokens/inference
    environment: *tokens
    ports: ["127.0.0.1:8080:8080"]
    volumes: ["tokens:/tokens:ro"]
    depends_on:
      worker:
        condition: service_healthy
    healthcheck:
      test: ["CMD", "python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8080/health')"]
      start_period: 30s
      interval: 10s

  worker-gpu:
    <<: *worker
    profiles: [gpu]
    build:
      context: .
      args:
        TORCH_INDEX: https://pypi.org/simple
        SYSTEM_PACKAGES: gcc libc6-dev
    networks:
      default:
        aliases: [worker]
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }

  gateway-gpu:
    <<: *gateway
    profiles: [gpu]
    depends_on:
      worker-gpu:
        condition: service_healthy

volumes:
  state:
  tokens:
