# Source: lm1b_24l, for 64 GPUs and more, where its own batch leaves each GPU too little work.
# Target: none. This is untuned, and is not the paper's recipe.
# Departure: 8 times the lanes and an eighth of the steps.
extends: lm1b_24l
train:
  steps: 150000
  batch_size: 4096
optim:
  warmup_steps: 3750
eval:
  lanes: 64
