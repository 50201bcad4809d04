"""Write a model's weights, config and vocabulary to a folder that stands on its own."""

import argparse

import txl_dist
from txl_dist import console
from txl_dist.cli.arguments import add_out, add_trust_code, given, whole_number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models",
        nargs="+",
        metavar="MODEL",
        help="a run folder, a checkpoint or an exported model; if you name several, their weights "
        "are averaged",
    )
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "--best",
        action="store_true",
        help="export the run's checkpoint with the lowest validation loss, instead of its newest",
    )
    which.add_argument(
        "--average",
        type=whole_number(1),
        metavar="N",
        help="average the weights of the run's N newest checkpoints",
    )
    parser.add_argument(
        "--format",
        choices=["txl", "hf"],
        default="txl",
        help="txl (the default) opens in txl_dist, and hf in transformers",
    )
    add_trust_code(parser)
    add_out(parser)


def run(args: argparse.Namespace) -> None:
    options = given(args)
    folders = txl_dist.export(*options.pop("models"), **options)
    console.result(f"{args.out}: from {', '.join(map(str, folders))}")
