# From raw text to a small GPT-2 that writes, in one to three minutes on two CPU cores:
#   tokenloom run examples/quickstart.yaml
# It sees its text about twice, so it has no use for augmentation: scarce.yaml shows that.
# Paths are relative to this file. docs/reference.md lists every key.
out: ../out/quickstart

prepare:
  inputs: [python_docs.py:documents]  # or files, folders and globs
  tokenizer: train:2048
  seq_len: 64

train:
  model: tiny
  layers: 2
  steps: 1500

generate:
  prompts: [Return the, This module, If the file]
  max_new_tokens: 40
  temperature: 0.6
  top_p: 0.8
  seed: 0
