# From raw text to a small GPT-2 that writes, in about two minutes on two CPU cores:
#   tokenloom run examples/quickstart.yaml
# Paths are relative to this file. docs/reference.md lists every key.
out: ../out/quickstart

prepare:
  inputs: [python_docs.py:documents]  # or files, folders and globs
  tokenizer: train:2048
  seq_len: 128
  augment: [typo]
  copies: 1

train:
  model: tiny
  steps: 600

generate:
  prompts: [Return the, This module]
  max_new_tokens: 60
  temperature: 0.7
  seed: 0
