# For tens of kilobytes of text, which training has to repeat many times:
#   tokenloom run examples/scarce.yaml --set prepare.inputs=YOUR_TEXT
# These settings did best on 36 kB of Shakespeare: see docs/scarce-data.md. With more text, keep
# `augment`, have about one copy per epoch, and raise the vocabulary, the model and the steps.
out: ../out/scarce

prepare:
  inputs: [../out/tinyshakespeare.txt]
  tokenizer: train:512
  seq_len: 64
  augment: ["word_delete:rate=0.05"]  # if the model will read typos: "typo:rate=0.03"
  copies: 30

train:
  layers: 2
  heads: 2
  width: 64
  steps: 1000
  batch_size: 8
  learning_rate: 0.003
  dropout: 0.1
  weight_decay: 1.0
  eval_every: 50
