"""Time training, evaluation and generation beside transformers and the plain implementation."""

import argparse
from typing import TYPE_CHECKING, Any

from txl_dist import console
from txl_dist.cli.arguments import print_json, whole_number
from txl_dist.config import Config, load_config
from txl_dist.errors import UserError, did_you_mean

if TYPE_CHECKING:
    from txl_dist.bench.contest import Result

TASKS = ("train", "evaluate", "generate", "sliding")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "what",
        nargs="*",
        metavar="[TASK] key=value",
        help=f"any of {', '.join(TASKS)} (default: train), and config keys to override",
    )
    parser.add_argument("--config", action="append", help="a preset or YAML file; repeatable")
    parser.add_argument("--rounds", type=whole_number(1), default=7)
    parser.add_argument("--threads", type=whole_number(1), default=1)
    parser.add_argument(
        "--no-peer", action="store_true", help="do not install or time transformers"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object for each row")


def run(args: argparse.Namespace) -> None:
    from txl_dist.bench import suites
    from txl_dist.bench.contest import hold
    from txl_dist.bench.peer_environment import peer_python

    overrides = [word for word in args.what if "=" in word]
    tasks = [word for word in args.what if "=" not in word] or ["train"]
    for task in tasks:
        if task not in TASKS:
            raise UserError(f"There is no task '{task}'. {did_you_mean(task, TASKS)}")
    shapes = suites.CPU_SHAPES
    configs = {
        name: _with_vocabulary(load_config(name, [*shapes.get(name, []), *overrides]))
        for name in args.config or shapes
    }
    peer = None if args.no_peer or tasks == ["sliding"] else peer_python()
    for name, config in configs.items():
        for task in tasks:
            if task == "sliding":
                rows = []
                for length, paper in suites.PAPER_SPEED_UPS.items():
                    entrants = suites.memory_against_sliding(config, length)
                    rows.append(
                        _sliding_row(length, paper, *hold(entrants, args.rounds, args.threads))
                    )
            else:
                results = hold(suites.contestants(task, config, peer), args.rounds, args.threads)
                rows = [_row(result, results[0]) for result in results]
            _print(name, task, config, rows, args.json)


def _with_vocabulary(config: Config) -> Config:
    model = config.model.model_copy(update={"vocab_size": config.model.vocab_size or 256})
    return config.model_copy(update={"model": model})


def _row(result: "Result", baseline: "Result") -> dict[str, Any]:
    row = {
        "implementation": result.label,
        "tokens_per_s": result.tokens_per_s,
        "speed_ratio": result.tokens_per_s / baseline.tokens_per_s,
        "process_mib": result.bytes["process"] / 2**20,
    }
    if "peak" in result.bytes:
        row["activations_mib"] = result.bytes["peak"] / 2**20
        row["activations_ratio"] = result.bytes["peak"] / baseline.bytes["peak"]
        row["kept_ratio"] = result.bytes["kept"] / baseline.bytes["kept"]
    return row


def _sliding_row(length: int, paper: int, sliding: "Result", memory: "Result") -> dict[str, Any]:
    return {
        "attention_length": length,
        "sliding_tokens_per_s": sliding.tokens_per_s,
        "memory_tokens_per_s": memory.tokens_per_s,
        "speed_ratio": memory.tokens_per_s / sliding.tokens_per_s,
        "in_the_paper": paper,
    }


def _print(name: str, task: str, config: Config, rows: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        for row in rows:
            print_json({"config": name, "task": task, **row})
    else:
        lanes = config.train.batch_size if task == "train" else 1
        console.table(f"{task}: {name}, {config.model.n_layer} layers, {lanes} lane(s)", rows)
