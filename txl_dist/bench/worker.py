"""One contestant's process. It warms up, then times a round for each line on standard input."""

import json
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

import torch
from torch import Tensor, nn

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
    trained: nn.Module | None = None  # given, its activations are measured


def kept_for_backward(step: Callable[[], object], model: nn.Module) -> int:
    """The bytes, weights apart, that the step's forward pass keeps for its backward pass."""
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    sizes = {}

    def note(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weights:
            sizes[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        step()
    return sum(sizes.values())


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
        workload = getattr(import_module(module), function)(config, group.device, **request)
        workload.step()
        kept = kept_for_backward(workload.step, workload.trained) if workload.trained else None
        print(json.dumps({"activation_bytes": kept}), file=answers)
        for _ in sys.stdin:
            speed, peak = time_round(workload, group.device), peak_memory_gib(group.device) * 2**30
            print(json.dumps({"tokens_per_s": speed, "peak_bytes": peak}), file=answers)


if __name__ == "__main__":
    serve()
