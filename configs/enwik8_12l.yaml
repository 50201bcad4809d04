# Source: Dai et al. 2019, the 12-layer enwik8 model, from the authors' base script.
# Target: 1.06 bpc on test, under the `paper` protocol.
# Departure: 24 lanes instead of 22, which 8 GPUs do not divide.
data:
  path: data/enwik8
  dataset: enwik8
model:
  n_layer: 12
  d_model: 512
  n_head: 8
  d_head: 64
  d_inner: 2048
  dropout: 0.1
  dropatt: 0.0
  vocab_size: 204
train:
  steps: 400000
  batch_size: 24
  tgt_len: 512
  mem_len: 512
optim:
  lr: 2.5e-4
eval:
  every: 4000
  valid_tokens: 1000000
  lanes: 8
  tgt_len: 80
  mem_len: 2100
  clamp_len: 820
  same_length: true
checkpoint:
  every: 4000
log:
  every: 50
