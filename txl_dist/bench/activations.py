"""Measures the memory that a forward and a backward pass need."""

from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor, nn


def activation_bytes(model: nn.Module, loss: Callable[[], Tensor]) -> dict[str, int]:
    """Tensor bytes beyond weights and gradients: `kept` for backward, and at the `peak`."""
    parameters = list(model.parameters())
    weights, kept = {parameter.untyped_storage().data_ptr() for parameter in parameters}, {}

    def note(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weights:
            kept[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss().backward()  # from here on, the gradients exist
    peak = _peak_growth(lambda: loss().backward(), parameters[0].device)
    return {"kept": sum(kept.values()), "peak": peak}


def _peak_growth(step: Callable[[], object], device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = profile.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return max(accumulate(size for _, size in changes))
