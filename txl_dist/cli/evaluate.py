"""Score a model on a split of a corpus, or on any text.

The first token is context, and every other is scored once. Under a launcher, the ranks share
the eval.lanes pieces of the text, and the result stays the same.
"""

import argparse
import json
from typing import Any

import txl_dist
from txl_dist import console, files
from txl_dist.api.reading import Reading
from txl_dist.cli.arguments import (
    READING,
    TEXT,
    add_local_rank,
    add_model,
    add_text,
    given,
    open_language_model,
    print_json,
)
from txl_dist.cli.ranks import ranks
from txl_dist.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_text(parser)
    parser.add_argument(
        "--lines", action="store_true", help="score each line of --text alone; prints JSON Lines"
    )
    parser.add_argument(
        "--per-token",
        type=files.output_path,
        metavar="FILE",
        help="write each token's loss, as JSON Lines",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_local_rank(parser)


def run(args: argparse.Namespace) -> None:
    if args.lines and (args.per_token or not args.text):
        raise UserError("--lines needs --text, and does not go with --per-token.")
    with ranks() as group:
        model = open_language_model(args.model, args.overrides, args, group)
        if args.lines:
            from txl_dist.api.evaluate import evaluate_lines

            for line in evaluate_lines(model, args.text, Reading(**given(args, *READING)), group):
                print_json(line)
        else:
            _show(txl_dist.evaluate(model, group=group, **given(args, "per_token", *TEXT)), args)


def _show(report: dict[str, Any], args: argparse.Namespace) -> None:
    if args.json:
        print_json(report)
        return
    corpora = report.pop("corpora", [])
    blocks = (
        "\n".join(f"{k:<18}{_readable(v)}" for k, v in own.items()) for own in (report, *corpora)
    )
    console.result("\n\n".join(blocks))


def _readable(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.4f}" if value < 1000 else f"{value:,.0f}"
    if type(value) is int:
        return f"{value:,}"
    return value if isinstance(value, str) else json.dumps(value)
