"""Compare how much context a group of models can use: the relative effective context length.

Prints the table, and writes it with two plots. The lengths are relative to the group, so they
mean something only beside each other.
"""

import argparse
from pathlib import Path

import txl_dist
from txl_dist import console, files
from txl_dist.cli.arguments import (
    TEXT,
    add_model_options,
    add_text,
    given,
    open_language_model,
    whole_number,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("words", nargs="+", metavar="MODEL", help="and any eval.key=value, for all")
    add_model_options(parser)
    add_text(parser)
    number = whole_number(1)
    parser.add_argument("--step", type=number, default=100, help="between contexts (default: 100)")
    parser.add_argument("--first", type=number, help="the shortest context (default: one step)")
    parser.add_argument("--longest", type=number, default=1000, help="default: 1000")
    parser.add_argument(
        "--positions", type=number, default=1000, help="tokens scored (default: 1000)"
    )
    parser.add_argument(
        "--out", type=files.output_path, default=Path("recl"), metavar="DIR", help="default: recl"
    )


def run(args: argparse.Namespace) -> None:
    overrides = [word for word in args.words if word.startswith("eval.") and "=" in word]
    names = [word for word in args.words if word not in overrides]
    models = {name: open_language_model(name, overrides, args) for name in names}
    found = txl_dist.recl(
        models, **given(args, "out", "step", "first", "longest", "positions", *TEXT)
    )
    contexts, lengths = found["contexts"], found["recl"]
    bounds = {contexts[0]: f"at most {contexts[0]}", None: f"{contexts[-1]} or more"}
    rows = [
        {"model": name, **{f"r = {r}": bounds.get(own[i], own[i]) for r, own in lengths.items()}}
        for i, name in enumerate(models)
    ]
    console.table(f"RECL in tokens; plots are in {args.out}", rows)
