"""Arguments that several commands share."""

import argparse
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from txl_dist import console, files
from txl_dist.config.load import FIELDS, as_whole_number, parse_overrides
from txl_dist.errors import UserError

if TYPE_CHECKING:
    from txl_dist.cluster.group import Group
    from txl_dist.inference.language_model import LanguageModel

READING = ("encoding", "text_field", "prompt_field", "skip_bad_records", "raw")  # `add_reading`
TEXT = (*READING, "split", "data", "text")  # and of `add_text`


def whole_number(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        digits = str(as_whole_number(text))
        if not (re.fullmatch("[0-9]{1,19}", digits) and least <= int(digits) < 2**63):
            raise argparse.ArgumentTypeError(f"'{text}' is not a whole number from {least} up")
        return int(digits)

    return parse


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "settings",
        nargs="*",
        metavar="CONFIG | key=value",
        help="a preset's name, a YAML file or a run folder (default: demo), and then any keys to "
        "override, such as train.steps=100",
    )
    add_trust_code(parser)


def add_trust_code(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--trust-code",
        action="store_true",
        help="allow a stored model or run to import the custom layer or optimizer that it names",
    )


def split_config(settings: list[str]) -> tuple[str | None, list[str]]:
    if settings and ("=" not in settings[0] or _is_config_path(settings[0])):
        return settings[0], settings[1:]
    return None, settings


def _is_config_path(text: str) -> bool:
    is_config = text.endswith((".yaml", ".yml")) or Path(text, "config.yaml").is_file()
    return "/" in text.partition("=")[0] and is_config


def add_local_rank(parser: argparse.ArgumentParser) -> None:
    """Accepts the flag that the deepspeed launcher adds. The rank is read from the environment."""
    parser.add_argument("--local_rank", "--local-rank", type=int, help=argparse.SUPPRESS)


def add_reading(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--encoding",
        metavar="NAME",
        help="the encoding of text that is not UTF-8, such as utf-16 or cp1252",
    )
    parser.add_argument(
        "--text-field",
        action="append",
        metavar="NAME",
        help="the field or column that holds the text in JSON, Parquet, CSV or a WebDataset "
        "(default: text); doc.text names a nested field; repeat it to join several",
    )
    parser.add_argument(
        "--prompt-field",
        action="append",
        metavar="NAME",
        help="a field that comes before the text, which the model reads but is neither trained nor "
        "scored on",
    )
    parser.add_argument(
        "--skip-bad-records",
        action="store_true",
        help="skip and count malformed records and sound files, instead of stopping at the first",
    )
    parser.add_argument(
        "--raw", action="store_true", help="read JSON, tables and binary files as plain text"
    )


def given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """The options that have a value, as keywords for a function: those of `names`, or all."""
    return {name: vars(args)[name] for name in names or vars(args) if vars(args)[name] is not None}


def add_out(parser: argparse.ArgumentParser, required: bool = True) -> None:
    parser.add_argument(
        "--out",
        type=files.output_path,
        required=required,
        metavar="DIR",
        help="the folder to create",
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace an earlier result in that folder"
    )


def check_out_file(path: Path, source: str | None) -> None:
    """Refuses, before the work is done, a file that cannot or must not be written."""
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise UserError(f"--out needs a file in a folder that exists, and {path} is not one.")
    if source and path.resolve() == Path(source).resolve():
        raise UserError(f"--out would overwrite the input, {source}. Choose another.")


def print_json(values: Any) -> None:
    """One object on one line. JSON has no infinity or NaN, so those become null."""
    console.result(json.dumps(json.loads(json.dumps(values), parse_constant=lambda _: None)))


def add_model_path(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a run folder, a checkpoint, or an exported or imported model",
    )


def add_model(parser: argparse.ArgumentParser) -> None:
    add_model_path(parser)
    parser.add_argument(
        "overrides",
        nargs="*",
        default=[],
        metavar="eval.key=value",
        help="evaluation settings to change, such as eval.mem_len=256",
    )
    add_model_options(parser)


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--best",
        action="store_true",
        help="use the run's checkpoint with the lowest validation loss, instead of its newest",
    )
    add_trust_code(parser)


def add_text(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--split",
        choices=["valid", "test"],
        help="the split of the corpus to read (default: valid)",
    )
    parser.add_argument(
        "--data",
        metavar="DIR",
        help="read this prepared corpus, instead of the one that the model was trained on",
    )
    parser.add_argument(
        "--text", metavar="FILE", help="read this file, instead of a prepared corpus"
    )
    add_reading(parser)


def open_language_model(
    path: str, overrides: list[str], args: argparse.Namespace, group: "Group | None" = None
) -> "LanguageModel":
    from txl_dist.checkpoint.store import open_model
    from txl_dist.cluster.group import Group
    from txl_dist.inference.loading import from_saved

    changes = parse_overrides(overrides)
    for key in changes.keys() & FIELDS.keys() - {"model.attention", "model.sink_len"}:
        if not key.startswith("eval."):
            raise UserError(f"{key} cannot change in a trained model. Only eval keys apply.")
    group = group or Group()
    return from_saved(open_model(path, group, best=args.best), changes, group, args.trust_code)
