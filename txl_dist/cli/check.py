"""Test the devices, the network, the run folder and the fast paths, before a long job.

Start it as you would start training, under the same launcher and with the same config. It trains
nothing and leaves nothing behind. If a check fails, it names the rank and node, and exits with 1.
"""

import argparse
from collections.abc import Iterator
from typing import TYPE_CHECKING

from txl_dist import console, files
from txl_dist.cli.arguments import add_config, add_local_rank, split_config
from txl_dist.cli.ranks import ranks
from txl_dist.config import Config, override
from txl_dist.config.resume import request_run
from txl_dist.console import log
from txl_dist.errors import RunError

if TYPE_CHECKING:
    from txl_dist.check.findings import Report
    from txl_dist.cluster.group import Group


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    add_local_rank(parser)


def run(args: argparse.Namespace) -> None:
    from txl_dist.cluster.progress import PROGRESS

    config = request_run(*split_config(args.settings), trust_code=args.trust_code).config
    with ranks(config.run.timeout_s) as group, PROGRESS.watched(config.run.timeout_s):
        for report in _reports(config, group):
            verdict = "FAILED" if report.faults else "slow" if report.warnings else "ok"
            console.result(f"{report.check:<18}{verdict:<8}{report.summary}")
            for warning in report.warnings:
                log.warning(f"{report.check}: {warning}")
            if report.faults:  # the later checks rely on this one, and would blame other ranks
                raise RunError(
                    "\n  ".join([f"The check of {report.check} failed.", *report.faults])
                )
        console.result(f"All checks passed on {group.world_size} rank(s).")


def _reports(config: Config, group: "Group") -> Iterator["Report"]:
    from txl_dist.check import fast_paths, hardware
    from txl_dist.check.findings import alone, run_check
    from txl_dist.data.lanes import lanes_of_rank
    from txl_dist.model.ops import resolve_precision
    from txl_dist.planning.memory import Placement
    from txl_dist.planning.timing import checkpoint_bytes, most_checkpoints

    lanes_of_rank(config.train.batch_size, group.rank, group.world_size)  # refuses too many ranks
    device = group.device
    precision = resolve_precision(config.engine.precision, device)
    yield run_check(
        "device", lambda: alone(hardware.check_device, device, precision), group, "TFLOP/s"
    )
    yield run_check("collectives", lambda: hardware.check_collectives(group), group, "GB/s")
    yield run_check("links", lambda: hardware.check_links(group), group, "GB/s")

    least_vocabulary = config.model.vocab_size or max(config.model.cutoffs, default=0) + 1
    sized = override(config, [f"model.vocab_size={least_vocabulary}"])
    one = checkpoint_bytes(sized, Placement(group.world_size, precision, device.type == "cuda"))
    needed = most_checkpoints(config) * one
    with hardware.scratch_folder(files.user_path(config.run.dir).absolute(), group) as folder:
        yield run_check(
            "run folder", lambda: hardware.check_folder(folder, group, needed), group, "GB/s"
        )
        yield run_check("file lock", lambda: hardware.check_lock(folder, group), group)

    small = fast_paths.shrunk(config)
    yield run_check(
        "Triton kernel", lambda: alone(fast_paths.check_attention, small, device), group
    )
    yield run_check(
        "cached inference", lambda: alone(fast_paths.check_inference, small, device), group
    )
    yield run_check("training step", lambda: fast_paths.check_training(small, group), group)
