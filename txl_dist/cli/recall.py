"""Measure how far back a model recalls a passkey.

A random key is stated, other text follows, and then the key is asked for. That text is the model's
own validation split unless you name another, or one plain sentence if the model has no corpus.
"""

import argparse

import txl_dist
from txl_dist import console, files
from txl_dist.cli.arguments import (
    TEXT,
    add_model,
    add_text,
    given,
    open_language_model,
    print_json,
    whole_number,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_text(parser)
    parser.add_argument(
        "--distances",
        type=lambda text: list(map(whole_number(1), text.split(","))),
        metavar="N,N",
        help="the distances to try, in tokens (default: doubling, up to four times what one layer "
        "sees)",
    )
    parser.add_argument(
        "--trials",
        type=whole_number(1),
        metavar="N",
        help="how many keys to try at each distance (default: 16)",
    )
    parser.add_argument(
        "--seed",
        type=whole_number(0),
        metavar="S",
        help="the seed of the keys and of the text around them (default: 0)",
    )
    parser.add_argument(
        "--out",
        type=files.output_path,
        metavar="DIR",
        help="the folder for recall.csv and recall.png",
    )
    parser.add_argument("--json", action="store_true", help="print each distance as a JSON object")


def run(args: argparse.Namespace) -> None:
    model = open_language_model(args.model, args.overrides, args)
    found = txl_dist.recall(model, **given(args, "out", "distances", "trials", "seed", *TEXT))
    rows = found.pop("by_distance")
    if args.json:
        for row in rows:
            print_json(row | found)
        return
    shown = [row | {"recalled": f"{row['recalled']:.0%}"} for row in rows]
    console.table(f"Recall of {found['trials']} keys at each distance", shown)
    console.result(
        f"Guessing a key would lose {found['guessing_loss']:.1f} nats. The memory holds "
        f"{found['memory']:,} tokens, and all layers together reach {found['all_layers']:,}."
    )
    if args.out:
        console.result(f"The table and its plot are in {args.out}")
