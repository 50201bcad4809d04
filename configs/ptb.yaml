# Source: Dai et al. 2019, Penn Treebank, and the code that its author released for it.
#   125 epochs of 1,328 steps, then 50 more at half the last rate, averaging the weights.
# Target: 54.52 ppl on test; the author's released log ends at 55.60.
# Departure: the standard layer (26M parameters, not 24M) and a memory of one segment, where that
#   code has no Wr and reads extra context. Left out: its doubled rate for embeddings, its random
#   segment lengths, and its division of test logits by 1.08. Attention probabilities get
#   ordinary dropout, not one mask across time.
data:
  path: data/ptb
  dataset: ptb
model:
  n_layer: 16
  d_model: 380
  n_head: 10
  d_head: 38
  d_inner: 900
  dropout: 0.2
  dropatt: 0.2
  dropout_in: 0.6
  dropout_out: 0.5
  dropword: 0.2
  variational_dropout: true
  activation_penalty: 0.2
  temporal_penalty: 0.1
  vocab_size: 10000
train:
  steps: 232400
  batch_size: 10
  tgt_len: 70
  mem_len: 70
optim:
  lr: 3.0e-4
  min_lr: 1.0e-4
  warmup_steps: 3000
  decay_steps: 163000
  weight_decay: 1.2e-6
  average_after: 166000
  average_lr: 5.0e-5
eval:
  every: 1328
  same_length: true
checkpoint:
  every: 1328
log:
  every: 50
