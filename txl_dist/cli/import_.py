"""Convert a pretrained Llama, Mistral, Qwen2, Qwen3 or Transformer-XL model.

The first four come from the Hugging Face Hub or from a folder that transformers has saved, with
their tokenizer. A Transformer-XL is a checkpoint of the original code, NVIDIA's or Hugging Face's.
No code that comes with a model is run.
"""

import argparse
from pathlib import Path

import txl_dist
from txl_dist import console
from txl_dist.cli.arguments import add_out, given


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path",
        type=Path,
        metavar="MODEL",
        help="a name on the Hugging Face Hub, a folder or a checkpoint file",
    )
    parser.add_argument(
        "overrides",
        nargs="*",
        default=[],
        metavar="key=value",
        help="for a Transformer-XL: settings that its file does not record, such as "
        "model.pre_lnorm=true",
    )
    parser.add_argument(
        "--vocab",
        type=Path,
        metavar="FILE",
        help="for a Transformer-XL: its vocab.pkl or cache.pt, or a file with one token on each "
        "line",
    )
    add_out(parser)


def run(args: argparse.Namespace) -> None:
    from txl_dist.model.counts import count_parameters

    source, config = txl_dist.import_model(
        args.path, *args.overrides, **given(args, "out", "vocab", "overwrite")
    )
    console.result(f"{args.out}: {count_parameters(config):,} parameters, from {source}")
