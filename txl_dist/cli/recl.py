"""Compare how much context several models can use.

This is the paper's relative effective context length (RECL). Each model is measured against the
best of the group, so the lengths compare only with each other.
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
    parser.add_argument(
        "words",
        nargs="+",
        metavar="MODEL",
        help="the models to compare, and any eval.key=value to apply to all of them",
    )
    add_model_options(parser)
    add_text(parser)
    number = whole_number(1)
    parser.add_argument(
        "--step",
        type=number,
        default=100,
        help="how many tokens the context grows by each time (default: 100)",
    )
    parser.add_argument(
        "--first", type=number, help="the shortest context to try (default: the same as --step)"
    )
    parser.add_argument(
        "--longest", type=number, default=1000, help="the longest context to try (default: 1000)"
    )
    parser.add_argument(
        "--positions",
        type=number,
        default=1000,
        help="how many tokens of the text to score (default: 1000)",
    )
    parser.add_argument(
        "--out",
        type=files.output_path,
        default=Path("recl"),
        metavar="DIR",
        help="the folder for recl.json and the plots (default: recl)",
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
