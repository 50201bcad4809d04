"""Measure the speed of txl_dist, and compare it with transformers.

With no task, it times training. On a GPU it then also checks the kernel and times evaluation.
Under a launcher with several ranks, it reports how well training scales. The tasks are:

    train, evaluate, generate   time that work beside transformers and plain attention
    sliding      compares evaluation with memory against a sliding window without it
    host         shows where Python's time goes in a training step
    kernels      compiles the GPU kernels and shows their registers, without a GPU
    goodput      kills a rank again and again, and shows how much progress the run keeps
    scaling      trains on two simulated hosts over ever slower links, which needs root
    pretrained   generates and fine-tunes with --model, beside transformers
"""

import argparse
from typing import TYPE_CHECKING, Any

from txl_dist import console, files
from txl_dist.cli.arguments import add_local_rank, check_out_file, print_json, whole_number
from txl_dist.cli.ranks import ranks
from txl_dist.cluster.rank_info import get_rank_info
from txl_dist.config import Config, load_config, override
from txl_dist.config.load import DEFAULT_PRESET
from txl_dist.errors import UserError, did_you_mean

if TYPE_CHECKING:
    from txl_dist.cluster.group import Group

OWN_PROCESSES = ("kernels", "goodput", "scaling", "pretrained")  # they join no process group here
TASKS = ("train", "evaluate", "generate", "sliding", "host", *OWN_PROCESSES)
RATES = (60, 200, 500, 1500)  # Mbit/s


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "what",
        nargs="*",
        metavar="TASK | key=value",
        help="the tasks to run, and any keys to override; here train.batch_size counts one rank's "
        "lanes",
    )
    parser.add_argument(
        "--config", action="append", help="a preset or YAML file to time; repeat it for several"
    )
    parser.add_argument(
        "--rounds",
        type=whole_number(1),
        default=5,
        help="how many rounds to take the median of (default: 5)",
    )
    parser.add_argument(
        "--threads",
        type=whole_number(1),
        default=1,
        help="the CPU threads for each implementation (default: 1)",
    )
    peer = parser.add_mutually_exclusive_group()
    peer.add_argument(
        "--no-peer", action="store_true", help="leave transformers out of the comparison"
    )
    peer.add_argument(
        "--peer-python",
        metavar="PATH",
        help="a Python that has transformers 4.37.2, which is otherwise installed on first use",
    )
    parser.add_argument(
        "--no-plain",
        action="store_true",
        help="leave txl_dist's plain attention out of the comparison",
    )
    parser.add_argument(
        "--target",
        action="append",
        choices=["sm_80", "sm_90"],
        help="for kernels: the GPU architecture to compile for (default: both)",
    )
    parser.add_argument(
        "--head-width",
        action="append",
        type=int,
        choices=range(1, 257),
        metavar="D",
        help="for kernels: a head width to compile for (default: those of the presets)",
    )
    parser.add_argument(
        "--kills",
        type=whole_number(1),
        default=3,
        help="for goodput: how many times to kill a rank (default: 3)",
    )
    parser.add_argument(
        "--kill-every",
        type=whole_number(1),
        default=60,
        metavar="SECONDS",
        help="for goodput: the time between kills (default: 60)",
    )
    parser.add_argument(
        "--mbit",
        action="append",
        type=whole_number(1),
        metavar="RATE",
        help=f"for scaling: a link rate to try (default: {', '.join(map(str, RATES))})",
    )
    parser.add_argument(
        "--out",
        type=files.output_path,
        default="scaling.png",
        metavar="PNG",
        help="for scaling: the plot to write (default: scaling.png)",
    )
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M",
        help="for pretrained: the model to time (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print each row as a JSON object")
    add_local_rank(parser)


def run(args: argparse.Namespace) -> None:
    tasks = [word for word in args.what if "=" not in word]
    for task in tasks:
        if task not in TASKS:
            raise UserError(f"There is no task '{task}'. {did_you_mean(task, TASKS)}")
    if "kernels" in tasks:
        _report_kernels(args)
    if "goodput" in tasks:
        _report_goodput(args)
    if "scaling" in tasks:
        _report_scaling(args)
    if "pretrained" in tasks:
        _report_pretrained(args)
    if tasks and set(tasks) <= set(OWN_PROCESSES):
        return
    timed = [task for task in tasks if task not in {"host", *OWN_PROCESSES}]
    with ranks() as group:
        if "host" in tasks:
            _report_host(args, group)
        if timed or not tasks:
            _time(timed, args, group)


