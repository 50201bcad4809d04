"""Show a run's size, memory and work. It needs no data and no GPU."""

import argparse
import math

from txl_dist import console, files
from txl_dist.cli.arguments import add_config, print_json, split_config, whole_number
from txl_dist.config import Config, build_config, load_config, override
from txl_dist.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--gpus", type=whole_number(1), default=1, metavar="N")
    parser.add_argument("--gpu-memory", type=float, default=80, metavar="GIB", help="default: 80")
    parser.add_argument("--cpu", action="store_true", help="plan for CPU ranks instead")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    config = load_config(*split_config(args.settings))
    if not 0 < args.gpu_memory < math.inf:
        raise UserError(f"--gpu-memory must be above 0, not {args.gpu_memory}.")

    from txl_dist.bench.planner import plan
    from txl_dist.train.footprint import Placement

    config = _as_it_would_train(config)
    precision: str = config.engine.precision
    if precision == "auto":
        precision = "fp32" if args.cpu else "bf16"
    found = plan(config, Placement(args.gpus, precision, not args.cpu), args.gpu_memory * 2**30)
    if args.json:
        print_json(found)
        return
    counts = ", ".join(map(str, found["valid_gpu_counts"]))
    console.result(
        f"Parameters      {found['parameters']:,}\n"
        f"GPUs            {args.gpus}; these work: {counts}\n"
        f"On each GPU     {found['lanes_per_gpu']:,} lanes, {found['tokens_per_gpu']:,} tokens\n"
        f"Whole run       {found['total_tokens']:,} tokens, {found['total_flops']:.2e} FLOPs\n"
        f"Communication   an estimated {found['estimated_communication_over_compute']:.2f} of the "
        f"computation's time, at ZeRO {found['zero_stage']}\n"
    )
    title = f"Estimated GiB on each GPU of {args.gpu_memory:g} GiB, in {precision}"
    rows = [
        {k.removesuffix("_gib"): v for k, v in row.items()} for row in found["estimated_memory"]
    ]
    console.table(title, rows)
    for warning in found["warnings"]:
        console.result(f"Warning: {warning}")


def _as_it_would_train(config: Config) -> Config:
    """With the shape of `run.init_from`, and the vocabulary of the data if that is here."""
    from txl_dist.checkpoint.store import open_model
    from txl_dist.data.corpus import CORPUS
    from txl_dist.data.locate import BUILTIN, open_corpus
    from txl_dist.train.compatibility import with_shape_of

    if config.run.init_from:
        return build_config(with_shape_of(open_model(config.run.init_from), config))
    is_here = config.data.path and CORPUS.holds(files.user_path(config.data.path))
    if config.model.vocab_size and not is_here:
        return config
    try:
        size = 256 if config.data.path == BUILTIN else len(open_corpus(config.data).tokenizer)
    except UserError as error:
        raise UserError(f"{error} Or, to plan without data, set model.vocab_size.") from None
    return override(config, [f"model.vocab_size={size}"])
