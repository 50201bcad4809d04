"""What every engine offers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from txl_dist.checkpoint.format import MOMENTS, WEIGHTS
from txl_dist.config import EngineConfig, OptimConfig
from txl_dist.model import Memory, TransformerXL

FIRST_LOSS_SCALE_POWER = 16
LOSS_SCALE_WINDOW = 1000  # the scale doubles after this many steps without an overflow


@dataclass(frozen=True)
class EngineSetup:
    engine: EngineConfig
    optim: OptimConfig
    device: torch.device
    precision: str  # never "auto"
    micro_batch_size: int
    micro_batches: int  # on each rank, in each step
    deepspeed_extras: dict[str, Any] = field(default_factory=dict)
    compile: bool = False
    half_loss: bool = False


@dataclass
class Counters:
    """An engine's state apart from its tensors."""

    updates: int = 0  # Adam's step count
    skipped: int = 0
    skipped_in_a_row: int = 0
    loss_scale: float | None = None  # in fp16 only
    steps_since_overflow: int = 0


class MicroBatch(NamedTuple):
    """Each [B, T], in host memory."""

    tokens: Tensor
    targets: Tensor
    starts: Tensor | None  # if attention stays within documents

    @classmethod
    def of(cls, ids: Tensor, starts: Tensor | None = None) -> "MicroBatch":
        """From [B, T + 1] consecutive tokens."""
        return cls(ids[:, :-1].contiguous(), ids[:, 1:].contiguous(), starts)

    def pinned(self) -> "MicroBatch":
        starts = None if self.starts is None else self.starts.pin_memory()
        return MicroBatch(self.tokens.pin_memory(), self.targets.pin_memory(), starts)


Losses = dict[str, Tensor]  # "loss" and any auxiliary ones; training lowers their sum


class Objective(nn.Module):
    """A micro-batch's mean losses and its next memory. This is the module that engines wrap."""

    def __init__(
        self, model: TransformerXL, half_loss: bool, autocast: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.model, self.half_loss, self.autocast = model, half_loss, autocast

    def forward(self, batch: MicroBatch, memory: Memory) -> tuple[Losses, Memory]:
        device = memory.filled.device.type
        with torch.autocast(device, self.autocast, enabled=self.autocast is not None):
            out = self.model(batch.tokens, batch.targets, memory, starts=batch.starts)
        counted = out.nll[:, out.nll.size(1) // 2 :] if self.half_loss else out.nll
        return {"loss": counted.mean(), **out.auxiliary}, out.memory


class Engine(ABC):
    """An update is some calls of `accumulate`, then one of `step`."""

    adam: torch.optim.Optimizer  # over this rank's share of the fp32 weights

    def __init__(self, model: TransformerXL, setup: EngineSetup) -> None:
        self.model, self.setup = model, setup
        self.parameters = dict(model.named_parameters())
        self.counters = Counters()
        if setup.precision == "fp16":
            self.counters.loss_scale = 2.0**FIRST_LOSS_SCALE_POWER

    def accumulate(
        self, batch: MicroBatch, memory: Memory, weight: float = 1.0, last: bool = True
    ) -> tuple[Losses, Memory]:
        """Forward and backward. Returns the losses, still on the device, and the next memory.

        The weights of an update's calls add up to 1. Ranks exchange gradients in the `last`.
        """
        losses, memory = self._forward_and_backward(batch, memory, weight, last)
        return {name: loss.detach() for name, loss in losses.items()}, memory

    def step(self, lr: float) -> float:
        """Clips and updates, and returns the gradient's norm before clipping.

        If that is not finite, every rank has skipped the update.
        """
        for group in self.adam.param_groups:
            group["lr"] = lr
        norm, counters = self._step(), self.counters
        if math.isfinite(norm):
            counters.updates += 1
            counters.skipped_in_a_row = 0
            counters.steps_since_overflow += 1
        else:
            counters.skipped += 1
            counters.skipped_in_a_row += 1
            counters.steps_since_overflow = 0
        return norm

    def tensors(self, kind: str) -> Mapping[str, Tensor]:
        """The whole fp32 weights, or one of Adam's moments. Each look-up is a collective."""
        return _Gathered(self.parameters, lambda parameter: self._gather(parameter, kind))

    def restore(self, kind: str, tensors: Mapping[str, Tensor]) -> None:
        """The reverse of `tensors`. For the weights, the model must have been built from them."""
        assert kind in (WEIGHTS, *MOMENTS)
        for name, parameter in self.parameters.items():
            self._scatter(parameter, kind, tensors[name])

    def restore_counters(self, counters: Counters) -> None:
        # A run may move into or out of fp16.
        scale = self.counters.loss_scale and (counters.loss_scale or self.counters.loss_scale)
        self.counters = replace(counters, loss_scale=scale)
        for state in self.adam.state.values():
            state["step"].fill_(counters.updates)

    def _prime(self) -> None:
        """Takes a step that changes nothing, since Adam's state exists only after one."""
        fresh = replace(self.counters)
        batch = MicroBatch.of(torch.zeros(1, self.model.compress.rate + 1, dtype=torch.long))
        memory = self.model.empty_memory(1, 1)
        # The step must not be skipped, even if the weights give no finite gradient.
        hooks = [weight.register_hook(torch.zeros_like) for weight in self.parameters.values()]
        self.accumulate(batch, memory.to(self.setup.device, memory.rows[0].dtype), weight=0.0)
        for hook in hooks:
            hook.remove()
        self.step(lr=0.0)
        for state in self.adam.state.values():
            for moment in MOMENTS:
                state[moment].zero_()  # weight decay has touched them
        self.restore_counters(fresh)

    @abstractmethod
    def _forward_and_backward(
        self, batch: MicroBatch, memory: Memory, weight: float, last: bool
    ) -> tuple[Losses, Memory]: ...

    @abstractmethod
    def _step(self) -> float: ...

    @abstractmethod
    def _gather(self, parameter: nn.Parameter, kind: str) -> Tensor: ...

    @abstractmethod
    def _scatter(self, parameter: nn.Parameter, kind: str, value: Tensor) -> None: ...


def adam_for(optim: OptimConfig) -> tuple[type[torch.optim.Adam], dict[str, Any]]:
    """torch's fused Adam needs no compiler, unlike DeepSpeed's, and runs on CPUs too."""
    settings = {"lr": optim.lr, "betas": (optim.beta1, optim.beta2), "eps": optim.eps}
    kind = torch.optim.AdamW if optim.name == "adamw" else torch.optim.Adam
    return kind, settings | {"weight_decay": optim.weight_decay, "fused": True}


class _Gathered(Mapping[str, Tensor]):
    def __init__(
        self, parameters: dict[str, nn.Parameter], gather: Callable[[nn.Parameter], Tensor]
    ) -> None:
        self._parameters, self._gather = parameters, gather

    def __getitem__(self, name: str) -> Tensor:
        return self._gather(self._parameters[name]).detach()

    def __iter__(self) -> Iterator[str]:
        return iter(self._parameters)

    def __len__(self) -> int:
        return len(self._parameters)
