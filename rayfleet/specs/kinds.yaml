# The built-in kinds. Their ports are on the node's loopback until an action or a cluster file opens them.

jupyter:
  description: JupyterLab with PyTorch, behind a generated token
  image: quay.io/jupyter/pytorch-notebook:cuda12-latest
  ports: ["127.0.0.1::8888"]
  generated_secrets: [JUPYTER_TOKEN]
  # What Jupyter shows. The hidden files of its home have caches, and the token.
  outputs: ["[!.]*"]
  sync: 1m
  health_check: {port: 8888, path: /api, start_period: 3m}

image_build:
  description: Builds `code` as the image $IMAGE and pushes it
  image: docker:28-cli
  requires: [code, env.IMAGE]
  volumes: ["/var/run/docker.sock:/var/run/docker.sock"]
  env: {DOCKERFILE: Dockerfile, CONTEXT: .}
  command: |
    set -eu
    export DOCKER_CONFIG="$(mktemp -d)"
    if [ -n "${REGISTRY_PASSWORD:-}" ]; then
      # As Docker reads a name: its first part is a registry only if it looks like a host.
      case "$IMAGE" in */*) registry="${IMAGE%%/*}" ;; *) registry= ;; esac
      case "$registry" in *.* | *:* | localhost) ;; *) registry= ;; esac
      printf %s "$REGISTRY_PASSWORD" |
        docker login --username "${REGISTRY_USER:?give it beside REGISTRY_PASSWORD}" --password-stdin -- ${registry:+"$registry"}
    fi
    docker build --file "$DOCKERFILE" --tag "$IMAGE" -- "$CONTEXT"
    docker push -- "$IMAGE"

vllm:
  description: vLLM's OpenAI-compatible server, sized to its slice; `command` is the model and its flags
  image: vllm/vllm-openai:v0.36.0
  requires: [command]
  gpus: 1
  gpu_ids: index
  volumes: ["rayfleet-huggingface:/root/.cache/huggingface", "rayfleet-vllm:/root/.cache/vllm"]
  entrypoint:
    - /bin/sh
    - -c
    - |
      if [ "$1 $2" = "vllm serve" ]; then shift 2; fi
      # On Kubernetes, KAI names a pod's share of its card in GPU_PORTION.
      fraction=${RAYFLEET_GPU_FRACTION:-$GPU_PORTION}
      ours="--port ${PORT:-8000} ${fraction:+--gpu-memory-utilization $fraction}"
      # vLLM wants the model first, and of two like flags it takes the last.
      case "$1" in -*) exec vllm serve $ours "$@" ;; esac
      model=$1
      shift
      exec vllm serve "$model" $ours "$@"
    - vllm
  port: 8000
  readiness: /health
  # A first start may rent a machine, pull the image, download the weights and compile the model.
  autoscaling: {progress_deadline: 30m}

redis:
  description: Redis, with its data kept on the node
  image: redis:7
  command: [redis-server, --appendonly, "yes", --dir, /data, --protected-mode, "no"]
  ports: ["127.0.0.1:6379:6379"]
  volumes: ["rayfleet-redis:/data"]
  keep_running: true
  health_check: {command: [redis-cli, ping]}

kafka:
  description: One Kafka broker that is its own controller
  image: apache/kafka:3.9.1
  ports: ["127.0.0.1:9092:9092", "127.0.0.1:9093:9093"]
  volumes: ["rayfleet-kafka:/var/lib/kafka/data"]
  env:
    KAFKA_NODE_ID: 1
    KAFKA_PROCESS_ROLES: broker,controller
    KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://:9093
    KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://localhost:9092
    KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT
    KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
    KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
    KAFKA_LOG_DIRS: /var/lib/kafka/data
    KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
    KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
    KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
  keep_running: true
  health_check: {port: 9092, start_period: 3m}

mongodb:
  description: MongoDB, with its data kept on the node
  image: mongo:8
  command: [mongod, --port, 27020, --bind_ip_all]
  ports: ["127.0.0.1:27020:27020"]
  volumes: ["rayfleet-mongodb:/data/db"]
  keep_running: true
  health_check: {port: 27020, start_period: 3m}

qdrant:
  description: Qdrant's gRPC interface, with its data kept on the node
  image: qdrant/qdrant:v1.15.1
  ports: ["127.0.0.1:6334:6334"]
  volumes: ["rayfleet-qdrant:/qdrant/storage"]
  keep_running: true
  health_check: {port: 6334, start_period: 3m}
