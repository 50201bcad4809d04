"""Train a model, or resume the run that the same command began."""

import argparse
from pathlib import Path

from txl_dist import console
from txl_dist.cli.arguments import add_config, add_local_rank, split_config
from txl_dist.cli.ranks import ranks
from txl_dist.cluster.identity import who_am_i
from txl_dist.cluster.stop import STOP
from txl_dist.config import load_config, to_yaml


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument(
        "--dry-run", action="store_true", help="check everything, print the config, train nothing"
    )
    parser.add_argument(
        "--deepspeed_config", type=Path, metavar="FILE", help="more DeepSpeed settings, as JSON"
    )
    parser.add_argument("--deepspeed", action="store_true", help=argparse.SUPPRESS)  # customary
    add_local_rank(parser)


def run(args: argparse.Namespace) -> int:
    if not args.dry_run:
        STOP.listen()  # before torch is imported, which takes seconds
        if who_am_i().launcher != "alone":
            STOP.watch_launcher()
    config = load_config(*split_config(args.settings))

    from txl_dist.train.engines.deepspeed_config import read_extras
    from txl_dist.train.plan import plan_run
    from txl_dist.train.run import train

    extras = read_extras(args.deepspeed_config) if args.deepspeed_config else {}
    with ranks(config.run.timeout_s) as group:
        if not args.dry_run:
            return train(config, group, extras)
        plan = plan_run(config, group, extras)
        console.say(plan.describe(group.size))
        console.result(to_yaml(plan.config), end="")
        return 0
