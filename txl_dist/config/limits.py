"""The largest value of each size. They lie far beyond real use, and catch slips at once."""

_LENGTH = 1 << 24
_WIDTH = 1 << 20

LIMITS = {
    "model.n_layer": 4096,
    **dict.fromkeys(("model.d_model", "model.d_embed", "model.d_inner"), _WIDTH),
    **dict.fromkeys(("model.n_head", "model.d_head"), _WIDTH),
    **dict.fromkeys(("train.batch_size", "eval.lanes"), 1 << 20),
    **dict.fromkeys(("train.tgt_len", "train.mem_len", "compress.cmem_len"), _LENGTH),
    **dict.fromkeys(("eval.tgt_len", "eval.mem_len", "eval.cmem_len"), _LENGTH),
    **dict.fromkeys(("compress.rate", "model.max_distance", "eval.sample_tokens"), _LENGTH),
    "model.sink_len": 1 << 16,
    "model.vocab_size": 1 << 31,
    "train.steps": 1 << 53,
}
