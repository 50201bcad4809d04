"""Run lm-evaluation-harness on a model, with its memory carried through long documents.

    txl lm-eval MODEL [eval.key=value ...] --tasks NAME ...

All other options go to the harness: `lm-eval run --help` lists them.
"""

import argparse
import json
import sys
from itertools import pairwise
from typing import Any
from unittest import mock

from txl_dist import files
from txl_dist.cli.arguments import add_model_options, add_model_path, open_language_model
from txl_dist.errors import UserError, needing_extra, one_line

_OURS = ("--model", "-M", "--model_args", "-a", "--device")
_OUTPUTS = ("--output_path", "-o", "--use_cache", "-c")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_path(parser)
    add_model_options(parser)


def run(args: argparse.Namespace, rest: list[str]) -> None:
    overrides = [word for word in rest if word.startswith(("eval.", "model.")) and "=" in word]
    rest = [word for word in rest if word not in overrides]
    if taken := [word for word in rest if word.partition("=")[0] in _OURS]:
        raise UserError(
            f"{taken[0]} does not apply: txl lm-eval opens MODEL, on a GPU if there is one."
        )
    for option, value in pairwise(part for word in rest for part in word.split("=", 1)):
        if option in _OUTPUTS:
            files.output_path(value)
    with needing_extra("lm-eval"):
        from lm_eval.__main__ import cli_evaluate
        from lm_eval.api.registry import register_model
    from txl_dist.harness import TxlLM

    model = open_language_model(args.model, overrides, args)

    @register_model("txl")
    class Opened(TxlLM):
        def __init__(self, **unused: Any) -> None:
            super().__init__(model)

    described = json.dumps({"pretrained": args.model, **model.config.resolved_eval().scoring()})
    arguments = ["lm-eval", "run", "--model", "txl", "--model_args", described, *rest]
    with mock.patch.object(sys, "argv", arguments):
        try:
            cli_evaluate()
        except ValueError as error:  # how it refuses its arguments
            raise UserError(f"lm-evaluation-harness: {one_line(error)}") from None
