# Source: Rae et al. 2019, the 36-layer Compressive Transformer for PG-19.
# Target: 33.6 word-level ppl on test.
# Departure: the widths, the dropout and the evaluation lengths are assumed, and the run ends with
#   the decay. The 32,000 subwords are learnt by `txl prepare`, and are not the paper's.
extends: wt103_compressive
data:
  path: data/pg19
  dataset: pg19
model:
  n_layer: 36
  d_model: 1024
  n_head: 8
  d_head: 128
  d_inner: 3072
  dropout: 0.1
  dropatt: 0.1
  cutoffs: []
  div_val: 1
  vocab_size: 32000
compress:
  rate: 2
train:
  batch_size: 512
eval:
  valid_tokens: 1000000
  cmem_len: 512
