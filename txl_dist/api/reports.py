"""Writes a result's table and its plots into a folder."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from txl_dist import files


def report_folder(out: str | Path) -> Path:
    """Makes the folder. Call it before the work, so that a wrong path wastes none."""
    (folder := files.output_path(out)).mkdir(parents=True, exist_ok=True)
    return folder


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(name for row in rows for name in row)))
    writer.writeheader()
    writer.writerows({name: _as_text(value) for name, value in row.items()} for row in rows)
    files.replace_text(path, text.getvalue())


def _as_text(value: Any) -> Any:
    """A spreadsheet would take a text that begins with one of these for a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value
