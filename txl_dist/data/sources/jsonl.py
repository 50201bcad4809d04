"""Takes the text out of JSON records."""

import json
from collections.abc import Iterable, Iterator

from txl_dist.errors import UserError

LONGEST_RECORD = 1 << 28  # characters in one line of JSON Lines


def texts_of_lines(blocks: Iterable[str], name: str, field: str) -> Iterator[tuple[str, bytes]]:
    """Each record's place, for messages, and its text."""
    for number, line in enumerate(_lines(blocks, name), start=1):
        if line.strip():
            where = f"{name}, line {number:,}"
            found = text_fields(line.removeprefix("\ufeff"), where)
            if field not in found:
                raise UserError(
                    f"{where} has no text in a field '{field}'. Those with text are "
                    f"{list(found)[:9]}: name one with --text-field, or fix the record."
                )
            yield where, as_utf8(found[field], where)


def text_fields(record: str | bytes, where: str) -> dict[str, str]:
    try:
        content = json.loads(record)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{where} is not one valid JSON object: {error}.") from None
    fields = content.items() if isinstance(content, dict) else ()
    return {key: value for key, value in fields if isinstance(value, str)}


def as_utf8(value: str, where: str) -> bytes:
    try:
        return value.encode()
    except UnicodeEncodeError:
        raise UserError(f"{where} holds half of a surrogate pair. Fix the record.") from None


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
