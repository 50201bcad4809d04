"""Convert a checkpoint of the original code, NVIDIA's or Hugging Face's.

No code in the file is run. The result's default evaluation gives the source's own scores.
"""

import argparse
from pathlib import Path

import txl_dist
from txl_dist import console
from txl_dist.cli.arguments import add_out, given


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="PATH", help="the file, or its folder")
    parser.add_argument(
        "overrides",
        nargs="*",
        default=[],
        metavar="key=value",
        help="config keys that a bare state dict cannot tell, such as model.pre_lnorm=true",
    )
    parser.add_argument(
        "--vocab",
        type=Path,
        metavar="FILE",
        help="one token a line, in id order; or the source's vocab.pkl or cache.pt",
    )
    add_out(parser)


def run(args: argparse.Namespace) -> None:
    from txl_dist.model.counts import count_parameters

    source, config = txl_dist.import_model(
        args.path, *args.overrides, **given(args, "out", "vocab", "overwrite")
    )
    console.result(f"{args.out}: {count_parameters(config):,} parameters, from {source}")
