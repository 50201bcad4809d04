"""One contestant's process. It warms up, times rounds on request, and last reports its memory."""

import json
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

import torch

from txl_dist.cluster.group import join
from txl_dist.cluster.identity import Identity
from txl_dist.config import build_config
from txl_dist.train.meter import peak_memory_gib

ROUND_S = 1.0


@dataclass(frozen=True)
class Workload:
    """A step that can be repeated, with its memory already full."""

    step: Callable[[], object]
    tokens: int  # in a step
    activations: Callable[[], dict[str, int]] = dict  # measures them, in training
    close: Callable[[], None] = lambda: None  # before the process group ends


def time_round(workload: Workload, device: torch.device) -> float:
    """Tokens a second, over at least `ROUND_S` seconds."""
    started, steps = time.perf_counter(), 0
    while time.perf_counter() - started < ROUND_S:
        workload.step()
        steps += 1
    if device.type == "cuda":
        torch.cuda.synchronize()
    return steps * workload.tokens / (time.perf_counter() - started)


def serve() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # libraries print as they please
    request = json.loads(sys.stdin.readline())
    module, function = request.pop("workload").split(":")
    config = build_config(request.pop("config"))
    with join(Identity()) as group:
        workload = getattr(import_module(module), function)(config, group, **request)
        workload.step()
        print("{}", file=answers)
        while json.loads(sys.stdin.readline() or "{}").get("time"):
            print(json.dumps({"tokens_per_s": time_round(workload, group.device)}), file=answers)
        memory = {"process": peak_memory_gib(group.device) * 2**30}
        print(json.dumps(memory | workload.activations()), file=answers)


if __name__ == "__main__":
    serve()
