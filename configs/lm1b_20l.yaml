# Source: the shape behind the base result of Dai et al. 2019, as its author has since stated.
# Target: 23.5 ppl on test. The paper's token count may differ from the official one used here.
# Departure: all but the depth and d_inner is assumed to be as in lm1b_18l.
extends: lm1b_18l
model:
  n_layer: 20
  d_inner: 6144
