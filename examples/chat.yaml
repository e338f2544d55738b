# From a file of conversations to a model that answers in llama.cpp:
#   tokenloom run examples/chat.yaml
#   llama-server --model out/chat/assistant.gguf
# It downloads SmolLM2-135M-Instruct (270 MB). The conversations are model-written.
out: ../out/chat
gguf: ../out/chat/assistant.gguf

prepare:
  inputs: [conversations.jsonl]
  chat: true
  tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
  seq_len: 256
  augment: ["typo:rate=0.1"]  # a mistyped copy of each question, with the same reply

train:
  init: HuggingFaceTB/SmolLM2-135M-Instruct
  steps: 40
  batch_size: 2
  learning_rate: 0.0003

generate:
  prompts: ["How do I get a GGUF?"]
  temperature: 0
