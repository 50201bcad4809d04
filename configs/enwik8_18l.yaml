# Source: Dai et al. 2019, the 18-layer enwik8 model. Its settings were never published.
# Target: 1.03 bpc on test.
# Departure: this is a reconstruction that meets the paper's 88M parameters. Its widths and its
#   dropout, between those of the 12- and 24-layer models, are assumed.
extends: enwik8_24l
model:
  n_layer: 18
  d_model: 640
  d_head: 64
  d_inner: 2560
  dropout: 0.125
  dropatt: 0.1
