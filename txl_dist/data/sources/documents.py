"""Reads the documents in files, which may be compressed or in archives: text, sound or ids."""

import io
import json
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple

from txl_dist import console, files
from txl_dist.console import log
from txl_dist.data.sources import archives, arrays, kinds
from txl_dist.data.sources.archives import ExpansionLimit
from txl_dist.data.sources.exchanges import Exchange, Template
from txl_dist.data.sources.records import Fields, RecordReader, Texts
from txl_dist.errors import UserError

DEEPEST_NESTING = 4
NAMES_SHOWN = 9
METADATA_BYTES = 1 << 20


class Document(NamedTuple):
    """One text. Its blocks must be read before the next document is asked for."""

    name: str
    blocks: Iterable[bytes]
    encoding: str | None = None
    source: int = 0  # which of the sources that the user named it comes from
    file: str = ""  # the file or the archive's member that holds it
    exchange: Exchange | None = None  # if `blocks` are its prompts and answers


@dataclass(frozen=True)
class Sources:
    """The documents in some files. It can be iterated more than once."""

    paths: Sequence[Path]
    encoding: str | None = None
    text_field: Sequence[str] | None = None  # in records, "text" unless set
    prompt_field: Sequence[str] | None = None
    template: Template | None = None  # for chats
    label: str = "reading"
    content: str = "text"  # or "sound" or "ids"; files of any other kind are skipped
    sample_rate: int = 0  # of sound
    dtype: str | None = None  # of ids in files without a header
    raw: bool = False  # every file is text, though it looks like JSON or a binary file
    as_bytes: bool = False  # for the byte tokenizer, which takes binary files if all are so
    skip_bad_records: bool = False
    source_of: Sequence[int] = ()  # for each path, its documents' `source`
    names: Mapping[Path, str] = field(default_factory=dict)  # of those that are only local copies

    def __iter__(self) -> Iterator[Document]:
        reader = _Reader(self)
        found = False
        with console.progress(self.label, sum(path.stat().st_size for path in self.paths)) as bar:
            for number, path in enumerate(self.paths):
                source = self.source_of[number] if self.source_of else 0
                shown_as = self.names.get(path, str(path))
                with path.open("rb") as file:
                    done = bar.done
                    for own in reader.read(file, path, shown_as):
                        found = True
                        shown = _showing_progress(own.blocks, file, bar, done)
                        yield own._replace(blocks=shown, source=source, file=own.file or own.name)
                    bar.advance(done + path.stat().st_size - bar.done)
        reader.report(found)


