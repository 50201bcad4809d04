"""Write the hidden state of each token of a text to a .npy file."""

import argparse

from txl_dist import console, files
from txl_dist.api.reading import TextChoice
from txl_dist.cli.arguments import (
    TEXT,
    add_model,
    add_text,
    check_out_file,
    given,
    open_language_model,
    whole_number,
)
from txl_dist.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_text(parser)
    parser.add_argument(
        "--out", type=files.output_path, required=True, metavar="FILE.npy", help="the file to write"
    )
    parser.add_argument(
        "--layer",
        type=whole_number(0),
        help="the layer whose output is written, counted from 0 (default: the last)",
    )


def run(args: argparse.Namespace) -> None:
    if args.out.suffix.lower() != ".npy":
        raise UserError(f"--out must end in .npy, and {args.out} does not.")
    check_out_file(args.out, args.text)

    from txl_dist.api.texts import open_text

    model = open_language_model(args.model, args.overrides, args)
    text, _ = open_text(model, TextChoice(**given(args, *TEXT)))
    tokens, width = model.features(text, args.layer, args.out).shape
    console.result(f"{args.out}: {tokens:,} vectors of width {width:,}")
