"""Score a model on a split of a corpus, or on any text.

Every token but the first is scored once. A list of lengths, such as eval.mem_len=0,64,256, scores
the text at each of them. Under a launcher, set eval.lanes to at least the number of ranks, so that
they can share the work. The score stays the same.
"""

import argparse
import json
import re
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
        "--lines",
        action="store_true",
        help="score each line of --text on its own, and print the scores as JSON Lines",
    )
    parser.add_argument(
        "--per-token",
        type=files.output_path,
        metavar="FILE",
        help="write each token's loss to this file, as JSON Lines",
    )
    parser.add_argument(
        "--by-position",
        action="store_true",
        help="also give the mean loss by how far a token lies into its document",
    )
    parser.add_argument(
        "--out",
        type=files.output_path,
        metavar="DIR",
        help="with --by-position or a list of lengths, the folder for the tables and plots",
    )
    parser.add_argument("--json", action="store_true", help="print each score as a JSON object")
    add_local_rank(parser)


def run(args: argparse.Namespace) -> None:
    lists = {word: own for word in args.overrides if (own := _listed_lengths(word))}
    if args.lines and (args.per_token or args.by_position or args.out or lists or not args.text):
        raise UserError("--lines needs --text, and goes with no other kind of result.")
    if len(lists) > 1 or (lists and args.per_token):
        raise UserError("Only one key can have a list of lengths, and not with --per-token.")
    with ranks() as group:
        overrides = [word for word in args.overrides if word not in lists]
        model = open_language_model(args.model, overrides, args, group)
        options = given(args, "per_token", "by_position", "out", *TEXT)
        if args.lines:
            from txl_dist.api.evaluate import evaluate_lines

            for line in evaluate_lines(model, args.text, Reading(**given(args, *READING)), group):
                print_json(line)
        elif lists:
            ((key, lengths),) = lists.values()
            _show_sweep(key, txl_dist.sweep(model, key, lengths, group=group, **options), args)
        else:
            _show(txl_dist.evaluate(model, group=group, **options), args)
        if args.out and not args.json:
            console.result(f"The tables and their plots are in {args.out}")


def _listed_lengths(override: str) -> tuple[Any, list[int]] | None:
    """The key and its lengths, if it has several. `4,000` is one, as its leading zero shows."""
    key, _, value = override.partition("=")
    items = [item.strip() for item in value.strip("[] ").split(",")]
    is_list = len(items) > 1 and all(re.fullmatch("0|[1-9][0-9]{0,17}", item) for item in items)
    if is_list and key in ("eval.mem_len", "eval.cmem_len", "eval.tgt_len"):
        return key.removeprefix("eval."), list(map(int, items))
    return None


def _show(report: dict[str, Any], args: argparse.Namespace) -> None:
    if args.json:
        print_json(report)
        return
    corpora, by_position = report.pop("corpora", []), report.pop("by_position", [])
    blocks = (
        "\n".join(f"{k:<18}{_readable(v)}" for k, v in own.items()) for own in (report, *corpora)
    )
    console.result("\n\n".join(blocks))
    if by_position:
        console.table("\nLoss by position in the document", by_position, decimals=4)


def _show_sweep(key: str, reports: list[dict[str, Any]], args: argparse.Namespace) -> None:
    from txl_dist.api.long_context import sweep_table

    if args.json:
        for report in reports:
            print_json(report)
        return
    console.table(f"Scores by eval.{key}", sweep_table(key, reports), decimals=4)
    if args.by_position:
        rows = [
            {name: row[name] for name in row if name != "loss"} for row in reports[0]["by_position"]
        ]
        for report in reports:
            for row, own in zip(rows, report["by_position"], strict=True):
                row[f"loss at {report[key]}"] = own["loss"]
        console.table("Loss by position in the document", rows, decimals=4)


def _readable(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.4f}" if value < 1000 else f"{value:,.0f}"
    if type(value) is int:
        return f"{value:,}"
    return value if isinstance(value, str) else json.dumps(value)
