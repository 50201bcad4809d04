"""Settings that are each valid but do not go together."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from txl_dist.config.schema import Config


def conflicts(config: "Config") -> Iterator[str]:
    model, compress, settings = config.model, config.compress, config.resolved_eval()
    if settings.same_length and not (settings.mem_len or settings.cmem_len):
        yield (
            "eval.same_length needs memory, since it lets a token see mem_len tokens. "
            "Set eval.mem_len above 0, or eval.same_length=false."
        )
    if settings.sliding and (settings.mem_len or settings.cmem_len):
        yield "eval.sliding works without memory. Set eval.mem_len and eval.cmem_len to 0."
    if settings.cmem_len and not compress.cmem_len:
        yield "eval.cmem_len needs a model with compressed memory (compress.cmem_len above 0)."
    for key, length, compressed in (
        ("train.tgt_len", config.train.tgt_len, compress.cmem_len),
        ("eval.tgt_len", settings.lengths[0], settings.cmem_len),
    ):
        if compressed and length % compress.rate:
            yield f"compress.rate={compress.rate} does not divide {key}={length}. Use a multiple."
    only_relative = {
        "model.untie_r": model.untie_r,
        "compress.cmem_len": compress.cmem_len,
        "eval.clamp_len": settings.clamp_len,
    }
    for key, value in only_relative.items():
        if value and model.positions != "relative":
            yield f"{key} needs model.positions=relative, not {model.positions}. Unset it."
