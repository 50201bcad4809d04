# Source: Dai et al. 2019, the standard WikiText-103 model, from the authors' base script.
# Target: 24.0 ppl on test.
# Departure: 64 lanes instead of 60, which 8 GPUs do not divide.
data:
  path: data/wikitext-103
  dataset: wikitext-103
model:
  n_layer: 16
  d_model: 410
  n_head: 10
  d_head: 41
  d_inner: 2100
  dropout: 0.1
  dropatt: 0.0
  cutoffs: [20000, 40000, 200000]
  vocab_size: 267735
train:
  steps: 200000
  batch_size: 64
  tgt_len: 150
  mem_len: 150
optim:
  lr: 2.5e-4
eval:
  every: 4000
  lanes: 8
  tgt_len: 64
  mem_len: 640
  clamp_len: 400
  same_length: true
checkpoint:
  every: 4000
log:
  every: 50
