# In this folder, `docker compose up` prepares the demo and trains on it. See docs/docker.md.
name: tokenloom

x-service: &service
  init: true
  environment: &environment
    HF_HOME: /data/cache
  volumes: [data:/data]
  # SIGTERM makes a trainer finish its step and save, and a stream finish its flush.
  stop_grace_period: 5m
  logging:
    driver: json-file
    options: {max-size: 10m, max-file: "3"}

x-pipeline: &pipeline
  <<: *service
  build: {context: .., dockerfile: docker/Dockerfile, target: pipeline}

x-trainer: &trainer
  <<: *service
  build: &trainer-build {context: .., dockerfile: docker/Dockerfile, target: trainer}

x-training: &training
  <<: *trainer
  depends_on:
    prepare: {condition: service_completed_successfully}

# A run is healthy while its log of metrics grows.
x-progress: &progress
  test: find "$$RUN/metrics.jsonl" -mmin -15 | grep -q .
  start_period: 15m

x-worker: &worker
  <<: *training
  profiles: [workers]
  command: train /data/dataset --out /data/runs/workers ${TOKENLOOM_TRAIN:---model tiny --layers 2 --steps 1500}
  healthcheck: *progress
  restart: on-failure:3  # when one dies the other exits too, and both go on from a checkpoint

services:
  prepare:
    <<: *pipeline
    command: >-
      prepare ${TOKENLOOM_INPUT:-/opt/tokenloom/python_docs.py:documents} --out /data/dataset
      ${TOKENLOOM_PREPARE:---tokenizer train:2048 --seq-len 64}
    volumes:
      - data:/data
      - type: bind
        source: ${TOKENLOOM_TEXT:-./inbox}
        target: /text
        read_only: true
        bind: {create_host_path: false}

  train:
    <<: *training
    command: train /data/dataset --out /data/runs/cpu ${TOKENLOOM_TRAIN:---model tiny --layers 2 --steps 1500}
    environment: {<<: *environment, RUN: /data/runs/cpu}
    healthcheck: *progress

  tensorboard:
    <<: *trainer
    entrypoint: [tensorboard]
    command: --logdir /data/runs --host 0.0.0.0 --port 6006 --load_fast false
    volumes: [data:/data:ro]
    ports: ["127.0.0.1:${TOKENLOOM_BOARD_PORT:-6006}:6006"]
    healthcheck:
      test: [CMD, python, -c, &fetch "import sys, urllib.request as u; u.urlopen(sys.argv[1])",
             "http://127.0.0.1:6006/data/runs"]
      start_period: 1m
    restart: unless-stopped

  train-gpu:
    <<: *training
    profiles: [gpu]
    build: {<<: *trainer-build, args: {GPU: "true"}}
    command: train /data/dataset --out /data/runs/gpu ${TOKENLOOM_TRAIN:---model tiny --layers 2 --steps 1500}
    environment: {<<: *environment, RUN: /data/runs/gpu}
    healthcheck: *progress
    shm_size: 1gb  # for NCCL
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  # TensorFlow's port has no authentication, so it is not published.
  worker-0:
    <<: *worker
    environment:
      <<: *environment
      RUN: /data/runs/workers
      TF_CONFIG: '{"cluster": {"worker": ["worker-0:2222", "worker-1:2222"]}, "task": {"type": "worker", "index": 0}}'

  worker-1:
    <<: *worker
    environment:
      <<: *environment
      RUN: /data/runs/workers
      TF_CONFIG: '{"cluster": {"worker": ["worker-0:2222", "worker-1:2222"]}, "task": {"type": "worker", "index": 1}}'

  stream:
    <<: *pipeline
    profiles: [stream]
    command: >-
      stream /inbox --out /data/retrained/dataset --host 0.0.0.0 --port 8080
      ${TOKENLOOM_TOKEN:+--listen}
      ${TOKENLOOM_STREAM:---tokenizer train:4096 --seq-len 128}
    environment: {<<: *environment, TOKENLOOM_TOKEN: "${TOKENLOOM_TOKEN:-}"}
    volumes:
      - data:/data
      - type: bind
        source: ${TOKENLOOM_INBOX:-./inbox}
        target: /inbox
        read_only: true
        bind: {create_host_path: false}
    ports: ["127.0.0.1:${TOKENLOOM_STREAM_PORT:-8080}:8080"]
    healthcheck:
      test: [CMD, python, -c, *fetch, "http://127.0.0.1:8080/healthz"]
      start_period: 1m
    restart: unless-stopped

  retrain:
    <<: *trainer
    profiles: [stream]
    depends_on:
      stream: {condition: service_started}
    command: >-
      retrain /recipe.yaml --set out=/data/retrained --set prepare.inputs=null
      --schedule "${TOKENLOOM_SCHEDULE:-0 3 * * *}"
    environment: {<<: *environment, TZ: "${TZ:-UTC}"}
    volumes:
      - data:/data
      - type: bind
        source: ${TOKENLOOM_RECIPE:-../examples/retrain.yaml}
        target: /recipe.yaml
        read_only: true
        bind: {create_host_path: false}
    # A faulty recipe would otherwise show only at the next cycle.
    healthcheck:
      test: [CMD, python, -c,
             "from tokenloom.recipe.load import load_recipe as load; load('/recipe.yaml', ['out=.'], needs_inputs=False)"]
      start_period: 1m
    restart: unless-stopped

volumes:
  data:
