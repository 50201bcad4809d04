"""Reads compressed files and archives as streams, and refuses damaged or implausible ones."""

import bz2
import gzip
import io
import lzma
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any, Self

from txl_dist.data.sources.paths import is_hidden
from txl_dist.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BLOCK_BYTES = 1 << 20
# Text shrinks 3 to 10 times. A file may expand this much, or to 64 MiB if that is more.
MAX_EXPANSION = 250
ALWAYS_ALLOWED_BYTES = 1 << 26
ZIP_MARKS = (b"PK\3\4", b"PK\5\6")


def _open_zstd(file: IO[bytes]) -> Any:
    # The largest window, which `zstd --long=31` uses.
    return zstd.open(file, options={zstd.DecompressionParameter.window_log_max: 31})


_DECOMPRESSORS: dict[tuple[bytes, ...], Callable[[IO[bytes]], Any]] = {
    (b"\x1f\x8b\x08",): gzip.open,
    (b"\x28\xb5\x2f\xfd", b"P*M\x18"): _open_zstd,  # pzstd's files open with the second
    (b"\xfd7zXZ\0",): lzma.open,
    tuple(b"BZh%d1AY&SY" % level for level in range(1, 10)): bz2.open,
}
# What the archive libraries raise for damaged, encrypted or unsupported content.
_ARCHIVE_ERRORS = (
    EOFError,
    OSError,
    NotImplementedError,
    RuntimeError,
    zlib.error,
    lzma.LZMAError,
    zstd.ZstdError,
    tarfile.TarError,
    zipfile.BadZipFile,
)


class ExpansionLimit:
    """Counts what comes out of one file, and refuses it once that is implausibly much."""

    def __init__(self, path: Path, name: str | None = None) -> None:
        self._name = name or str(path)
        self._used = 0
        size = path.stat().st_size if path.is_file() else float("inf")  # a pipe has none
        self._allowed = max(size * MAX_EXPANSION, ALWAYS_ALLOWED_BYTES)

    def blocks(self, stream: IO[bytes], name: str) -> Iterator[bytes]:
        with reading(name):
            while block := stream.read(BLOCK_BYTES):
                self._used += len(block)
                if self._used > self._allowed:
                    raise UserError(
                        f"{self._name} expands to over {MAX_EXPANSION} times its size. "
                        "If it really is text, unpack it first."
                    )
                yield block

    def copy(self, stream: IO[bytes], path: Path) -> None:
        with path.open("wb") as file:
            file.writelines(self.blocks(stream, self._name))

    def skip(self, stream: IO[bytes], name: str) -> None:
        for _ in self.blocks(stream, name):
            pass


@contextmanager
def reading(name: str) -> Iterator[None]:
    try:
        yield
    except _ARCHIVE_ERRORS as error:
        raise UserError(f"{name} cannot be read: {error}.") from None


class _StrictHeader(tarfile.TarInfo):
    """A tar header that raises if damaged, where `tarfile` would take it for the archive's end."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            if str(error) == "end of file header":
                raise
            raise tarfile.ReadError(f"it is cut short or damaged ({error})") from None


class Rewound(io.RawIOBase):
    """A stream with its first bytes put back, since a pipe or a tar's member cannot seek."""

    def __init__(self, start: bytes, rest: IO[bytes]) -> None:
        self._start = io.BytesIO(start)
        self._rest = rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._start.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def decompressor_for(start: bytes) -> Callable[[IO[bytes]], Any] | None:
    return next(
        (opener for marks, opener in _DECOMPRESSORS.items() if start.startswith(marks)), None
    )


def zip_members(file: IO[bytes]) -> Iterator[tuple[PurePosixPath, IO[bytes]]]:
    """The visible files, by name."""
    with zipfile.ZipFile(file) as archive:
        for member in sorted(archive.infolist(), key=lambda m: PurePosixPath(m.filename)):
            path = PurePosixPath(member.filename)
            if not member.is_dir() and not is_hidden(path.parts):
                with archive.open(member) as stream:
                    yield path, stream


def tar_members(
    file: IO[bytes], name: str, limit: ExpansionLimit
) -> Iterator[tuple[PurePosixPath, IO[bytes]]]:
    """The regular, visible files, in the archive's order."""
    with tarfile.open(fileobj=file, mode="r|", tarinfo=_StrictHeader) as tar:
        for member in tar:
            path = PurePosixPath(member.name)
            if member.isfile() and (stream := tar.extractfile(member)):
                if not is_hidden(path.parts):
                    yield path, stream
                limit.skip(stream, name)  # what is passed over expands too
    limit.skip(file, name)  # a compressor checks its sum only at the very end


def members(archive: Path, limit: ExpansionLimit) -> Iterator[tuple[PurePosixPath, IO[bytes]]]:
    """The members of a zip, or of a tar that may be compressed."""
    with archive.open("rb") as file, reading(str(archive)):
        start = file.peek(512)
        if start.startswith(ZIP_MARKS):
            yield from zip_members(file)
        else:
            decompress = decompressor_for(start)
            yield from tar_members(decompress(file) if decompress else file, str(archive), limit)