class _Reader:
    """One pass over some sources, which notes all that it passes over."""

    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        choices = Fields.to_try(sources.text_field, sources.prompt_field)
        self._records = RecordReader(choices, sources.template, sources.skip_bad_records)
        self._suffixes = {kinds.suffix(path.name) for path in sources.paths}
        self._skipped: list[str] = []
        self._empty: list[str] = []

    def read(self, file: IO[bytes], path: Path, name: str) -> Iterator[Document]:
        self._path = path
        self._limit = ExpansionLimit(path, name)
        has_fields = bool(self._sources.text_field or self._sources.prompt_field)
        return self._open(file, name, 0, has_fields)

    def report(self, found: bool) -> None:
        content = self._sources.content
        problems = []
        if self._skipped:
            advice = {
                "text": " For sound or ids, see --tokenizer; --raw reads any file as text.",
                "ids": " For files without a header, give --dtype uint16 or uint32.",
            }
            problems.append(
                f"Skipped {len(self._skipped):,} file(s) that are not {content}: "
                f"{_some(self._skipped)}.{advice.get(content, '')}"
            )
        if self._empty:
            problems.append(f"{len(self._empty):,} file(s) are empty: {_some(self._empty)}.")
        if count := self._records.skipped:
            problems.append(
                f"Skipped {count:,} bad record(s). The first: {self._records.first_problem}"
            )
        if problems and not found:
            raise UserError(f"There is nothing to read. {' '.join(problems)}")
        for problem in problems:
            log.warning(problem)

    def _open(
        self, stream: IO[bytes], name: str, depth: int, has_fields: bool
    ) -> Iterator[Document]:
        if depth > DEEPEST_NESTING:
            raise UserError(f"{name} is archives within archives, {depth} deep. Unpack it first.")
        with archives.reading(name):
            # Enough of a JSON file to hold all of it, if it is only metadata.
            start = stream.read(METADATA_BYTES if name.endswith(".json") else kinds.START_BYTES)
            whole = io.BufferedReader(archives.Rewound(start, stream))
            if decompress := archives.decompressor_for(start):
                yield from self._open(decompress(whole), name, depth + 1, has_fields)
            elif start.startswith(archives.ZIP_MARKS) and self._is_archive(name, start):
                for path, member in archives.zip_members(stream):
                    yield from self._open(member, f"{name}:{path}", depth + 1, has_fields)
            elif start[257:263] in (b"ustar\0", b"ustar ") and b"\0" in start[:257]:
                yield from self._tar(whole, name, depth)
            elif start.startswith(b"7z\xbc\xaf\x27\x1c"):
                raise UserError(f"{name} is a 7z file. Unpack it first.")
            elif self._sources.content == "text":
                yield from self._text(whole, name, start, depth, has_fields)
            elif self._sources.content == "sound":
                yield from self._sound(whole, name, start, depth)
            else:
                yield from self._ids(whole, name, start, depth)

    def _is_archive(self, name: str, start: bytes) -> bool:
        sources = self._sources
        return sources.raw or sources.content != "text" or not kinds.is_package(name, start)

    def _is_unwanted_binary(self, name: str, start: bytes, depth: int) -> bool:
        sources = self._sources
        if kinds.is_known_binary(start) or kinds.is_package(name, start):
            return True
        if not kinds.looks_binary(name, start, sources.encoding):
            return False
        is_alone = len(sources.paths) == 1 and depth == 0
        is_like_all = self._suffixes == {kinds.suffix(name)} and not kinds.may_be_text(name)
        is_kept = sources.as_bytes and (is_alone or is_like_all)
        if is_kept:
            log.warning(f"{name} does not look like UTF-8 text. Its bytes are kept as they are.")
        return not is_kept

    def _is_metadata(self, name: str, start: bytes) -> bool:
        """Whether it is one JSON object without text among other files, as a package.json is."""
        if kinds.suffix(name) != ".json" or len(self._sources.paths) == 1:
            return False
        with suppress(ValueError, RecursionError):
            record = json.loads(start)
            return isinstance(record, dict) and not self._records.has_text(record)
        return False

    def _text(
        self, stream: IO[bytes], name: str, start: bytes, depth: int, has_fields: bool
    ) -> Iterator[Document]:
        sources = self._sources
        blocks = self._limit.blocks(stream, name)
        if not start:
            self._empty.append(name)
        elif sources.raw:
            yield Document(name, blocks, sources.encoding)
        elif kinds.is_parquet(name, start):
            with self._on_disk(stream, name, depth) as path:
                yield from _documents(self._records.parquet(path, name), name)
        elif self._is_unwanted_binary(name, start, depth):
            if kinds.may_be_text(name):
                raise UserError(
                    f"{name} is a binary file, or text whose --encoding must be named, such as "
                    "utf-16-le. Remove it, or pass --raw to read every file as it is."
                )
            self._skipped.append(name)
        elif self._is_metadata(name, start):
            self._skipped.append(name)
        elif kinds.is_table(name, start, has_fields):
            text = files.decode(blocks, name, sources.encoding)
            with tempfile.NamedTemporaryFile("w", encoding="utf-8") as table:
                table.writelines(text)
                table.flush()
                yield from _documents(self._records.table(Path(table.name), name), name)
        elif has_fields or kinds.is_json(name, start):
            text = files.decode(blocks, name, sources.encoding, lenient=sources.skip_bad_records)
            opening = kinds.opening(start)
            if re.match(rb"\[|\{\s*\n", opening):
                texts = self._records.json_values(text, name, opening[:1] == b"[")
            else:
                texts = self._records.json_lines(text, name)
            yield from _documents(texts, name)
        else:
            if kinds.opens_as_json(start):
                log.warning(f"{name} is read as text. If it holds records, give --text-field.")
            yield Document(name, blocks, sources.encoding)

    def _sound(self, stream: IO[bytes], name: str, start: bytes, depth: int) -> Iterator[Document]:
        from txl_dist.data.sources.sound import read_codes

        if not kinds.is_sound(name, start):
            self._skipped.append(name)
            return
        with self._on_disk(stream, name, depth) as path, path.open("rb") as file:
            try:  # whole, since a fault may show only at its end
                codes = list(read_codes(file, name, self._sources.sample_rate))
            except UserError as error:
                self._records.bad(str(error), "--skip-bad-records passes over such files.")
                return
        yield Document(name, codes)

    def _ids(self, stream: IO[bytes], name: str, start: bytes, depth: int) -> Iterator[Document]:
        dtype = self._sources.dtype
        is_alone = len(self._sources.paths) == 1 and depth == 0
        is_headerless = dtype and (is_alone or kinds.is_headerless_array(name))
        if not (is_headerless or kinds.is_array(name, start)):
            self._skipped.append(name)
            return
        if not start:
            raise UserError(f"{name} is empty. Remove it.")
        with self._on_disk(stream, name, depth) as path:
            if start.startswith(arrays.NPY_MARK):
                yield from (Document(name, row) for row in arrays.rows_of(path, name))
            elif dtype:
                yield Document(name, arrays.headerless_ids(path, name, dtype))
            else:
                raise UserError(f"{name} has no .npy header. Give its --dtype: uint16 or uint32.")

    @contextmanager
    def _on_disk(self, stream: IO[bytes], name: str, depth: int) -> Iterator[Path]:
        """The file itself, or a copy of a pipe or an archive's member, for a reader that seeks."""
        if depth == 0 and self._path.is_file():
            yield self._path
            return
        with tempfile.TemporaryDirectory() as scratch:
            self._limit.copy(stream, Path(scratch, "copy"))
            yield Path(scratch, "copy")

    def _tar(self, file: IO[bytes], name: str, depth: int) -> Iterator[Document]:
        """As a WebDataset: a member's extension names its field, and only text is wanted."""
        members = archives.tar_members(file, name, self._limit)
        if self._sources.content != "text":
            for path, stream in members:
                yield from self._open(stream, f"{name}:{path}", depth + 1, False)
            return
        fields = self._sources.text_field or ()
        wanted = [f".{own}" for own in fields] + [".json"] if fields else [".txt", ".text"]
        wanted = [".json"] if self._sources.prompt_field else wanted
        found = 0
        others = set()
        for path, stream in members:
            suffix = kinds.suffix(path.name)
            inner = f"{name}:{path}"
            if suffix not in (*wanted, *kinds.JSON_LINES_SUFFIXES, ".parquet", ".csv", ".tsv"):
                others.add(suffix or "no extension")
                continue
            if suffix == ".json":
                content = b"".join(self._limit.blocks(stream, inner))
                documents = _documents(self._records.json_object(content, inner), inner)
            else:
                documents = self._open(stream, inner, depth + 1, False)
            for document in documents:
                found += 1
                yield document
        passed_over = _some(sorted(others))
        if not found:
            raise UserError(
                f"{name} has no {wanted[0]} members, only: {passed_over}. "
                "Name the text's field with --text-field, or unpack it first."
            )
        if others - {".json", ".cls", ".txt"}:  # these are a WebDataset's usual other fields
            log.warning(f"{name}: read the {wanted[0]} members, and passed over: {passed_over}.")


def _documents(texts: Texts, file: str) -> Iterator[Document]:
    for where, text in texts:
        if isinstance(text, Exchange):
            yield Document(where, text.parts, file=file, exchange=text)
        else:
            yield Document(where, [text], file=file)


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:NAMES_SHOWN]) + ", ..." * (len(names) > NAMES_SHOWN)


def _showing_progress(
    blocks: Iterable[bytes], file: IO[bytes], bar: console.Progress, done: int
) -> Iterator[bytes]:
    for block in blocks:
        if file.seekable():
            bar.advance(done + file.tell() - bar.done)
        yield block
