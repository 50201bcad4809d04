# Source: Dai et al. 2019, the large WikiText-103 model, from the authors' large TPU script.
# Target: 18.3 ppl on test.
# Departure: none from the script, whose shape has 285M parameters where the paper says 257M.
extends: wt103_base
model:
  n_layer: 18
  d_model: 1024
  n_head: 16
  d_head: 64
  d_inner: 4096
  dropout: 0.2
  dropatt: 0.2
  div_val: 4
  untie_r: true
  init_std: 0.005
train:
  steps: 4000000
  batch_size: 128
  tgt_len: 384
  mem_len: 384
optim:
  warmup_steps: 16000
  min_lr_ratio: 0.01
engine:
  reduce_dtype: auto
eval:
  every: 20000
  lanes: 32
  tgt_len: 128
  mem_len: 1600
  clamp_len: 1000
checkpoint:
  every: 20000
  every_minutes: 10
