# Raw speech at 8 kHz, as mu-law codes: about six minutes on a CPU. docs/speech.md prepares the data.
extends: demo_fast
data:
  path: data/speech
model:
  n_layer: 3
  d_model: 64
  n_head: 4
  d_head: 16
  d_inner: 256
compress:
  cmem_len: 32
  rate: 4
train:
  steps: 3000
  batch_size: 32
  tgt_len: 32
  mem_len: 32
optim:
  lr: 6.0e-3
eval:
  every: 1000
  valid_tokens: 100000
  sample_tokens: 2000
  lanes: 16
checkpoint:
  every: 1000
log:
  every: 50
