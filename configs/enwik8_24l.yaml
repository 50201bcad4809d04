# Source: Dai et al. 2019, the 24-layer enwik8 model, from the authors' large TPU script.
# Target: 0.99 bpc on test.
# Departure: none.
extends: enwik8_12l
model:
  n_layer: 24
  d_model: 1024
  d_head: 128
  d_inner: 3072
  dropout: 0.15
  dropatt: 0.15
train:
  batch_size: 64
  tgt_len: 768
  mem_len: 768
optim:
  warmup_steps: 4000
  min_lr_ratio: 0.01
engine:
  reduce_dtype: auto
eval:
  every: 20000
  lanes: 32
  tgt_len: 128
  mem_len: 3800
  clamp_len: 1000
checkpoint:
  every: 20000
  every_minutes: 10
