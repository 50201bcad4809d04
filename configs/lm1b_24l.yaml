# Source: the authors' TPU script for the large One Billion Word model (Dai et al. 2019).
# Target: 21.8 ppl on test. The paper's token count may differ from the official one used here.
# Departure: it keeps the head's projections, as their PyTorch code does and that script does not,
#   and it validates on held-out shard 1.
extends: lm1b_18l
model:
  n_layer: 24
  d_model: 1280
  n_head: 16
  d_head: 80
  d_inner: 8192
  dropout: 0.05
  dropatt: 0.05
  untie_r: true
  init_std: 0.005
train:
  steps: 1200000
  batch_size: 512
optim:
  lr: 1.0e-4
  warmup_steps: 30000
  min_lr_ratio: 0.01
eval:
  every: 50000
checkpoint:
  every: 50000
