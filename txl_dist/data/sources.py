"""Finds the documents in what a user names: files, folders, globs, archives and JSON Lines."""

import bz2
import glob
import gzip
import io
import json
import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import IO, Any, Self

from txl_dist import console, text
from txl_dist.errors import UserError

BLOCK_BYTES = 1 << 20
# Text shrinks 3 to 10 times. A file may expand this much, or to 64 MiB if that is more.
MAX_EXPANSION, ALWAYS_ALLOWED_BYTES = 250, 1 << 26
LONGEST_RECORD = 1 << 28  # characters in one line of JSON Lines
DEEPEST_NESTING = 4

_DECOMPRESSORS: dict[tuple[bytes, ...], Callable[[IO[bytes]], Any]] = {
    (b"\x1f\x8b\x08",): gzip.open,
    (b"\xfd7zXZ\0",): lzma.open,
    tuple(b"BZh%d1AY&SY" % level for level in range(1, 10)): bz2.open,
}
_COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz")
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
# What the archive libraries raise for damaged, encrypted or unsupported content.
_ARCHIVE_ERRORS = (
    EOFError,
    OSError,
    NotImplementedError,
    RuntimeError,
    zlib.error,
    lzma.LZMAError,
    tarfile.TarError,
    zipfile.BadZipFile,
)


@dataclass(frozen=True)
class Document:
    """Its blocks must be read before the next document is asked for."""

    name: str
    blocks: Iterable[bytes]
    encoding: str | None = None


def find_files(sources: Sequence[str | Path]) -> list[Path]:
    """In the order given; within a folder or a glob, by name and without hidden files."""
    found: list[Path] = []
    for source in map(os.path.expanduser, map(str, sources)):
        is_name = os.path.exists(source)  # noqa: PTH110 (Path.exists raises on an overlong name)
        matches = [source] if is_name else sorted(glob.glob(source, recursive=True))  # noqa: PTH207
        # With ** a glob matches both a folder and the files in it.
        paths = dict.fromkeys(path for match in matches for path in _files_under(Path(match)))
        if not paths:
            raise UserError(f"There is no file {'in ' * is_name}{source}.")
        found += paths
    return found


def _files_under(path: Path, above: tuple[Path, ...] = ()) -> list[Path]:
    if not path.is_dir():
        return [path]
    if path.resolve() in above:  # a link that leads back up
        return []
    visible = (child for child in sorted(path.iterdir()) if not is_hidden([child.name]))
    found = (_files_under(child, (*above, path.resolve())) for child in visible)
    return [file for files in found for file in files if file.is_file()]


def is_hidden(parts: Sequence[str]) -> bool:
    return any(part == "__MACOSX" or (part[0] == "." and part != "..") for part in parts)


class ExpansionLimit:
    """Counts what comes out of one file, and refuses it once that is implausibly much."""

    def __init__(self, path: Path, ratio: int = MAX_EXPANSION) -> None:
        self._path, self._ratio, self._used = path, ratio, 0
        size = path.stat().st_size if path.is_file() else float("inf")  # a pipe has none
        self._allowed = max(size * ratio, ALWAYS_ALLOWED_BYTES)

    def spend(self, amount: int) -> None:
        self._used += amount
        if self._used > self._allowed:
            raise UserError(
                f"{self._path} expands to over {self._ratio} times its size. "
                "If it really is text, unpack it first."
            )

    def blocks(self, stream: IO[bytes], name: str) -> Iterator[bytes]:
        with reading(name):
            while block := stream.read(BLOCK_BYTES):
                self.spend(len(block))
                yield block


@contextmanager
def reading(name: str) -> Iterator[None]:
    try:
        yield
    except _ARCHIVE_ERRORS as error:
        raise UserError(f"{name} cannot be read: {error}.") from None


class _StrictHeader(tarfile.TarInfo):
    """`tarfile` takes a missing or damaged header for the archive's end."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            if str(error) == "end of file header":
                raise
            raise tarfile.ReadError(f"it is cut short or damaged ({error})") from None


class _Rewound(io.RawIOBase):
    """A stream with its first bytes put back, since a pipe or a tar's member cannot seek."""

    def __init__(self, start: bytes, rest: IO[bytes]) -> None:
        self._start, self._rest = io.BytesIO(start), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._start.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


