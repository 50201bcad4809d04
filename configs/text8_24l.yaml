# Source: Dai et al. 2019, the text8 model, from the authors' large script.
# Target: 1.08 bpc on test.
# Departure: none.
extends: enwik8_24l
data:
  path: data/text8
  dataset: text8
model:
  vocab_size: 27
