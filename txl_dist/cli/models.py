"""The arguments that name a trained model and a text for it, and how they are opened."""

import argparse
from typing import TYPE_CHECKING, Any

from txl_dist.cli.arguments import add_reading, sources_for
from txl_dist.config.load import FIELDS, parse_overrides
from txl_dist.errors import UserError

if TYPE_CHECKING:
    from txl_dist.cluster.group import Group
    from txl_dist.data.corpus import Tokens
    from txl_dist.inference.language_model import LanguageModel


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a run folder, a checkpoint or an export")
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="eval.key=value", help="see docs/config.md"
    )
    parser.add_argument(
        "--best", action="store_true", help="a run's best checkpoint instead of its newest"
    )


def add_text(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--split", choices=["valid", "test"], help="default: valid")
    parser.add_argument("--data", metavar="DIR", help="a corpus other than the one trained on")
    parser.add_argument("--text", metavar="FILE", help="this file instead of a split")
    add_reading(parser)


def open_language_model(
    path: str, overrides: list[str], group: "Group", best: bool = False
) -> "LanguageModel":
    from txl_dist.checkpoint.store import open_model
    from txl_dist.inference.language_model import from_saved

    changes = parse_overrides(overrides)
    for key in changes.keys() & FIELDS.keys() - {"model.attention"}:
        if not key.startswith("eval."):
            raise UserError(f"{key} cannot change in a trained model. Only eval keys apply.")
    return from_saved(open_model(path, group, best=best), changes, group)


def open_text(
    args: argparse.Namespace, model: "LanguageModel", model_path: str
) -> tuple["Tokens", dict[str, Any]]:
    """The tokens that the arguments of `add_text` name, and what to report of them."""
    from txl_dist.data.corpus import MissingCorpusError
    from txl_dist.data.locate import open_corpus
    from txl_dist.data.tokenize import tokenize_sources

    if args.text is not None and (args.split or args.data):
        raise UserError("--text replaces --split and --data. Give one or the other.")
    if args.text is not None:
        return tokenize_sources(sources_for(args.text, args), model.tokenizer), {"text": args.text}
    path, split = args.data or model.config.data.path, args.split or "valid"
    if path is None:
        raise UserError("This model names no corpus. Give --data DIR or --text FILE.")
    try:
        corpus = open_corpus(model.config.data.model_copy(update={"path": path}))
    except MissingCorpusError:
        raise UserError(f"There is no corpus at {path}. Give --data DIR or --text FILE.") from None
    if corpus.tokenizer.fingerprint != model.tokenizer.fingerprint:
        raise UserError(
            f"{path} and the model have different vocabularies. "
            f"Prepare the text with: txl prepare ... --vocab {model_path}"
        )
    about = {"data": path, "split": split}
    about |= {"dataset" if key == "name" else key: value for key, value in corpus.dataset.items()}
    if "words" in about:
        about["words"] = corpus.dataset["words"][split]
    return corpus.split(split), about
