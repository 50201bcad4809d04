"""Draw where a model attends.

It draws the mean attention by head and distance, one head's map over a segment, and that head's
score split into the paper's four terms.
"""

import argparse
from pathlib import Path

import txl_dist
from txl_dist import console, files
from txl_dist.cli.arguments import (
    TEXT,
    add_model,
    add_text,
    given,
    open_language_model,
    whole_number,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_text(parser)
    parser.add_argument(
        "--layer",
        type=whole_number(0),
        help="the layer to draw, counted from 0 (default: the last)",
    )
    parser.add_argument(
        "--head",
        type=whole_number(0),
        default=0,
        help="the head to draw, counted from 0 (default: 0)",
    )
    parser.add_argument(
        "--segments",
        type=whole_number(1),
        default=8,
        help="how many segments to average over (default: 8)",
    )
    parser.add_argument(
        "--out",
        type=files.output_path,
        default=Path("attention"),
        metavar="DIR",
        help="the folder for the images and their arrays (default: attention)",
    )


def run(args: argparse.Namespace) -> None:
    model = open_language_model(args.model, args.overrides, args)
    found = txl_dist.draw_attention(model, **given(args, "out", "layer", "head", "segments", *TEXT))
    shares = ", ".join(f"{part} {share:.1%}" for part, share in found.items())
    console.result(f"Share of attention: {shares}\nImages and their arrays are in {args.out}")
