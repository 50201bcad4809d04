"""A stream reads lanes of text, in chunks of any size. `open_stream` picks the right kind.

cached        the usual one; `decoder` continues it a token at a time, as a CUDA graph
compressive   the same cache, and a compression after each segment
uncached      absolute positions, a model in training mode, and the sliding window
separate      a stream for each lane, where padded lanes cannot share one
"""

import math
import sys
from collections.abc import Sequence

from txl_dist.config import CompressConfig, EvalConfig, ModelConfig
from txl_dist.inference.dynamic import refuse_dynamic
from txl_dist.inference.streams.base import CHUNK, Stream
from txl_dist.inference.streams.cached import CachedStream
from txl_dist.inference.streams.compressive import CompressiveStream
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
]

PaddedStream = CachedStream | SeparateStreams | UncachedStream  # these also have `select`


def open_stream(model: TransformerXL, settings: EvalConfig, lanes: int = 1) -> Stream:
    refuse_dynamic(settings)
    if settings.sliding:
        return SlidingStream(model, settings, lanes)
    if model.config.has_absolute_positions:
        return UncachedStream(model, settings, [0] * lanes)
    return (CompressiveStream if settings.cmem_len else CachedStream)(model, settings, lanes)


def open_padded(model: TransformerXL, settings: EvalConfig, padding: Sequence[int]) -> PaddedStream:
    """A stream whose lanes each ignore so many first tokens, as if they had been read alone."""
    refuse_dynamic(settings)
    if model.training:
        return UncachedStream(model, settings, padding)
    by_segment = settings.sliding or settings.cmem_len or model.config.has_absolute_positions
    if by_segment or settings.zero_memory:
        return SeparateStreams([open_stream(model, settings) for _ in padding], padding)
    stream = CachedStream(model, settings, len(padding))
    stream.pad(padding)
    return stream


def needs_whole_segments(model: TransformerXL, settings: EvalConfig) -> bool:
    """Whether a score depends on where its chunk ends, so that lanes cannot be padded."""
    return model.config.has_absolute_positions and not settings.sliding


def receptive_field(model: ModelConfig, compress: CompressConfig, settings: EvalConfig) -> int:
    """How many tokens before a segment can affect it, rounded up to whole segments."""
    tgt_len, mem_len = settings.lengths
    if settings.sliding:
        return tgt_len
    if settings.cmem_len and compress.function == "most_used":
        return sys.maxsize  # which rows stay depends on those that stayed before
    compressed = (settings.cmem_len or 0) * compress.rate
    segments = math.ceil(mem_len / tgt_len) + math.ceil(compressed / tgt_len)
    return model.n_layer * segments * tgt_len
