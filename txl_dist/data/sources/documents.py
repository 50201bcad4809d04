"""Reads the documents in files: plain, compressed, in archives, or as JSON Lines."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import IO

from txl_dist import console, files
from txl_dist.console import log
from txl_dist.data.sources import archives, jsonl
from txl_dist.data.sources.archives import ExpansionLimit
from txl_dist.errors import UserError

DEEPEST_NESTING = 4

_COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz")
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")


@dataclass(frozen=True)
class Document:
    """One text. Its blocks must be read before the next document is asked for."""

    name: str
    blocks: Iterable[bytes]
    encoding: str | None = None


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
                    done = bar.done
                    for found in self._open(file, str(path), ExpansionLimit(path), depth=0):
                        yield replace(
                            found, blocks=_showing_progress(found.blocks, file, bar, done)
                        )
                    bar.advance(done + path.stat().st_size - bar.done)

    def _open(
        self, stream: IO[bytes], name: str, limit: ExpansionLimit, depth: int
    ) -> Iterator[Document]:
        """Archives are known by their first bytes, and JSON Lines by its name."""
        if depth > DEEPEST_NESTING:
            raise UserError(f"{name} is archives within archives, {depth} deep. Unpack it first.")
        with archives.reading(name):
            start = stream.read(512)
            whole = io.BufferedReader(archives.Rewound(start, stream))
            if decompress := archives.decompressor_for(start):
                yield from self._open(decompress(whole), name, limit, depth + 1)
            elif start.startswith(archives.ZIP_MARKS):
                for path, member in archives.zip_members(stream):
                    yield from self._open(member, f"{name}:{path}", limit, depth + 1)
            elif start[257:263] in (b"ustar\0", b"ustar ") and b"\0" in start[:257]:
                yield from self._tar(whole, name, limit, depth)
            elif start.startswith((b"\x28\xb5\x2f\xfd", b"7z\xbc\xaf\x27\x1c", b"PAR1\x15")):
                raise UserError(f"{name} is a zstd, 7z or Parquet file. Unpack it first.")
            elif self._is_json(name, start):
                lines = files.decode(limit.blocks(whole, name), name, self.encoding)
                for where, content in jsonl.texts_of_lines(lines, name, self.text_field or "text"):
                    yield Document(where, [content])
            else:
                yield Document(name, limit.blocks(whole, name), self.encoding)

    def _tar(
        self, file: IO[bytes], name: str, limit: ExpansionLimit, depth: int
    ) -> Iterator[Document]:
        """As a WebDataset: a member's extension names its field, and only text is wanted."""
        field = self.text_field
        wanted = (f".{field}", ".json") if field else (".txt", ".text")
        found = 0
        others = set()
        for path, stream in archives.tar_members(file, name, limit):
            suffix = _suffix(path.name)
            inner = f"{name}:{path}"
            if suffix not in (*wanted, *_JSON_LINES_SUFFIXES):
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
        passed_over = ", ".join(sorted(others)[:9])
        if not found:
            raise UserError(
                f"{name} has no {wanted[0]} members, only: {passed_over}. "
                "Name the text's field with --text-field, or unpack it first."
            )
        if others - {".json", ".cls", ".txt"}:  # these are a WebDataset's usual other fields
            log.warning(f"{name}: read the {wanted[0]} members, and passed over: {passed_over}.")

    def _is_json(self, name: str, start: bytes) -> bool:
        if self.text_field or _suffix(name) in _JSON_LINES_SUFFIXES:
            return True
        # C4 and others name their JSON Lines ".json".
        return _suffix(name) == ".json" and re.match(rb'\{[^\n]*"text" ?:', start) is not None

    def _field_of(self, record: bytes, name: str) -> Iterator[Document]:
        if value := jsonl.text_fields(record, name).get(self.text_field or ""):
            yield Document(name, [jsonl.as_utf8(value, name)])


def _suffix(name: str) -> str:
    """The last extension that is not a compressor's."""
    suffixes = [s for s in PurePosixPath(name.lower()).suffixes if s not in _COMPRESSED_SUFFIXES]
    return suffixes[-1] if suffixes else ""


def _showing_progress(
    blocks: Iterable[bytes], file: IO[bytes], bar: console.Progress, done: int
) -> Iterator[bytes]:
    for block in blocks:
        if file.seekable():
            bar.advance(done + file.tell() - bar.done)
        yield block
