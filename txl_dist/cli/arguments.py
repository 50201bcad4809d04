"""Arguments that several commands share."""

import argparse
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from txl_dist import console, files
from txl_dist.config import DataConfig
from txl_dist.config.load import FIELDS, as_whole_number, parse_overrides
from txl_dist.errors import UserError
from txl_dist.urls import public_url

if TYPE_CHECKING:
    from txl_dist.cluster.group import Group
    from txl_dist.data.corpus import Corpus, Tokens
    from txl_dist.inference.language_model import LanguageModel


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
        metavar="[CONFIG] key=value",
        help="a preset, a YAML file or a run folder (default: demo), then keys to override",
    )
    add_trust_code(parser)


def add_trust_code(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--trust-code",
        action="store_true",
        help="import the layer or optimizer that a stored model or run names",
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
        type=_encoding,
        metavar="NAME",
        help="for text that is not UTF-8",
    )
    parser.add_argument(
        "--text-field",
        action="append",
        metavar="NAME",
        help="in JSON, Parquet, CSV or a WebDataset; a path such as doc.text; repeatable",
    )
    parser.add_argument(
        "--skip-bad-records", action="store_true", help="count bad records and clips, and go on"
    )
    parser.add_argument(
        "--raw", action="store_true", help="read JSON and binary files as they are, as text"
    )


def reading_options(args: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `add_reading`, as `Sources` takes them."""
    if args.raw and (args.text_field or args.skip_bad_records):
        raise UserError(
            "--raw reads no records, so --text-field and --skip-bad-records do not apply."
        )
    return {key: vars(args)[key] for key in ("encoding", "text_field", "skip_bad_records", "raw")}


def read_tokens(path: str, args: argparse.Namespace, model: "LanguageModel") -> "Tokens":
    from txl_dist.data.prepare.tokenize import sources_of, tokenize_sources

    return tokenize_sources(
        sources_of(path, model.tokenizer, **reading_options(args)), model.tokenizer
    )


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, UnicodeError):
        raise UserError(f"There is no text encoding '{name}'. Try utf-8 or cp1252.") from None
    return name


def add_out(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=files.output_path, required=True, metavar="DIR")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier result in DIR")


def check_out_file(path: Path, source: str | None) -> None:
    """Refuses, before the work is done, a file that cannot or must not be written."""
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise UserError(f"--out needs a file in a folder that exists, and {path} is not one.")
    if source and path.resolve() == Path(source).resolve():
        raise UserError(f"--out would overwrite the input, {source}. Choose another.")


def print_json(values: Any) -> None:
    """One object on one line. JSON has no infinity or NaN, so those become null."""
    console.result(json.dumps(json.loads(json.dumps(values), parse_constant=lambda _: None)))


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a run folder, a checkpoint or an export")
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="eval.key=value", help="see docs/config.md"
    )
    add_model_options(parser)


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--best", action="store_true", help="a run's best checkpoint instead of its newest"
    )
    add_trust_code(parser)


def add_text(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--split", choices=["valid", "test"], help="default: valid")
    parser.add_argument("--data", metavar="DIR", help="a corpus other than the one trained on")
    parser.add_argument("--text", metavar="FILE", help="this file instead of a split")
    add_reading(parser)


def open_language_model(
    path: str, overrides: list[str], group: "Group", args: argparse.Namespace
) -> "LanguageModel":
    from txl_dist.checkpoint.store import open_model
    from txl_dist.inference.language_model import from_saved

    changes = parse_overrides(overrides)
    for key in changes.keys() & FIELDS.keys() - {"model.attention"}:
        if not key.startswith("eval."):
            raise UserError(f"{key} cannot change in a trained model. Only eval keys apply.")
    return from_saved(open_model(path, group, best=args.best), changes, group, args.trust_code)


def open_text(
    args: argparse.Namespace, model: "LanguageModel", model_path: str
) -> tuple["Tokens", dict[str, Any]]:
    """The tokens that the arguments of `add_text` name, and what to report of them."""
    if args.text is not None and (args.split or args.data):
        raise UserError("--text replaces --split and --data. Give one or the other.")
    if args.text is not None:
        return read_tokens(args.text, args, model), {"text": args.text}
    if not (args.data or model.config.data.path):
        raise UserError("This model names no single corpus. Give --data DIR or --text FILE.")
    if args.data:
        corpus = _open_data(model.config.data.model_copy(update={"path": args.data, "mix": None}))
    else:
        (corpus,) = own_corpora(model)
    if corpus.tokenizer.fingerprint != model.tokenizer.fingerprint:
        raise UserError(
            f"{corpus.location} and the model have different vocabularies. "
            f"Prepare the text with: txl prepare ... --vocab {model_path}"
        )
    text, about = open_split(corpus, args.split)
    return text, about | {"data": public_url(args.data or model.config.data.paths[0])}


def own_corpora(model: "LanguageModel") -> list["Corpus"]:
    """What the model was trained on. With other splits, its training text could be scored."""
    from txl_dist.checkpoint.format import UNRECORDED
    from txl_dist.data.locate import BUILTIN
    from txl_dist.data.mixture import parts_of

    data = model.config.data
    lanes = model.config.train.batch_size
    whole = _open_data(data, lanes)
    corpora = [part.corpus for part in parts_of(whole, lanes)]
    has_changed = model.corpus_fingerprint not in (None, whole.fingerprint)
    if model.corpus_fingerprint == UNRECORDED:  # a corpus of a later version cannot be its own
        is_fixed = data.path == BUILTIN or whole.dataset
        has_changed = not is_fixed and any(own.manifest["version"] >= 3 for own in corpora)
    if has_changed:
        raise UserError(
            f"The corpus at {', '.join(data.paths)} is not the one that the model was trained on, "
            "so the model may have seen its held-out text. To score it all the same, give --data."
        )
    return corpora


def open_split(corpus: "Corpus", split: str | None) -> tuple["Tokens", dict[str, Any]]:
    split = split or "valid"
    about = {"data": public_url(corpus.location), "split": split}
    about |= {"dataset" if key == "name" else key: value for key, value in corpus.dataset.items()}
    if "words" in about:
        about["words"] = corpus.dataset["words"][split]
    return corpus.split(split), about


def _open_data(data: DataConfig, lanes: int = 1) -> "Corpus":
    from txl_dist.data.corpus import MissingCorpusError
    from txl_dist.data.locate import open_data

    try:
        return open_data(data, lanes)
    except MissingCorpusError:
        raise UserError(
            f"There is no corpus at {' or '.join(data.paths)}. Give --data DIR or --text FILE."
        ) from None
