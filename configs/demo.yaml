# A byte-level model of the Python standard library: no download, about two minutes on 2 cores.
data:
  path: builtin:python
model:
  n_layer: 4
  d_model: 128
  n_head: 4
  d_head: 32
  d_inner: 512
  dropout: 0.0
train:
  steps: 1000
  batch_size: 16
  tgt_len: 64
  mem_len: 64
optim:
  lr: 2.0e-3
  warmup_steps: 100
eval:
  every: 250
  valid_tokens: 50000
  lanes: 4
checkpoint:
  every: 250
