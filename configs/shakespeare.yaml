# Source: demo_fast, tuned for Tiny Shakespeare on 2 CPU cores.
# Target: nanoGPT reports 1.4697 nats for each character on this split, after three minutes on an A100.
# Departure: it is not the paper's model, and it scores with memory. docs/recipes.md compares the two.
extends: demo_fast
data:
  path: data/shakespeare
  dataset: shakespeare
model:
  vocab_size: 65
  dropout: 0.03
  variational_dropout: true  # whose masks cost a CPU little
train:
  steps: 2300
  batch_size: 32
optim:
  lr: 9.0e-3
  weight_decay: 0.3
  momentum: 0.9
  decay_share: 0.9
eval:
  every: 1150
  valid_tokens: null
checkpoint:
  every: 1150
log:
  every: 50
