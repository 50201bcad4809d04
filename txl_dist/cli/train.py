"""Train a model, or resume a run.

Run the same command again to resume from the last checkpoint. `txl train RUN_FOLDER` does that
too, even after the folder has moved. `launch/train.py` is the same command as a script, for
launchers such as deepspeed and torchrun.
"""

import argparse
import atexit
import gc
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from txl_dist import console
from txl_dist.cli.arguments import add_config, add_local_rank, split_config
from txl_dist.cli.ranks import ranks
from txl_dist.cluster.rank_info import get_rank_info
from txl_dist.cluster.stop import STOP
from txl_dist.config import to_yaml
from txl_dist.config.resume import read_deepspeed_config, request_run
from txl_dist.errors import EXIT_STOPPED


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="check the config, the data and any checkpoint, print the full config, and exit",
    )
    parser.add_argument(
        "--deepspeed_config",
        type=Path,
        metavar="FILE",
        help="a JSON file of further DeepSpeed settings",
    )
    parser.add_argument("--deepspeed", action="store_true", help=argparse.SUPPRESS)  # customary
    add_local_rank(parser)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """For imports. Collecting among their objects costs seconds at each start."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # or Triton reports its objects as leaked
        gc.enable()


def run(args: argparse.Namespace) -> int:
    if not args.dry_run:
        STOP.listen()  # before torch is imported, which takes seconds
        if get_rank_info().launcher != "alone":
            STOP.watch_launcher()
    given = read_deepspeed_config(args.deepspeed_config) if args.deepspeed_config else None
    request = request_run(*split_config(args.settings), given, args.trust_code)
    flags = ["--deepspeed_config", str(args.deepspeed_config)] * bool(args.deepspeed_config)
    flags += ["--trust-code"] * args.trust_code
    request = request._replace(command=("txl", "train", *args.settings, *flags))
    config = request.config

    with _without_garbage_collection():
        import torch._dynamo  # noqa: F401 (torch's optimizers would import it later)

        from txl_dist.train import run as training
        from txl_dist.train.resolve import Components

    components = Components(deepspeed_extras=request.deepspeed_config, trust_code=args.trust_code)
    with ranks(config.run.timeout_s) as group:
        if args.dry_run:
            console.result(to_yaml(training.dry_run(config, group, components)), end="")
            return 0
        result, summary = training.run(request, group, components)
        if not result.finished:
            return EXIT_STOPPED
        console.result(summary)
        console.result(f"To see the curves: tensorboard --logdir {shlex.quote(str(result.folder))}")
        return 0
