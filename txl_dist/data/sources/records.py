"""Takes the text out of records: JSON Lines, JSON arrays, and the rows of Parquet and CSV files."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import ijson

from txl_dist.data.sources import tables
from txl_dist.data.sources.exchanges import Exchange, Template, exchanges_of, is_chat
from txl_dist.errors import UserError, one_line

LONGEST_RECORD = 1 << 28  # characters in one line of JSON Lines
ROWS_AT_ONCE = 256

DEEPEST_PATH = 4  # in a message's list of the fields that have text
_SKIP_OR_RAW = "--skip-bad-records passes over such records, and --raw reads files as they are."
_NOT_UNICODE = "holds half of a surrogate pair, or bytes that do not decode."

Texts = Iterator[tuple[str, bytes | Exchange]]  # each record's place, for messages, and its text


class Fields(NamedTuple):
    """Where a record has its text, and any prompt before that. Several give a line each."""

    text: Sequence[str]
    prompt: Sequence[str] = ()

    @property
    def names(self) -> list[str]:
        return [*self.prompt, *self.text]

    @classmethod
    def to_try(cls, text: Sequence[str] | None, prompt: Sequence[str] | None) -> list["Fields"]:
        """Those that the user names, or else the usual ones."""
        if text:
            return [cls(text, prompt or ())]
        if prompt:
            return [cls(["completion"], prompt), cls(["text"], prompt)]
        return [cls(["text"]), cls(["messages"]), cls(["completion"], ["prompt"])]


@dataclass
class RecordReader:
    """Takes the first of `choices` that a record has. With `skips`, it counts bad records."""

    choices: Sequence[Fields]
    template: Template | None = None
    skips: bool = False
    skipped: int = 0
    first_problem: str = ""

    def json_lines(self, blocks: Iterable[str], name: str) -> Texts:
        for number, line in enumerate(_lines(blocks, name), start=1):
            if line.strip():
                where = f"{name}, line {number:,}"
                try:
                    record = json.loads(line.removeprefix("\ufeff"))
                except (ValueError, RecursionError) as error:
                    self.bad(f"{where} is not one valid JSON object: {error}.")
                else:
                    yield from self._text_of(record, where)

    def json_values(self, blocks: Iterable[str], name: str, in_array: bool) -> Texts:
        """An array's records or strings, or else records that each take several lines."""
        stream = ijson.from_iter(block.encode(errors="surrogatepass") for block in blocks)
        # The C backend would silently replace half of a surrogate pair.
        parser = ijson.get_backend("python")
        records = parser.items(stream, "item" if in_array else "", multiple_values=True)
        number = 0
        try:
            for number, record in enumerate(records, start=1):
                record = {self.choices[0].text[0]: record} if isinstance(record, str) else record
                yield from self._text_of(record, f"{name}, record {number:,}")
        except (ijson.JSONError, ValueError) as error:
            raise UserError(
                f"{name} is not valid JSON after record {number:,} ({one_line(error)}). Fix it: "
                "only in JSON Lines can such a record be skipped."
            ) from None

    def json_object(self, content: bytes, name: str) -> Texts:
        """A WebDataset's member, which may hold only metadata."""
        try:
            record = json.loads(content)
        except (ValueError, RecursionError) as error:
            self.bad(f"{name} is not one valid JSON object: {error}.")
        else:
            if self.has_text(record):
                yield from self._text_of(record, name)

    def table(self, path: Path, name: str) -> Texts:
        names = self._choose(lambda names: tables.has_columns(path, names)).names
        for number, row in enumerate(tables.rows_of(path, name, names), start=1):
            if row.problem:
                self.bad(row.problem)
            elif any(map(str.strip, row.cells)):
                record = dict(zip(names, row.cells, strict=True))
                yield from self._text_of(record, f"{name}, record {number:,}")

    def parquet(self, path: Path, name: str) -> Texts:
        import pyarrow as pa
        from pyarrow import parquet

        try:
            with path.open("rb") as source:  # given a name, pyarrow could take it for a URL
                file = parquet.ParquetFile(
                    source, pre_buffer=False, buffer_size=1 << 20, page_checksum_verification=True
                )
                with_text = _parquet_paths(pa.struct(file.schema_arrow))
                readable = {*with_text, *(own.removesuffix(".role") for own in with_text)}
                fields = self._choose(readable.issuperset).names
                if absent := [field for field in fields if field not in readable]:
                    raise UserError(f"{name} {_no_text('column', absent[0], with_text)}")
                fields += ["tools"] * any(f"{field}.role" in with_text for field in fields)
                roots = [
                    f"{column}."
                    for column in file.schema_arrow.names
                    if any(f"{field}.".startswith(f"{column}.") for field in fields)
                ]
                # Only their strings, since another type's value may not convert to Python.
                strings = (own.path for own in file.schema if own.physical_type == "BYTE_ARRAY")
                columns = [own for own in strings if f"{own}.".startswith(tuple(roots))]
                batches = file.iter_batches(ROWS_AT_ONCE, columns=columns, use_threads=False)
                rows = (row for batch in batches for row in _parquet_rows(batch))
                for number, row in enumerate(rows, start=1):
                    if row is None:
                        self.bad(f"{name}, row {number:,} {_NOT_UNICODE}")
                    else:
                        yield from self._text_of(row, f"{name}, row {number:,}")
        except (pa.ArrowException, OSError) as error:
            raise UserError(f"{name} is damaged, or is not Parquet ({one_line(error)}).") from None

    def has_text(self, record: object) -> bool:
        return any(_has_fields(record, own.names) for own in self.choices)

    def _choose(self, is_there: Callable[[list[str]], bool]) -> Fields:
        return next((own for own in self.choices if is_there(own.names)), self.choices[0])

    def _text_of(self, record: Any, where: str) -> Texts:
        keys = record.keys() if isinstance(record, dict) else set()
        fields = self._choose(lambda names: keys >= set(names))
        if keys and all(is_chat(record.get(name)) for name in fields.names):
            yield from self._chat(record, fields, where)
            return
        parts = []
        for names in filter(None, (fields.prompt, fields.text)):
            if (part := self._joined(record, names, where)) is None:
                return
            parts.append(part)
        if fields.prompt and not parts[1].strip():
            self.bad(f"{where} has a prompt, but its '{fields.text[0]}' is empty.")
        else:
            yield where, Exchange(parts) if fields.prompt else parts[0]

    def _chat(self, record: dict[str, Any], fields: Fields, where: str) -> Texts:
        if self.template is None:
            raise UserError(
                f"{where} holds a chat, which needs a tokenizer with a chat template. Give a chat "
                f"model as --vocab, or read it as plain text: --text-field {fields.text[0]}.content"
            )
        messages = [message for name in fields.names for message in record[name]]
        first = sum(len(record[name]) for name in fields.prompt)
        try:
            tools = record.get("tools") or None  # which Parquet holds as JSON
            tools = json.loads(tools) if isinstance(tools, str) else tools
            exchanges = exchanges_of(messages, partial(self.template, tools=tools), first)
        except UnicodeError:
            self.bad(f"{where} {_NOT_UNICODE}")
        except json.JSONDecodeError:
            self.bad(f"{where} has 'tools' that are not JSON.")
        except ValueError as error:
            self.bad(f"{where} {error}.")
        else:
            if any(b"\0" in part for own in exchanges for part in own.parts):
                self.bad(f"{where} holds a NUL character.")
            else:
                yield from ((where, exchange) for exchange in exchanges)

    def _joined(self, record: object, names: Sequence[str], where: str) -> bytes | None:
        """The text of some fields, or None if the record is bad."""
        parts: list[str | bytes] = []
        for field in names:
            if (strings := _strings_at(record, field)) is None:
                is_null = isinstance(record, dict) and record.get(field, "") is None
                problem = _no_text("field", field, _json_paths(record))
                self.bad(f"{where} is null in '{field}'." if is_null else f"{where} {problem}")
                return None
            parts += filter(None, strings)
        try:
            text = b"\n".join(part.encode() if isinstance(part, str) else part for part in parts)
            if not (self.skips and "\0" in text.decode()):
                return text
            self.bad(f"{where} holds a NUL character.")
        except UnicodeError:
            self.bad(f"{where} {_NOT_UNICODE}")
        return None

    def bad(self, problem: str, advice: str = _SKIP_OR_RAW) -> None:
        """Refuses a record, or with `skips` counts it."""
        if not self.skips:
            raise UserError(f"{problem} {advice}")
        self.skipped += 1
        self.first_problem = self.first_problem or problem


