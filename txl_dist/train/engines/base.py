"""What every engine offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from txl_dist.checkpoint.format import WEIGHTS, OptimizerLayout
from txl_dist.cluster.peers import Peers
from txl_dist.config import EngineConfig, OptimConfig
from txl_dist.errors import UserError
from txl_dist.model import Memory, TransformerXL
from txl_dist.model.ops import DTYPES
from txl_dist.train.engines.flat import FlatModel
from txl_dist.train.engines.guard import Counters, UpdateGuard
from txl_dist.train.engines.layer_norms import LayerNorms
from txl_dist.train.engines.whole import Shard, WholeParameters, places_in_chunks
from txl_dist.train.optim.build import OptimizerBuilder, build_checked
from txl_dist.train.optim.sharding import mark_elementwise_groups
from txl_dist.train.task import Losses


@dataclass(frozen=True)
class EngineSetup:
    """All that an engine needs to know of the run."""

    engine: EngineConfig
    optim: OptimConfig
    device: torch.device
    precision: str  # never "auto"
    micro_batch_size: int  # the largest on any rank
    micro_batches: int  # the passes of each rank in a step
    deepspeed_extras: dict[str, Any] = field(default_factory=dict)
    compile: bool = False
    cuda_graphs: bool = False
    batch_size: int | None = None  # over all ranks; by default, all micro-batches are full
    layer_norms: bool = False
    replicas: int = 1
    saved_state: OptimizerLayout | None = None  # in the checkpoint that the run resumes from

    def describe(self, attention: str) -> str:
        return (
            f"{self.engine.name}, ZeRO {self.engine.zero_stage}, {self.precision}, {attention} "
            f"attention{', compiled' * self.compile}{', CUDA graphs' * self.cuda_graphs}"
        )


# A micro-batch's forward pass: from the model to the losses and the next memory.
Forward = Callable[[TransformerXL], tuple[Losses, Memory]]


class _Runner(nn.Module):
    """Runs a `Forward` on the model, as the one module that DeepSpeed or FairScale wraps."""

    def __init__(self, model: TransformerXL, autocast: torch.autocast) -> None:
        super().__init__()
        self.model = model
        self.autocast = autocast

    def forward(self, forward: Forward) -> tuple[Losses, Memory]:
        with self.autocast:
            return forward(self.model)


class Engine(ABC):
    """Takes over a model and its optimizer. An update is some `accumulate`s, then one `step`.

    With `autocast`, the weights stay whole and in fp32, and only the arithmetic is in 16 bits.
    """

    def __init__(
        self,
        model: TransformerXL,
        setup: EngineSetup,
        build: OptimizerBuilder,
        autocast: bool = False,
    ) -> None:
        self.model = model.to(setup.device) if autocast else model
        self.setup = setup
        self.peers = Peers.in_replica(setup.replicas)  # the ranks that share this model
        self.replica = dist.get_rank() // self.peers.size
        self.parameters = dict(model.named_parameters())
        # Its groups soon hold this rank's share of the fp32 weights instead.
        self.optimizer = build_checked(build, model, setup.optim)
        names: dict[Tensor, str] = {weight: name for name, weight in self.parameters.items()}
        self.state_kinds = mark_elementwise_groups(self.optimizer, names, setup.saved_state)
        groups = self.optimizer.param_groups
        for group in groups:  # the schedule scales all groups' rates alike
            group["lr_ratio"] = group["lr"] / setup.optim.lr if setup.optim.lr else 1.0
        self.whole = WholeParameters(self.optimizer, names)
        for module in model.modules():  # of a user's layer; DeepSpeed does not see into `flat`
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(setup.device))
        self.guard = UpdateGuard(
            setup.optim.clip, setup.precision == "fp16", setup.device, setup.optim.spike_threshold
        )
        self.layer_norms: LayerNorms | None = None
        self._step_depth = 0  # a subclass's step that calls its parent's runs the hooks twice
        self.guard.attach(self.optimizer)
        self.optimizer.register_step_pre_hook(self._before_optimizer_step)
        self.optimizer.register_step_post_hook(self._after_optimizer_step)

        dtype = DTYPES[setup.precision] if autocast and setup.precision != "fp32" else None
        mode = torch.autocast(setup.device.type, dtype, enabled=dtype is not None)
        self.module: nn.Module = _Runner(model, mode)
        self.flat = None
        if setup.engine.can_compile:
            group_of = {p: i for i, group in enumerate(groups) for p in group["params"]}
            self.module = self.flat = FlatModel(model, self.peers.size, self.module, group_of)
            # A group for each flat tensor, so that ZeRO gives every rank an equal share of each.
            pairs = zip(self.flat.groups, self.flat.flats, strict=True)
            self.optimizer.param_groups = [groups[i] | {"params": [flat]} for i, flat in pairs]

    @property
    def counters(self) -> Counters:
        """Reading them waits for the device."""
        return self.guard.read()

    def accumulate(
        self, forward: Forward, weight: float = 1.0, last: bool = True
    ) -> tuple[Losses, Memory]:
        """Forward and backward. Returns the losses, still on the device, and the next memory.

        The weights of an update's calls add up to 1, on average over the ranks. All ranks must
        make as many calls, and they exchange gradients in the `last`.
        """
        losses, memory = self._forward_and_backward(forward, weight, last)
        return {name: loss.detach() for name, loss in losses.items()}, memory

    def step(self, lr: float | Tensor) -> Tensor:
        """Clips and updates, and returns the gradient's norm before clipping, on the device.

        If that is a spike or not finite, every rank has skipped the update.
        """
        # Fused Adam can always be captured, but insists on being told, and warns if told in vain.
        capturing = self.setup.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        for group in self.optimizer.param_groups:
            group["lr"] = lr if group["lr_ratio"] == 1 else lr * group["lr_ratio"]
            if "capturable" in group:
                group["capturable"] = capturing
        norm = self._step()
        self.guard.count(norm)
        return norm

    def discard_gradients(self) -> None:
        """Forgets a step that an error cut short."""
        self.module.zero_grad()
        self._step_depth = 0
        self.optimizer.param_groups = self._groups  # a step swaps them for a while

    def local_state(self) -> list[Tensor]:
        """Every tensor on this rank that an update changes."""
        weights = [*self.module.parameters(), *self.optimizer.state, *self.whole.shards]
        states = [tensor for state in self.optimizer.state.values() for tensor in state.values()]
        return [*dict.fromkeys(weights), *states, *self.guard.tensors]

    def full_state(self, kind: str) -> Mapping[str, Tensor]:
        """The whole fp32 weights, or one of `state_kinds`. A look-up may be a collective."""
        names = self._names_with(kind)
        if self.flat:
            return _Gathered(names, self.flat.by_name(lambda flat: self._gather(flat, kind)))
        return _Gathered(names, lambda name: self._gather(self.parameters[name], kind))

    def load_state(self, kind: str, tensors: Mapping[str, Tensor]) -> None:
        """The reverse of `full_state`. The model must have been built from these weights."""
        names = self._names_with(kind)
        if self.flat:
            for layout, flat in zip(self.flat.layouts, self.flat.flats, strict=True):
                if layout.shapes.keys() <= set(names):
                    self._scatter(flat, kind, layout.pack(tensors.__getitem__, torch.device("cpu")))
        else:
            for name in names:
                self._scatter(self.parameters[name], kind, tensors[name])
        for name, weight in self.whole.weights.items() if kind == WEIGHTS else ():
            weight.detach().copy_(tensors[name])

    def own_shards(self) -> list[Tensor]:
        """This rank's part of the fp32 weights of each flat tensor. It may be changed in place."""
        return [shard.own_part(shard.tensor.detach()) for shard in self._shards]

    def own_shards_changed(self) -> None:
        """Call it after such a change, to bring all other copies of the weights up to date."""
        self.whole.read_from_shards()

    def by_name(self, shards: Sequence[Tensor]) -> Mapping[str, Tensor]:
        """Whole tensors from every rank's values that are laid out as `own_shards`."""
        assert self.flat
        shard_of = dict(zip(self.flat.flats, shards, strict=True))
        return _Gathered(
            self.parameters, self.flat.by_name(lambda flat: self._joined(shard_of[flat]))
        )

    def shards_of(self, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        """The reverse of `by_name`, in fp32."""
        assert self.flat
        flats = (
            layout.pack(tensors.__getitem__, torch.device("cpu")) for layout in self.flat.layouts
        )
        own = (flat.chunk(self.peers.size)[self.peers.rank] for flat in flats)
        return [part.to(self.setup.device, copy=True) for part in own]

    def _joined(self, shard: Tensor) -> Tensor:
        if self.peers.size == 1:
            return shard
        whole = shard.new_empty(self.peers.size * len(shard))
        dist.all_gather(list(whole.chunk(self.peers.size)), shard, self.peers.process_group)
        return whole

    def load_counters(self, counters: Counters) -> None:
        self.guard.write(counters)
        for state in self._elementwise_states():
            if "step" in state:
                step = state["step"]
                state["step"] = (
                    step.fill_(counters.updates) if isinstance(step, Tensor) else counters.updates
                )

    def _before_optimizer_step(self, *hook_arguments: object) -> None:
        self._step_depth += 1
        if self._step_depth == 1:
            if self.layer_norms:
                self.layer_norms.before_step()
            self.whole.before_step()
            self.guard.before_step(self.optimizer)  # last, to see whole parameters' gradients

    def _after_optimizer_step(self, *hook_arguments: object) -> None:
        self._step_depth -= 1
        if self._step_depth == 0:
            self.guard.after_step()
            self.whole.after_step()

    def _names_with(self, kind: str) -> list[str]:
        return [name for name in self.parameters if kind == WEIGHTS or name not in self.whole]

    def _elementwise_states(self) -> list[dict[str, Any]]:
        whole = set(self.whole.weights.values())
        return [state for key, state in self.optimizer.state.items() if state and key not in whole]

    def _flat_shards(self, tensors: Sequence[Tensor], is_replicated: bool = False) -> list[Shard]:
        """Describes the tensors that the optimizer has in place of the flat ones."""
        assert self.flat
        return [
            Shard(
                tensor,
                places_in_chunks(layout.spans(), sum(layout.sizes), self.peers),
                self.peers,
                is_replicated,
            )
            for tensor, layout in zip(tensors, self.flat.layouts, strict=True)
        ]

    def _init_optimizer_state(self, shards: Sequence[Shard] = ()) -> None:
        """Takes a step that changes nothing, since an optimizer's state exists only after one."""
        if self.flat:  # the library has moved and cast the flat tensors
            self.flat.share_memory_with_model()
        self._shards = shards
        self.whole.share_out(shards, self.peers, self.setup.device)
        self._groups = self.optimizer.param_groups
        names: dict[Tensor, str] = {weight: name for name, weight in self.parameters.items()}
        wanted = self.setup.layer_norms
        self.layer_norms = LayerNorms(self.optimizer, shards, names) if wanted else None
        fresh = self.counters
        tokens = torch.zeros(1, self.model.compress.rate, dtype=torch.long)
        memory = self.model.empty_memory(1, 1)

        def forward(model: TransformerXL) -> tuple[Losses, Memory]:
            out = model(tokens, tokens, memory.to(self.setup.device, memory.rows[0].dtype))
            return {"loss": out.nll.mean(), **out.auxiliary}, out.memory

        # The step must not be skipped, even if the weights give no finite gradient.
        hooks = [weight.register_hook(torch.zeros_like) for weight in self.module.parameters()]
        self.accumulate(forward, weight=0.0)
        for hook in hooks:
            hook.remove()
        self.whole.is_priming = True
        self.step(lr=0.0)
        self.whole.is_priming = False
        for state in self._elementwise_states():
            if (found := state.keys() - {"step"}) != set(self.state_kinds):
                raise UserError(
                    f"{type(self.optimizer).__name__} has the state {sorted(found)}, but its "
                    f"groups declare {sorted(self.state_kinds)}, or another optimizer saved that."
                )
            for kind in self.state_kinds:
                state[kind].zero_()  # weight decay has touched them
        self.load_counters(fresh)

    @abstractmethod
    def _forward_and_backward(
        self, forward: Forward, weight: float, last: bool
    ) -> tuple[Losses, Memory]: ...

    @abstractmethod
    def _step(self) -> Tensor: ...

    def _gather(self, parameter: nn.Parameter, kind: str) -> Tensor:
        """A parameter's whole state. This serves where nothing is sharded."""
        return parameter if kind == WEIGHTS else self.optimizer.state[parameter][kind]

    @torch.no_grad()
    def _scatter(self, parameter: nn.Parameter, kind: str, value: Tensor) -> None:
        if kind == WEIGHTS:
            parameter.copy_(value)
        elif parameter in self.optimizer.state:
            self.optimizer.state[parameter][kind].copy_(value)


class _Gathered(Mapping[str, Tensor]):
    def __init__(self, names: Collection[str], gather: Callable[[str], Tensor]) -> None:
        self._names = names
        self._gather = gather

    def __getitem__(self, name: str) -> Tensor:
        return self._gather(name).detach()

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
