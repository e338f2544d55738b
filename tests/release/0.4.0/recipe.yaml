format: 1
out: out
prepare:
  inputs: [text]
  tokenizer: train:280
  seq_len: 32
  val_fraction: 0.2
  id_field: id
  dedup: near
  filter: [mine.py:is_final]
  augment: [typo]
  max_reject_fraction: 0.2
train:
  layers: 1
  heads: 2
  width: 8
  steps: 60
  batch_size: 8
  optimizer: muon
  learning_rate: 0.03
  precision: float32
  log_every: 5
  checkpoint_every: 30
  sample_tokens: 0
retrain:
  min_tokens: 50
  min_val_tokens: 50
  steps: 4
  learning_rate: 0.001
generate:
  prompts: [The weaver]
  max_new_tokens: 4
