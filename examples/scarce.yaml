# For tens of kilobytes of text, which training has to repeat many times:
#   tokenloom run examples/scarce.yaml --set prepare.inputs=YOUR_TEXT
# These are the settings that `tokenloom init` writes for 40 kB: see docs/scarce-data.md.
# For another amount of text, let it write them.
out: ../out/scarce

prepare:
  inputs: [../out/my-text.txt]
  tokenizer: train:512
  seq_len: 64
  augment:
    - sentence_shuffle:rate=1
    - word_delete:rate=0.1
    - word_swap:rate=0.1
    - noise:rate=0.02
    - ngram:order=7,discount=0.95,p=0.6  # six copies in ten are new text, and the others are edited
  copies: 270

train:
  layers: 2
  heads: 2
  width: 64
  steps: 9000
  batch_size: 8
  optimizer: muon
  learning_rate: 0.008
  weight_decay: 0.15
  shares: edited=40,sampled=60
  token_noise: 0.05
