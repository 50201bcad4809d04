"""Decodes a sound file to its real end, whatever length its header gives."""

import mmap
import os
import re
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import soundfile

from txl_dist.console import log
from txl_dist.errors import UserError

FRAMES_AT_ONCE = 1 << 16
UNKNOWN_SIZE = 0x7FFF0000  # and above: what a program that writes to a pipe puts in the header
# FFmpeg gets the format by name, or a playlist could make it open other files.
_LOSSY_FORMATS = {
    "mp3": rb"\0*\xff[\xe0-\xe7\xf2-\xf7\xfa-\xff]",
    "ogg": rb"OggS",
    "mp4": rb"....ftyp",
}
_MP3_FILLING = re.compile(rb"ID3[\2-\4]|TAG|LYRICS|^\0{16}")  # tags and padding between frames
OVERSHOOT = 1.5  # how far a lossy codec may take a sample that was within -1 to 1

Blocks = Iterator[tuple[np.ndarray, int]]  # the mean of the channels, and its sample rate


def decode(file: IO[bytes], name: str) -> Blocks:
    tag = file.read(10)
    has_tag = tag.startswith(b"ID3")  # its size has 7 bits a byte
    file.seek(has_tag * (10 + sum(byte << 7 * n for n, byte in enumerate(reversed(tag[6:])))))
    start = file.read(1 << 16)
    file.seek(0)
    marked = (k for k, mark in _LOSSY_FORMATS.items() if re.match(mark, start, re.DOTALL))
    is_mp3 = has_tag and not start.startswith((b"fLaC", b"RIFF"))
    kind = next(marked, "mp3" if is_mp3 else None)
    if kind is None:
        return _lossless(file, name)
    # An MP3 may open with a length frame, which has flags and then the count of its frames.
    length = re.search(rb"(?s)(?:Xing|Info)\0\0\0[\1\3\7\x0b\x0f](....)", start[:64])
    return _lossy(file, name, kind, int.from_bytes(length[1]) if length else 0)


class _Sequential(soundfile.SoundFile):
    def seekable(self) -> bool:
        """Otherwise soundfile seeks after each read, which fails in a FLAC of unknown length."""
        return False


def _lossless(file: IO[bytes], name: str) -> Blocks:
    try:
        with _Sequential(file) as sound:
            # The library reads a file that is cut short without complaint, but for its log.
            sizes = re.search(r"(?:data|SSND) : (\d+) \(should be (\d+)\)", sound.extra_info)
            if sizes and int(sizes[2]) < int(sizes[1]) < UNKNOWN_SIZE:
                raise _cut_short(name)
            if sound.format == "FLAC" and _count_flac_headers(file) > 1:
                raise UserError(f"{name} is several FLAC files joined into one. Give them apart.")
            frames = 0
            while len(
                block := sound.read(min(FRAMES_AT_ONCE, sound.frames - frames), always_2d=True)
            ):
                frames += len(block)
                yield block.mean(1), sound.samplerate
            if frames < sound.frames < UNKNOWN_SIZE and sound.format == "FLAC":
                raise _cut_short(name)
            # Only named chunks may follow the samples. A recorder that crashed leaves more samples.
            rest = file.read(1 << 12)
            if (
                sound.format == "WAV"
                and len(rest) == 1 << 12
                and not re.match(rb"\0?[\w ]{3}", rest)
            ):
                raise UserError(f"{name} is damaged: it has more samples than its header says.")
    except soundfile.LibsndfileError as error:
        raise UserError(f"{name} is damaged, or is not sound: {error.error_string}") from None


def _count_flac_headers(file: IO[bytes]) -> int:
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return len(re.findall(rb"fLaC[\0\x80]\0\0\x22", content))


def _lossy(file: IO[bytes], name: str, kind: str, declared_frames: int) -> Blocks:
    """Through FFmpeg, since libsndfile stops where it guesses that an MP3 or an Ogg file ends."""
    import av

    if kind == "ogg":
        _check_last_page(file, name)
    try:
        with av.open(file, "r", format=kind, metadata_errors="ignore") as container:
            if not container.streams.audio:
                return
            stream = container.streams.audio[0]
            seconds = 0.0
            decoded = 0
            for packet in container.demux(stream):
                try:
                    frames = packet.decode()
                except av.InvalidDataError:
                    if kind == "mp3" and _MP3_FILLING.search(bytes(packet)):
                        continue
                    raise
                decoded += 1
                for frame in frames:
                    seconds += frame.samples / frame.sample_rate
                    yield _mean_of_channels(frame), frame.sample_rate
            is_short = kind != "mp3" and seconds < _seconds(stream) - 0.25  # an MP3's is a guess
            if is_short or decoded < declared_frames - 1:
                raise UserError(f"{name} is damaged: some of its sound is missing.")
    except av.FFmpegError as error:
        raise UserError(f"{name} is damaged, or is not sound: {error.strerror}.") from None


def _mean_of_channels(frame: Any) -> np.ndarray:
    samples = frame.to_ndarray()
    by_channel = samples if frame.format.is_planar else samples.reshape(frame.samples, -1).T
    full_scale = -float(np.iinfo(samples.dtype).min) if samples.dtype.kind == "i" else 1.0
    mean = by_channel.mean(0, np.float64) / full_scale
    return np.where(np.abs(mean) < OVERSHOOT, mean.clip(-1, 1), mean)


def _seconds(stream: Any) -> float:
    return float((stream.duration or 0) * stream.time_base)


def _check_last_page(file: IO[bytes], name: str) -> None:
    """For Ogg, whose pages are: a header of 27 bytes, the sizes of segments, and the segments."""
    file.seek(max(file.seek(0, os.SEEK_END) - (1 << 16), 0))
    page = b"OggS" + file.read().rpartition(b"OggS")[2]
    file.seek(0)
    if len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]]):
        raise _cut_short(name)
    if not page[5] & 4:  # a recording of a live stream has none either
        log.warning(f"{name} has no mark of its end, so it may be cut short.")


def _cut_short(name: str) -> UserError:
    return UserError(f"{name} is damaged: it is cut short.")
