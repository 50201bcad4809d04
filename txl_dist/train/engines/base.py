"""What every engine offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from txl_dist.checkpoint.format import MOMENTS, WEIGHTS
from txl_dist.config import EngineConfig, OptimConfig
from txl_dist.model import Memory, TransformerXL
from txl_dist.model.precision import DTYPES
from txl_dist.model.seeds import DropoutSeeds
from txl_dist.train.engines.flat import FlatModel
from txl_dist.train.engines.guard import Counters, UpdateGuard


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
    cuda_graphs: bool = False


class MicroBatch(NamedTuple):
    """The arguments of the model's forward pass. The first three are [B, T]."""

    tokens: Tensor
    targets: Tensor
    starts: Tensor | None  # if attention stays within documents
    seeds: DropoutSeeds | None = None
    tail_rows: tuple[int, ...] | None = None

    @classmethod
    def of(cls, ids: Tensor, starts: Tensor | None = None) -> "MicroBatch":
        """From [B, T + 1] consecutive tokens."""
        return cls(ids[:, :-1].contiguous(), ids[:, 1:].contiguous(), starts)


Losses = dict[str, Tensor]  # "loss" and any auxiliary ones; training lowers their sum


class Objective(nn.Module):
    """A micro-batch's mean losses and its next memory. This is the module that engines wrap."""

    def __init__(self, model: nn.Module, half_loss: bool, autocast: torch.dtype | None) -> None:
        super().__init__()
        self.model, self.half_loss, self.autocast = model, half_loss, autocast

    def forward(self, batch: MicroBatch, memory: Memory) -> tuple[Losses, Memory]:
        tokens, targets, starts, seeds, tail_rows = batch
        device = memory.filled.device.type
        with torch.autocast(device, self.autocast, enabled=self.autocast is not None):
            out = self.model(
                tokens, targets, memory, starts=starts, seeds=seeds, tail_rows=tail_rows
            )
        counted = out.nll[:, out.nll.size(1) // 2 :] if self.half_loss else out.nll
        return {"loss": counted.mean(), **out.auxiliary}, out.memory


class Engine(ABC):
    """An update is some calls of `accumulate`, then one of `step`.

    With `autocast`, the weights stay whole and in fp32, and only the arithmetic is in 16 bits.
    """

    adam: torch.optim.Optimizer  # over this rank's share of the fp32 weights

    def __init__(self, model: TransformerXL, setup: EngineSetup, autocast: bool = False) -> None:
        self.model, self.setup = model, setup
        self.parameters = dict(model.named_parameters())
        self.guard = UpdateGuard(setup.optim.clip, setup.precision == "fp16", setup.device)
        self.flat = FlatModel(model, dist.get_world_size()) if setup.engine.can_compile else None
        dtype = DTYPES[setup.precision] if autocast and setup.precision != "fp32" else None
        self.objective = Objective(self.flat or model, setup.half_loss, dtype)

    @property
    def counters(self) -> Counters:
        """Reading them waits for the device."""
        return self.guard.read()

    def accumulate(
        self, batch: MicroBatch, memory: Memory, weight: float = 1.0, last: bool = True
    ) -> tuple[Losses, Memory]:
        """Forward and backward. Returns the losses, still on the device, and the next memory.

        The weights of an update's calls add up to 1. Ranks exchange gradients in the `last`.
        """
        losses, memory = self._forward_and_backward(batch, memory, weight, last)
        return {name: loss.detach() for name, loss in losses.items()}, memory

    def step(self, lr: float | Tensor) -> Tensor:
        """Clips and updates, and returns the gradient's norm before clipping, on the device.

        If that is not finite, every rank has skipped the update.
        """
        # Fused Adam can always be captured, but insists on being told, and warns if told in vain.
        capturing = self.setup.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        for group in self.adam.param_groups:
            group.update(lr=lr, capturable=capturing)
        norm = self._step()
        self.guard.count(norm)
        return norm

    def discard_gradients(self) -> None:
        """Forgets a step that an error cut short."""
        self.objective.zero_grad()

    def local_state(self) -> list[Tensor]:
        """Every tensor on this rank that an update changes."""
        weights = [*self.objective.parameters(), *self.adam.state]
        adams = [tensor for state in self.adam.state.values() for tensor in state.values()]
        return [*dict.fromkeys(weights), *adams, self.guard.counts, self.guard.loss_scale]

    def tensors(self, kind: str) -> Mapping[str, Tensor]:
        """The whole fp32 weights, or one of Adam's moments. A look-up may be a collective."""
        if self.flat:
            gather = self.flat.by_name(lambda flat: self._gather(flat, kind))
            return _Gathered(self.parameters, gather)
        return _Gathered(self.parameters, lambda name: self._gather(self.parameters[name], kind))

    def restore(self, kind: str, tensors: Mapping[str, Tensor]) -> None:
        """The reverse of `tensors`. For the weights, the model must have been built from them."""
        assert kind in (WEIGHTS, *MOMENTS)
        if self.flat:
            for layout, flat in zip(self.flat.layouts, self.flat.flats, strict=True):
                self._scatter(flat, kind, layout.pack(tensors.__getitem__, torch.device("cpu")))
        else:
            for name, parameter in self.parameters.items():
                self._scatter(parameter, kind, tensors[name])

    def restore_counters(self, counters: Counters) -> None:
        self.guard.write(counters)
        for state in self.adam.state.values():
            state["step"].fill_(counters.updates)

    def _prime(self) -> None:
        """Takes a step that changes nothing, since Adam's state exists only after one."""
        if self.flat:  # the library has moved and cast the flat tensors
            self.flat.share_memory_with_model()
        fresh = self.counters
        batch = MicroBatch.of(torch.zeros(1, self.model.compress.rate + 1, dtype=torch.long))
        memory = self.model.empty_memory(1, 1)
        # The step must not be skipped, even if the weights give no finite gradient.
        hooks = [weight.register_hook(torch.zeros_like) for weight in self.objective.parameters()]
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
    def _step(self) -> Tensor: ...

    def _gather(self, parameter: nn.Parameter, kind: str) -> Tensor:
        """A parameter's whole state. This serves where nothing is sharded."""
        return parameter if kind == WEIGHTS else self.adam.state[parameter][kind]

    @torch.no_grad()
    def _scatter(self, parameter: nn.Parameter, kind: str, value: Tensor) -> None:
        if kind == WEIGHTS:
            parameter.copy_(value)
        elif parameter in self.adam.state:
            self.adam.state[parameter][kind].copy_(value)


def adam_for(optim: OptimConfig) -> tuple[type[torch.optim.Adam], dict[str, Any]]:
    """torch's fused Adam needs no compiler, unlike DeepSpeed's, and runs on CPUs too."""
    settings = {"lr": optim.lr, "betas": (optim.beta1, optim.beta2), "eps": optim.eps}
    kind = torch.optim.AdamW if optim.name == "adamw" else torch.optim.Adam
    return kind, settings | {"weight_decay": optim.weight_decay, "fused": True}


class _Gathered(Mapping[str, Tensor]):
    def __init__(self, names: Collection[str], gather: Callable[[str], Tensor]) -> None:
        self._names, self._gather = names, gather

    def __getitem__(self, name: str) -> Tensor:
        return self._gather(name).detach()

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
