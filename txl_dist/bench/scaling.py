"""Under a launcher: how training's speed grows with the ranks, each keeping the same work."""

import statistics
import time
from collections.abc import Callable

import torch

from txl_dist.bench import ours
from txl_dist.bench.contest import Contestant, hold
from txl_dist.bench.suites import OURS, Row
from txl_dist.cluster.group import Group
from txl_dist.config import Config

STEPS_IN_A_ROUND = 3


def scaling(config: Config, group: Group, rounds: int) -> list[Row]:
    """Communication is the share of a step that its own computation does not account for."""
    alone = [Contestant("one rank", f"{OURS}:train", config)]
    one_rank = group.on_leader(lambda: hold(alone, rounds, torch.get_num_threads())[0])
    computing_s = _seconds(ours.compute_alone(config, group).step, group, rounds)
    whole = ours.train(config, group)
    step_s = _seconds(whole.step, group, rounds)
    whole.close()
    tokens_per_s = group.size * whole.tokens / step_s
    row = {
        "ranks": group.size,
        "tokens_per_s": tokens_per_s,
        "one_rank_tokens_per_s": one_rank.tokens_per_s,
        "efficiency": tokens_per_s / one_rank.tokens_per_s / group.size,
        "communication_share": max(1 - computing_s / step_s, 0.0),
    }
    return [row]


def _seconds(step: Callable[[], object], group: Group, rounds: int) -> float:
    """The slowest rank's time for a step. All take the same number, as collectives require."""
    times = []
    for _ in range(1 + rounds):
        started = time.perf_counter()
        for _ in range(STEPS_IN_A_ROUND):
            step()
        if group.device.type == "cuda":
            torch.cuda.synchronize()
        times.append(max(group.gather(time.perf_counter() - started)))
    return statistics.median(times[1:]) / STEPS_IN_A_ROUND