def _has_fields(record: object, names: Sequence[str]) -> bool:
    return all(
        _strings_at(record, name) is not None
        or (isinstance(record, dict) and is_chat(record.get(name)))
        for name in names
    )


def _strings_at(value: object, path: str) -> list[str | bytes] | None:
    """The strings at a dotted path, which goes into every item of a list. None if it has others."""
    if isinstance(value, list):
        each = [_strings_at(item, path) for item in value if item is not None]
        return None if None in each else [text for own in each for text in own or ()]
    if not path:
        return [value] if isinstance(value, str | bytes) else None
    if not isinstance(value, dict):
        return None
    key, _, rest = (path, "", "") if path in value else path.partition(".")
    return _strings_at(value.get(key), rest)


def _json_paths(value: object, path: tuple[str, ...] = ()) -> list[str]:
    """The dotted paths that lead to text."""
    if isinstance(value, list) and value and not isinstance(value[0], list):
        return _json_paths(value[0], path)
    if isinstance(value, dict) and len(path) < DEEPEST_PATH:
        return [found for key in value for found in _json_paths(value[key], (*path, key))]
    return [".".join(path)] if path and isinstance(value, str) else []


def _parquet_paths(kind: Any, path: tuple[str, ...] = ()) -> list[str]:
    """The same for an Arrow type."""
    if hasattr(kind, "value_type"):  # a list, or dictionary-encoded values
        return _parquet_paths(kind.value_type, path)
    if str(kind).startswith("struct"):
        return [found for own in kind for found in _parquet_paths(own.type, (*path, own.name))]
    return [".".join(path)] if re.fullmatch(r"(large_)?(string|binary)(_view)?", str(kind)) else []


def _parquet_rows(batch: Any) -> list[dict[str, Any] | None]:
    """Each row's values, or None if it has a string that does not decode."""
    try:
        return batch.to_pylist()
    except UnicodeDecodeError:
        singly = (_parquet_rows(batch.slice(number, 1)) for number in range(len(batch)))
        return [None] if len(batch) == 1 else [row for (row,) in singly]


def _no_text(noun: str, field: str, with_text: Sequence[str]) -> str:
    if within := [path for path in with_text if path.startswith(f"{field}.")]:
        return f"has nested fields in '{field}'. Name one with --text-field: {within[:9]}."
    return (
        f"has no text in a {noun} '{field}'. Those with text are {with_text[:9]}: "
        "name one with --text-field."
    )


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
