"""A stream reads lanes of text, in chunks of any size. `open_stream` picks the right kind.

cached        the usual one; `decoder` continues it a token at a time, as a CUDA graph
segments      the same cache, made anew after each segment, for compression and for sinks
uncached      absolute positions, a model in training mode, and the sliding window
separate      a stream for each lane, where padded lanes cannot share one
"""

import math
import sys
from collections.abc import Sequence

from txl_dist.config import CompressConfig, EvalConfig, ModelConfig
from txl_dist.errors import UserError
from txl_dist.inference.streams.base import CHUNK, Stream
from txl_dist.inference.streams.cached import CachedStream
from txl_dist.inference.streams.segments import CompressiveStream, RotaryStream
from txl_dist.inference.streams.separate import SeparateStreams
from txl_dist.inference.streams.uncached import SlidingStream, UncachedStream
from txl_dist.model import TransformerXL

__all__ = [
    "CHUNK",
    "PaddedStream",
    "Stream",
    "needs_whole_segments",
    "open_padded",
    "open_stream",
    "receptive_field",
    "refuse_dynamic",
]

PaddedStream = CachedStream | SeparateStreams | UncachedStream  # these also have `select`


def open_stream(model: TransformerXL, settings: EvalConfig, lanes: int = 1) -> Stream:
    refuse_dynamic(settings)
    if settings.sliding:
        return SlidingStream(model, settings, lanes)
    if model.config.has_absolute_positions:
        return UncachedStream(model, settings, [0] * lanes)
    if not (settings.cmem_len or model.config.sink_len):
        return CachedStream(model, settings, lanes)
    is_rotary = model.config.positions == "rotary"
    return (RotaryStream if is_rotary else CompressiveStream)(model, settings, lanes)


def open_padded(model: TransformerXL, settings: EvalConfig, padding: Sequence[int]) -> PaddedStream:
    """A stream whose lanes each ignore so many first tokens, as if they had been read alone."""
    refuse_dynamic(settings)
    if model.training:
        return UncachedStream(model, settings, padding)
    by_segment = settings.sliding or settings.cmem_len or model.config.has_absolute_positions
    if by_segment or model.config.sink_len or settings.zero_memory:
        return SeparateStreams([open_stream(model, settings) for _ in padding], padding)
    stream = CachedStream(model, settings, len(padding))
    stream.pad(padding)
    return stream


def refuse_dynamic(settings: EvalConfig) -> None:
    if settings.dynamic:
        raise UserError("eval.dynamic applies only to the score of a whole text. Unset it here.")


def needs_whole_segments(model: TransformerXL, settings: EvalConfig) -> bool:
    """Whether a score depends on where its chunk ends, so that lanes cannot be padded."""
    return model.config.has_absolute_positions and not settings.sliding


def receptive_field(model: ModelConfig, compress: CompressConfig, settings: EvalConfig) -> int:
    """How many tokens before a segment can affect it, rounded up to whole segments.

    With sinks, the text's first tokens also can. The count leaves room to read those first.
    """
    tgt_len, mem_len = settings.lengths
    if settings.sliding:
        return tgt_len
    if settings.cmem_len and compress.function == "most_used":
        return sys.maxsize  # which rows stay depends on those that stayed before
    compressed = (settings.cmem_len or 0) * compress.rate
    segments = math.ceil(mem_len / tgt_len) + math.ceil(compressed / tgt_len)
    for_sinks = math.ceil(model.sink_len / tgt_len) if segments else 0
    return (model.n_layer * segments + for_sinks) * tgt_len
