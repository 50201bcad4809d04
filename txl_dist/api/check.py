"""`txl check`: tests of the devices, the network, the run folder and the fast paths."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from txl_dist import files
from txl_dist.api.plan import as_it_would_train, with_passes
from txl_dist.check import fast_paths, hardware
from txl_dist.check.findings import Report, alone, run_check
from txl_dist.cluster.group import Group, capacity_of, join
from txl_dist.cluster.progress import PROGRESS
from txl_dist.cluster.rank_info import get_rank_info
from txl_dist.config import Config, override
from txl_dist.config.resume import request_run
from txl_dist.data.corpus import Corpus
from txl_dist.data.lanes import lanes_of_rank
from txl_dist.errors import UserError
from txl_dist.model.ops import resolve_precision
from txl_dist.planning import report as planner
from txl_dist.planning.cards import USEFUL_SHARE
from txl_dist.planning.memory import Placement, replica_count
from txl_dist.planning.timing import checkpoint_bytes, most_checkpoints
from txl_dist.planning.traffic import Hardware


def check_cluster(
    config: str | Path | Config | None = None, *overrides: str, trust_code: bool = False
) -> list[Report]:
    """Tests the ranks before a long job, as `txl check` does. Call it on every rank.

    Args:
        config: A preset's name, a YAML file, a run folder or a `Config`, as for `train`.
        *overrides: Keys to set, as "engine.zero_stage=2".
        trust_code: Imports the layer or the optimizer that a stored run names.

    Returns:
        Each check's `summary`, `warnings` and `faults`, up to the first that has faults.

    Example:
        >>> assert not check_cluster("demo")[-1].faults  # doctest: +SKIP
    """
    asked = request_run(config, overrides, trust_code=trust_code).config
    with join(get_rank_info(), asked.run.timeout_s) as group:
        return list(run_checks(asked, group))


def run_checks(config: Config, group: Group) -> Iterator[Report]:
    with PROGRESS.watched(config.run.timeout_s):
        for report in _reports(config, group):
            yield report
            if report.faults:  # the later checks rely on this one, and would blame other ranks
                return


def plan_for(config: Config, group: Group, reports: Sequence[Report]) -> dict[str, Any]:
    """What `txl plan` gives for these ranks, at the speeds that the checks have measured."""
    speeds = {report.check: report.slowest or math.inf for report in reports}
    place = _placement(config, group)
    measured = Hardware(
        USEFUL_SHARE * speeds["device"],
        speeds.get("within nodes", speeds["collectives"]),
        capacity_of(group.device, group.local_world_size),
        8 * speeds["collectives"],
    )
    most_nodes = 1 if place.nodes == 1 else math.inf  # one node says nothing of the network
    sized, corpus = _sized(config)
    found = planner.plan(sized, place, measured, place.ranks_per_node, None, most_nodes)
    return with_passes(found, sized, corpus)


def _placement(config: Config, group: Group) -> Placement:
    precision = resolve_precision(config.engine.precision, group.device)
    on_gpu = group.device.type == "cuda"
    return Placement(group.world_size, precision, on_gpu, len(group.ranks_by_node))


def _sized(config: Config) -> tuple[Config, Corpus | None]:
    """The config with its vocabulary's size or, without the data, the least that it allows."""
    with suppress(UserError):
        return as_it_would_train(config, trust_code=False)
    least = config.model.vocab_size or max(config.model.cutoffs, default=0) + 1
    return override(config, [f"model.vocab_size={least}"]), None


def _reports(config: Config, group: Group) -> Iterator[Report]:
    place = _placement(config, group)
    replicas = replica_count(config, place.nodes)
    lanes_of_rank(config.train.batch_size, 0, group.world_size, replicas)  # refuses a wrong count
    device = group.device
    precision = place.precision
    yield run_check(
        "device", lambda: alone(hardware.check_device, device, precision), group, "TFLOP/s"
    )
    yield run_check("collectives", lambda: hardware.check_collectives(group), group, "GB/s")
    if place.nodes > 1:
        yield run_check("within nodes", lambda: hardware.check_within_nodes(group), group, "GB/s")
    yield run_check("links", lambda: hardware.check_links(group), group, "GB/s")

    needed = most_checkpoints(config) * checkpoint_bytes(_sized(config)[0], place)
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