@dataclass(frozen=True)
class Sources:
    """The documents in some files. It can be iterated more than once."""

    paths: Sequence[Path]
    encoding: str | None = None
    text_field: str | None = None  # in JSON, "text" unless set
    label: str = "reading"

    def __iter__(self) -> Iterator[Document]:
        with console.progress(self.label, sum(path.stat().st_size for path in self.paths)) as bar:
            for path in self.paths:
                with path.open("rb") as file:
                    before, size = bar.done, path.stat().st_size

                    def watched(blocks: Iterable[bytes], before: int = before) -> Iterator[bytes]:
                        for block in blocks:
                            if file.seekable():
                                bar.advance(before + file.tell() - bar.done)
                            yield block

                    for found in self._open(file, str(path), ExpansionLimit(path), depth=0):
                        yield Document(found.name, watched(found.blocks), found.encoding)
                    bar.advance(before + size - bar.done)

    def _open(
        self, stream: IO[bytes], name: str, limit: ExpansionLimit, depth: int
    ) -> Iterator[Document]:
        """Archives are known by their first bytes, and JSON Lines by its name."""
        if depth > DEEPEST_NESTING:
            raise UserError(f"{name} is archives within archives, {depth} deep. Unpack it first.")
        with reading(name):
            start = stream.read(512)
            whole = io.BufferedReader(_Rewound(start, stream))
            decompress = next((f for m, f in _DECOMPRESSORS.items() if start.startswith(m)), None)
            if decompress:
                yield from self._open(decompress(whole), name, limit, depth + 1)
            elif start.startswith((b"PK\3\4", b"PK\5\6")):
                yield from self._zip(stream, name, limit, depth)
            elif start[257:263] in (b"ustar\0", b"ustar ") and b"\0" in start[:257]:
                yield from self._tar(whole, name, limit, depth)
            elif start.startswith((b"\x28\xb5\x2f\xfd", b"7z\xbc\xaf\x27\x1c", b"PAR1\x15")):
                raise UserError(f"{name} is a zstd, 7z or Parquet file. Unpack it first.")
            elif self._is_json(name, start):
                yield from self._records(limit.blocks(whole, name), name)
            else:
                yield Document(name, limit.blocks(whole, name), self.encoding)

    def _zip(
        self, file: IO[bytes], name: str, limit: ExpansionLimit, depth: int
    ) -> Iterator[Document]:
        with zipfile.ZipFile(file) as archive:
            for member in sorted(archive.infolist(), key=lambda m: PurePosixPath(m.filename)):
                if not member.is_dir() and not is_hidden(PurePosixPath(member.filename).parts):
                    with archive.open(member) as stream:
                        yield from self._open(stream, f"{name}:{member.filename}", limit, depth + 1)

    def _tar(
        self, file: IO[bytes], name: str, limit: ExpansionLimit, depth: int
    ) -> Iterator[Document]:
        """As a WebDataset: a member's extension names its field, and only text is wanted."""
        field = self.text_field
        wanted = (f".{field}", ".json") if field else (".txt", ".text")
        found, others = 0, set()
        with tarfile.open(fileobj=file, mode="r|", tarinfo=_StrictHeader) as tar:
            for member in tar:
                stream = tar.extractfile(member) if member.isfile() else None
                if stream is None or is_hidden(PurePosixPath(member.name).parts):
                    continue
                suffix, inner = _suffix(member.name), f"{name}:{member.name}"
                if suffix not in (*wanted, *_JSON_LINES_SUFFIXES):
                    limit.spend(member.size)
                    others.add(suffix or "no extension")
                    continue
                if suffix == ".json":  # one object, which may hold only metadata
                    documents = self._field_of(b"".join(limit.blocks(stream, inner)), inner)
                else:
                    reader = replace(self, text_field=None) if suffix in wanted else self
                    documents = reader._open(stream, inner, limit, depth + 1)
                for document in documents:
                    found += 1
                    yield document
        for _ in limit.blocks(file, name):  # a compressor checks its sum only at the very end
            pass
        passed_over = ", ".join(sorted(others)[:9])
        if not found:
            raise UserError(
                f"{name} has no {wanted[0]} members, only: {passed_over}. "
                "Name the text's field with --text-field, or unpack it first."
            )
        if others - {".json", ".cls", ".txt"}:  # these are a WebDataset's usual other fields
            console.warn(f"{name}: read the {wanted[0]} members, and passed over: {passed_over}.")

    def _is_json(self, name: str, start: bytes) -> bool:
        if self.text_field or _suffix(name) in _JSON_LINES_SUFFIXES:
            return True
        # C4 and others name their JSON Lines ".json".
        return _suffix(name) == ".json" and re.match(rb'\{[^\n]*"text" ?:', start) is not None

    def _field_of(self, content: bytes, name: str) -> Iterator[Document]:
        try:
            record = json.loads(content)
            if isinstance(record, dict) and isinstance(value := record.get(self.text_field), str):
                yield Document(name, [value.encode()])
        except (ValueError, RecursionError) as error:
            raise UserError(f"{name} is not valid JSON: {error}.") from None

    def _records(self, blocks: Iterable[bytes], name: str) -> Iterator[Document]:
        field = self.text_field or "text"
        for number, line in enumerate(_lines(text.decode(blocks, name, self.encoding), name), 1):
            if not line.strip():
                continue
            where = f"{name}, line {number:,}"
            try:
                record = json.loads(line.removeprefix("\ufeff"))
                content = record.get(field) if isinstance(record, dict) else None
                encoded = content.encode() if isinstance(content, str) else None
            except (ValueError, RecursionError) as error:
                raise UserError(f"{where} is not one valid JSON object: {error}.") from None
            if encoded is None:
                fields = record.items() if isinstance(record, dict) else ()
                keys = [key for key, value in fields if isinstance(value, str)][:9]
                raise UserError(
                    f"{where} has no text in a field '{field}'. Those with text are {keys}: "
                    "name one with --text-field, or mend the record."
                )
            yield Document(where, [encoded])


def _suffix(name: str) -> str:
    """The last extension that is not a compressor's."""
    suffixes = [s for s in PurePosixPath(name.lower()).suffixes if s not in _COMPRESSED_SUFFIXES]
    return suffixes[-1] if suffixes else ""


def _lines(blocks: Iterable[str], name: str) -> Iterator[str]:
    held: list[str] = []
    for block in blocks:
        first, *others = block.split("\n")
        held.append(first)
        if sum(map(len, held)) > LONGEST_RECORD:
            raise UserError(f"{name} has a line of over {LONGEST_RECORD:,} characters. Split it.")
        for other in others:
            yield "".join(held)
            held = [other]
    yield "".join(held)
