"""Reads the rows of CSV and TSV files, as spreadsheets save them and as scripts write them."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from txl_dist.console import log
from txl_dist.errors import UserError, one_line

DELIMITERS = "\t;,|"
NO_DELIMITER = "\x1f"  # for one column, whose cells may hold any of those without quotes
LINES_ABOVE_HEADER = 20  # a title and notes
LONGEST_CELL = 1 << 28
BLOCK_BYTES = 1 << 20


class Header(NamedTuple):
    """The line that names the columns."""

    line: int  # its last, counted from 1
    text: str  # all up to its end
    delimiter: str
    names: list[str]  # see `column_name`


class Row(NamedTuple):
    """The cells that were asked for, or else what is wrong with the row."""

    cells: Sequence[str] = ()
    problem: str = ""


def column_name(text: str) -> str:
    return text.strip().casefold()


def has_columns(path: Path, columns: Sequence[str]) -> bool:
    return any(set(map(column_name, columns)) <= set(own.names) for own in _possible_headers(path))


def rows_of(path: Path, name: str, columns: Sequence[str]) -> Iterator[Row]:
    """The cells of some columns. `path` holds the table in UTF-8, with `\\n` line ends."""
    import pyarrow as pa
    from pyarrow import csv as arrow_csv

    csv.field_size_limit(LONGEST_CELL)
    header = _find_header(path, name, columns)
    is_quoted, longest = _check_quoting(path, name, header)
    wanted = [str(header.names.index(column_name(column))) for column in columns]
    problems = []

    def note(row: arrow_csv.InvalidRow) -> str:
        if row.text.strip(f" {DELIMITERS}"):
            problems.append(
                f"{name}, row {header.line + row.number:,} has {row.actual_columns} cell(s), but "
                f"the header has {row.expected_columns}: {row.text[:40]!r}."
            )
        return "skip"

    reading = arrow_csv.ReadOptions(
        use_threads=False,
        block_size=min(max(BLOCK_BYTES, 2 * longest), 2**31 - 1),
        column_names=list(map(str, range(len(header.names)))),  # the file's may repeat
    )
    parsing = arrow_csv.ParseOptions(
        delimiter=header.delimiter,
        quote_char='"' if is_quoted else False,
        newlines_in_values=is_quoted,
        invalid_row_handler=note,
    )
    as_text = arrow_csv.ConvertOptions(
        include_columns=wanted, column_types=dict.fromkeys(wanted, pa.string())
    )
    try:
        with pa.OSFile(bytes(path)) as file:
            file.seek(len(header.text.encode()))
            for batch in arrow_csv.open_csv(file, reading, parsing, as_text) if longest else ():
                yield from (Row(problem=problem) for problem in problems)
                problems.clear()
                yield from map(Row, zip(*(own.to_pylist() for own in batch.columns), strict=True))
    except pa.ArrowException as error:
        raise UserError(f"{name} is not a valid table ({one_line(error)}).") from None
    yield from (Row(problem=problem) for problem in problems)


def _find_header(path: Path, name: str, columns: Sequence[str]) -> Header:
    """The first row that names all the columns. The delimiter is the one that splits it so."""
    wanted = set(map(column_name, columns))
    candidates = _possible_headers(path)
    header = next((own for own in candidates if wanted <= set(own.names)), None)
    if header is None:
        names = max((own.names for own in candidates), key=len, default=[])
        raise UserError(
            f"{name} is a table with no column {' and '.join(map(repr, columns))}. It has "
            f"{[cell[:30] for cell in names[:9]]}. Name the column with --text-field, or pass "
            "--raw to read the file as it is."
        )
    if twice := next((column for column in wanted if header.names.count(column) > 1), None):
        raise UserError(f"{name} has two columns named '{twice}'. Rename one.")
    return header


def _possible_headers(path: Path) -> list[Header]:
    with path.open(encoding="utf-8") as file:
        lines = list(islice(file, LINES_ABOVE_HEADER + 1))
    found = (own for mark in (NO_DELIMITER, *DELIMITERS) for own in _widest_rows(lines, mark))
    return sorted(found, key=lambda own: own.line)


def _widest_rows(lines: list[str], delimiter: str) -> Iterator[Header]:
    """The rows that could be the header: those that fill more cells than any above, as a title."""
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    widest = 0
    for row in rows:
        names = list(map(column_name, row))
        if (filled := sum(map(bool, names))) > widest:
            widest = filled
            yield Header(rows.line_num, "".join(lines[: rows.line_num]), delimiter, names)


def _check_quoting(path: Path, name: str, header: Header) -> tuple[bool, int]:
    """Whether quotes enclose cells, and a bound on a row's bytes.

    pyarrow takes any quote on trust, so a stray one would silently swallow the rows after it.
    """
    is_tabbed = header.delimiter == "\t" or re.search(r"\.tsv\b", name, re.IGNORECASE)
    is_spaced = f"{header.delimiter} " in header.text
    longest = 0
    line = header.line + 1
    with path.open(encoding="utf-8") as file:
        rows = csv.reader(islice(file, header.line, None), delimiter=header.delimiter, strict=True)
        try:
            for row in rows:
                if is_spaced and any(cell.startswith(' "') for cell in row):
                    raise UserError(
                        f"{name}, line {line:,} has a space before a cell's opening quote. "
                        "Save the table without spaces after its delimiters."
                    )
                if is_tabbed and _is_several_rows(row, len(header.names)):
                    break
                longest = max(longest, 4 * sum(len(cell) + 1 for cell in row))
                line = header.line + rows.line_num + 1
            else:
                return True, longest
        except csv.Error as error:
            if not (is_tabbed and "expected after" in str(error)):
                raise UserError(
                    f"{name} is cut short or damaged: the row at line {line:,} opens a quote "
                    f'that does not end its cell ({error}). Within quotes, a quote is written "".'
                ) from None
        # Scripts write tab-separated text as it is, quotes and all.
        log.warning(f"{name}: all quotes are read as text, since line {line:,}'s enclose no cell.")
        file.seek(0)
        return False, 4 * max(map(len, file))


def _is_several_rows(cells: list[str], columns: int) -> bool:
    """Whether two stray quotes have joined lines that are each a whole row."""
    lines = "\t".join(cells).split("\n")
    return len(lines) > 1 and columns > 1 and all(own.count("\t") == columns - 1 for own in lines)
