# Fine-tunes a model from `txl import`. Give run.init_from and data.path: see docs/pretrained.md.
train:
  steps: 1000
  batch_size: 8
  tgt_len: 256
  mem_len: 256
  within_documents: true
optim:
  name: adamw
  lr: 5.0e-5
  beta2: 0.95
  clip: 1.0
  warmup_steps: 10
  min_lr_ratio: 0.1
eval:
  every: 250
  valid_tokens: 250000
checkpoint:
  every: 250
