"""Arguments that several commands share."""

import argparse
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from txl_dist import console
from txl_dist.text import check_encoding

if TYPE_CHECKING:
    from txl_dist.data.sources import Sources


def whole_number(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isascii() and text.isdigit() and least <= int(text) < 2**63):
            raise argparse.ArgumentTypeError(f"'{text}' is not a whole number from {least} up")
        return int(text)

    return parse


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "settings",
        nargs="*",
        metavar="[CONFIG] key=value",
        help="a preset's name or a YAML file (default: demo), then keys to override",
    )


def split_config(settings: list[str]) -> tuple[str | None, list[str]]:
    if settings and ("=" not in settings[0] or _is_yaml_path(settings[0])):
        return settings[0], settings[1:]
    return None, settings


def _is_yaml_path(text: str) -> bool:
    return "/" in text.partition("=")[0] and text.endswith((".yaml", ".yml"))


def add_local_rank(parser: argparse.ArgumentParser) -> None:
    """The deepspeed launcher adds this flag. The environment says the same."""
    parser.add_argument("--local_rank", "--local-rank", type=int, help=argparse.SUPPRESS)


def add_reading(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--encoding",
        type=_encoding,
        metavar="NAME",
        help="for text that is not UTF-8 and has no BOM",
    )
    parser.add_argument("--text-field", metavar="NAME", help="in JSON Lines or a WebDataset")


def sources_for(path: str, args: argparse.Namespace) -> "Sources":
    from txl_dist.data.finding import find_files
    from txl_dist.data.sources import Sources

    return Sources(find_files([path]), args.encoding, args.text_field)


def _encoding(name: str) -> str:
    check_encoding(name)
    return name


def add_out(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier result in DIR")


def print_json(values: dict[str, Any]) -> None:
    """One object on one line. JSON has no infinity or NaN, so those become null."""
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in values.items()
    }
    console.result(json.dumps(finite))
