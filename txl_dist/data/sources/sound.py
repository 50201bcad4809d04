"""Reads sound files as 8-bit mu-law codes, and writes such codes as sound."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
import soundfile
from soxr import ResampleStream

from txl_dist.data.sources.decoders import decode
from txl_dist.errors import UserError

MU = 255
LOWEST_RATE = 1000  # a header with less is damaged, and resampling would multiply its length
MOST_CLIPPED = 0.01  # of a recording's samples


def to_codes(samples: np.ndarray) -> np.ndarray:
    """From samples in [-1, 1] to codes from 0 to 255. Silence is 128."""
    compressed = np.sign(samples) * np.log1p(MU * np.abs(samples).clip(max=1)) / np.log1p(MU)
    return np.floor((compressed + 1) / 2 * MU + 0.5).astype(np.uint8)


def to_samples(codes: np.ndarray) -> np.ndarray:
    compressed = np.asarray(codes, np.float64) * 2 / MU - 1
    return np.sign(compressed) * np.expm1(np.abs(compressed) * np.log1p(MU)) / MU


def read_codes(file: IO[bytes], name: str, sample_rate: int) -> Iterator[bytes]:
    """The mean of the channels, resampled to `sample_rate`."""
    resampler = None
    rate = frames = too_loud = 0
    for block, own_rate in decode(file, name):
        if own_rate < LOWEST_RATE:
            raise UserError(f"{name} claims a sample rate of {own_rate} Hz, which is too low.")
        if not np.isfinite(block).all():
            raise UserError(f"{name} is damaged: it holds an infinity or a NaN.")
        if own_rate != rate:  # recordings that were joined may differ
            yield _rest_of(resampler)
            rate = own_rate
            resampler = None if rate == sample_rate else ResampleStream(rate, sample_rate, 1, float)
        frames += len(block)
        too_loud += int((np.abs(block) > 1).sum())
        yield to_codes(resampler.resample_chunk(block) if resampler else block).tobytes()
    yield _rest_of(resampler)
    if not frames:
        raise UserError(f"{name} holds no sound. Remove it.")
    if too_loud > MOST_CLIPPED * frames:
        raise UserError(
            f"{too_loud / frames:.0%} of the samples in {name} lie outside -1 to 1, and would be "
            "clipped. Scale them into that range."
        )


def _rest_of(resampler: ResampleStream | None) -> bytes:
    return (
        to_codes(resampler.resample_chunk(np.empty(0), last=True)).tobytes() if resampler else b""
    )


def write_codes(file: IO[bytes], name: Path, codes: np.ndarray, sample_rate: int) -> None:
    """In the format that the extension of `name` stands for."""
    soundfile.write(file, to_samples(codes), sample_rate, "PCM_16", format=name.suffix[1:].upper())
