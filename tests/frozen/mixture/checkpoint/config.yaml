run:
  dir: mix
  seed: 1111
  init_from: null
  branch_from: null
  deterministic: false
  timeout_s: 300.0
  resume_from: null
  skip_steps: 0
data:
  path: null
  mix:
    corpus-word: 3.0
    other: 1.0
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
  final_norm: false
  activation: relu
  qk_norm: false
  zero_init: false
  gating: none
  layer: null
  cutoffs:
  - 10
  - 40
  div_val: 2
  tie_weight: true
  tie_projs: true
  untie_r: false
  positions: relative
  max_distance: 512
  vocab_size: 102
  init_std: 0.1
  proj_init_std: 0.1
  attention: auto
  activation_checkpointing: false
compress:
  cmem_len: 0
  rate: 3
  function: conv
  loss: attention
train:
  steps: 12
  batch_size: 8
  micro_batch_size: 4
  tgt_len: 6
  mem_len: 9
  stop_at: null
  within_documents: false
  half_loss: false
  max_skipped_steps: 50
  divergence_ratio: 2.0
  divergence_steps: 200
optim:
  name: adam
  lr: 0.01
  warmup_steps: 2
  warmup_from: 0.0
  schedule: cosine
  decay_steps: null
  decay_share: 0.2
  min_lr: 0.0
  min_lr_ratio: 0.0
  clip: 0.25
  spike_threshold: 0.0
  weight_decay: 0.0
  update_every: 1
  update_every_after: 0
  average_after: null
  average_lr: null
  beta1: 0.9
  beta2: 0.999
  eps: 1.0e-08
  momentum: 0.95
  adam_lr_ratio: 1.0
engine:
  name: deepspeed
  zero_stage: 1
  precision: auto
  reduce_dtype: fp32
  offload: none
  compile: auto
  cuda_graphs: auto
eval:
  every: 6
  valid_tokens: null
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
  dynamic: false
  dynamic_lr: null
  dynamic_decay: 0.001
checkpoint:
  every: 6
  every_minutes: 30.0
  every_s: null
  keep: 3
log:
  every: 1
  attention: false
  layer_norms: false
  profile_at: null
  profile_steps: 3