def _report_host(args: argparse.Namespace, group: "Group") -> None:
    import torch

    from txl_dist.bench.host import THIN_STEP, host_costs

    torch.set_num_threads(args.threads)
    overrides = [word for word in args.what if "=" in word]
    for name in args.config or [None]:
        config = load_config(name, overrides if name else THIN_STEP + overrides)
        config = override(
            config, [f"train.batch_size={config.train.batch_size * group.world_size}"]
        )
        _print(args, "host", (name or "thin", config), host_costs(config, group, args.rounds))


def _report_goodput(args: argparse.Namespace) -> None:
    from txl_dist.bench.goodput import goodput

    if get_rank_info().launcher != "alone":
        raise UserError("goodput starts its own ranks. Run it without a launcher.")
    for name in args.config or [DEFAULT_PRESET]:
        config = load_config(name, [word for word in args.what if "=" in word])
        _print(args, "goodput", (name, config), goodput(config, args.kills, args.kill_every))


def _report_scaling(args: argparse.Namespace) -> None:
    from txl_dist.analysis.plots import scaling_plot
    from txl_dist.bench.network import scaling_by_bandwidth

    name, *others = args.config or [DEFAULT_PRESET]
    if others or get_rank_info().launcher != "alone":
        raise UserError("scaling takes one --config, and starts its own ranks without a launcher.")
    check_out_file(args.out, None)
    config = load_config(name, [word for word in args.what if "=" in word])
    rows = scaling_by_bandwidth(config, sorted(set(args.mbit or RATES)), args.rounds)
    _print(args, "scaling", (name, config), rows)
    args.out.write_bytes(scaling_plot(rows))
    console.log.info(f"Wrote {args.out}")


def _report_pretrained(args: argparse.Namespace) -> None:
    from txl_dist.bench.pretrained import Sizes, against_transformers

    _print(args, "pretrained", None, list(against_transformers(args.model, Sizes())))


def _report_kernels(args: argparse.Namespace) -> None:
    try:
        from txl_dist.bench.kernel_report import HEAD_WIDTHS, kernel_report
    except ModuleNotFoundError:
        raise UserError("Compiling the kernels needs Triton: pip install triton") from None
    targets = tuple(int(name.removeprefix("sm_")) for name in args.target or ("sm_80", "sm_90"))
    _print(
        args, "kernels", None, list(kernel_report(targets, tuple(args.head_width or HEAD_WIDTHS)))
    )


def _time(tasks: list[str], args: argparse.Namespace, group: "Group") -> None:
    from txl_dist.bench.baselines import peer_python
    from txl_dist.bench.throughput import SHAPES, Bench, scaling

    shapes = SHAPES[group.device.type]
    on_gpu = group.device.type == "cuda"
    overrides = [word for word in args.what if "=" in word]
    configs = {
        name: _config(name, shapes.get(name, []) + overrides) for name in args.config or shapes
    }
    if group.world_size > 1:
        if set(tasks) - {"train"}:
            raise UserError("Only training is timed on several ranks.")
        for name, config in configs.items():
            _print(args, "scaling", (name, config), scaling(config, group, args.rounds))
        return

    peer = None if args.no_peer or tasks == ["sliding"] else args.peer_python or peer_python()
    bench = Bench(group.device, peer, args.rounds, args.threads, not args.no_plain)
    for number, (name, config) in enumerate(configs.items()):
        if on_gpu and config.engine.precision != "fp32":
            _print(args, "check", (name, config), bench.check(config))
        for task in tasks or ["train", *["evaluate"] * (on_gpu and number == 0)]:
            rows = (
                bench.against_sliding(config) if task == "sliding" else bench.compare(task, config)
            )
            _print(args, task, (name, config), rows)


def _config(name: str, overrides: list[str]) -> Config:
    config = load_config(name, overrides)
    return override(config, [f"model.vocab_size={config.model.vocab_size or 256}"])


def _print(
    args: argparse.Namespace, task: str, of: tuple[str, Config] | None, rows: list[dict[str, Any]]
) -> None:
    if args.json:
        for row in rows:
            print_json({"task": task, "config": of and of[0], **row})
    else:
        console.table(f"{task}: {of[0]}, {of[1].model.n_layer} layers" if of else task, rows)
