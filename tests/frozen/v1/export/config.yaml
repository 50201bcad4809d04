run:
  dir: runs/default
  seed: 1111
  init_from: null
  deterministic: false
  timeout_s: 300.0
data:
  path: corpus-word
  dataset: null
  cache_dir: null
  cache_gib: 32.0
model:
  n_layer: 2
  d_model: 18
  n_head: 3
  d_head: 5
  d_inner: 23
  d_embed: null
  dropout: 0.1
  dropatt: 0.1
  dropout_in: null
  dropout_out: null
  dropword: 0.0
  variational_dropout: false
  activation_penalty: 0.0
  temporal_penalty: 0.0
  pre_lnorm: false
  cutoffs:
  - 10
  - 40
  div_val: 2
  tie_weight: true
  tie_projs: true
  untie_r: false
  positions: relative
  max_distance: 512
  vocab_size: 160
  init_std: 0.1
  proj_init_std: 0.1
  attention: auto
  activation_checkpointing: false
compress:
  cmem_len: 4
  rate: 3
  function: conv
  loss: attention
train:
  steps: 12
  batch_size: 8
  micro_batch_size: 2
  tgt_len: 6
  mem_len: 9
  stop_at: 6
  within_documents: false
  half_loss: false
  max_skipped_steps: 50
optim:
  name: adam
  lr: 0.01
  warmup_steps: 2
  warmup_from: 0.0
  schedule: cosine
  decay_steps: null
  min_lr: 0.0
  clip: 0.25
  weight_decay: 0.0
  update_every: 1
  update_every_after: 0
  average_after: 4
  average_lr: null
  beta1: 0.9
  beta2: 0.999
  eps: 1.0e-08
engine:
  name: deepspeed
  zero_stage: 1
  precision: auto
  reduce_dtype: fp32
  offload: none
  compile: auto
eval:
  every: 6
  valid_tokens: 50000
  sample_tokens: 5
  tgt_len: null
  mem_len: null
  cmem_len: null
  sliding: false
  clamp_len: null
  same_length: false
  within_documents: null
  zero_memory: false
  lanes: 4
  precision: auto
checkpoint:
  every: 250
  every_minutes: 30.0
  keep: 3
log:
  every: 1
  attention: false
  profile_at: null
  profile_steps: 3
