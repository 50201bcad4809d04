"""Training on DeepSpeed: ZeRO stages 1 to 3, and stage 0 as plain data parallelism.

`ReplicatedEngine` and `FastZeroEngine` never read from the device. `StockZeroEngine` does.
"""

import logging
import math
import os
import warnings
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
import torch.nn.functional as F
from deepspeed import utils as zero
from pydantic import ValidationError
from torch import Tensor, nn

from txl_dist.checkpoint.format import WEIGHTS
from txl_dist.cluster.peers import Peers
from txl_dist.errors import UserError
from txl_dist.model import Memory, TransformerXL
from txl_dist.model.ops import DTYPES
from txl_dist.train.engines import deepspeed_internals as internals
from txl_dist.train.engines.base import Engine, EngineSetup, Forward
from txl_dist.train.engines.deepspeed_config import accumulate_dtype, deepspeed_config
from txl_dist.train.engines.gatherer import WeightGatherer
from txl_dist.train.engines.guard import Counters, total_norm
from txl_dist.train.engines.reducer import GradientReducer
from txl_dist.train.engines.whole import Place, Shard
from txl_dist.train.optim.build import OptimizerBuilder
from txl_dist.train.task import Losses


def _initialize(
    module: nn.Module, optimizer: torch.optim.Optimizer, setup: EngineSetup, peers: Peers
) -> Any:
    needs_fp16 = setup.precision == "fp16" and setup.engine.zero_stage
    if needs_fp16 and not deepspeed.get_accelerator().is_fp16_supported():
        raise UserError("DeepSpeed has no fp16 on this processor. Set engine.precision=bf16.")
    if not setup.deepspeed_extras:  # a user's settings may well ask for DeepSpeed's reports
        zero.logger.setLevel(logging.ERROR)
    # About the names of the collectives that DeepSpeed calls, and once from every rank.
    warnings.filterwarnings("ignore", category=FutureWarning, module="torch.distributed")
    warnings.filterwarnings("ignore", r"barrier\(\): using the device")  # it is this rank's
    os.environ["LOCAL_RANK"] = str(setup.device.index or 0)  # DeepSpeed's choice of device
    os.environ.pop("OMPI_COMM_WORLD_LOCAL_RANK", None)  # it would insist that the two agree
    internals.prepare_process()
    deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False, verbose=False)

    config = deepspeed_config(
        setup, dist.get_world_size(), sum(map(torch.numel, module.parameters()))
    )
    mpu = _as_mpu(peers) if setup.replicas > 1 else None
    try:
        return deepspeed.initialize(model=module, optimizer=optimizer, config=config, mpu=mpu)[0]
    except ValidationError as error:
        name = ".".join(map(str, error.errors()[0]["loc"]))
        problem = error.errors()[0]["msg"]
        raise UserError(f"--deepspeed_config: DeepSpeed refuses {name}: {problem}.") from None


def _alone() -> Any:
    return Peers.in_replica(dist.get_world_size()).process_group


def _as_mpu(peers: Peers) -> object:
    """Tells DeepSpeed that data parallelism is among these ranks only."""
    alone = _alone()
    return SimpleNamespace(
        get_data_parallel_group=lambda: peers.process_group,
        get_data_parallel_rank=lambda: peers.rank,
        get_data_parallel_world_size=lambda: peers.size,
        get_model_parallel_group=lambda: alone,
        get_model_parallel_rank=lambda: 0,
        get_model_parallel_world_size=lambda: 1,
    )


def _forward_and_backward(
    engine: Any, forward: Forward, weight: float | Tensor, last: bool
) -> tuple[Losses, Memory]:
    engine.set_gradient_accumulation_boundary(last)
    losses, memory = engine(forward)
    engine.backward(sum(losses.values()) * weight, scale_wrt_gas=False)
    if not last:
        engine.step()  # before the last micro-batch, this only counts
    return losses, memory


class ReplicatedEngine(Engine):
    """Stage 0, under autocast, since DeepSpeed's 16-bit optimizers for it take a spurious step."""

    def __init__(self, model: TransformerXL, setup: EngineSetup, build: OptimizerBuilder) -> None:
        super().__init__(model, setup, build, autocast=True)
        self._engine = _initialize(self.module, self.optimizer, setup, self.peers)
        self._init_optimizer_state(
            self._flat_shards([*self.module.parameters()], is_replicated=True)
        )

    def own_shards_changed(self) -> None:
        for flat, shard in zip(self.module.parameters(), self.own_shards(), strict=True):
            flat.detach().copy_(self._joined(shard))
        super().own_shards_changed()

    def _forward_and_backward(
        self, forward: Forward, weight: float, last: bool
    ) -> tuple[Losses, Memory]:
        scaled = weight * self.guard.loss_scale
        return _forward_and_backward(self._engine, forward, scaled, last)

    def _step(self) -> Tensor:
        gradients = [group["params"][0].grad for group in self.optimizer.param_groups]
        norm = self.guard.prepare(total_norm(gradients))
        self._engine.step()
        return norm


class FastZeroEngine(Engine):
    """Stages 1 and 2. DeepSpeed shards the fp32 masters and the optimizer's state, and steps.

    `GradientReducer` and `WeightGatherer` communicate behind the backward and the forward pass,
    and `UpdateGuard` checks the gradients.
    """

    def __init__(self, model: TransformerXL, setup: EngineSetup, build: OptimizerBuilder) -> None:
        super().__init__(model, setup, build)
        self._engine = _initialize(self.module, self.optimizer, setup, self.peers)
        flats = list(self.module.parameters())
        self._master_of = dict(zip(flats, internals.fp32_shards(self._engine), strict=True))
        internals.turn_off_reduction_and_overflow_check(self._engine)
        self._reducer = GradientReducer(
            flats,
            self.peers,
            reduce_dtype=self._engine.communication_data_type,
            accumulate_dtype=DTYPES[accumulate_dtype(setup)],
            overlap=self._engine.zero_overlap_comm(),
        )
        assert self.flat
        self._gatherer = WeightGatherer(flats, self.peers)
        if self.peers.size > 1:
            internals.turn_off_all_gather(self._engine, self.peers.rank, _alone())
            self.flat.set_wait(self._gatherer.wait_for)
        self._init_optimizer_state(self._flat_shards([*self._master_of.values()]))

    def own_shards_changed(self) -> None:
        for flat, master in self._master_of.items():
            flat.data.chunk(self.peers.size)[self.peers.rank].copy_(master.detach())
        self._gatherer.is_stale = True
        super().own_shards_changed()

    def discard_gradients(self) -> None:
        super().discard_gradients()
        self._reducer.discard()
        with suppress(RuntimeError):  # the error that cut the step short is the one to report
            self._gatherer.discard()

    def _forward_and_backward(
        self, forward: Forward, weight: float, last: bool
    ) -> tuple[Losses, Memory]:
        self._reducer.enabled = last or self.setup.engine.zero_stage == 2
        scaled = weight / self.peers.size * self.guard.loss_scale
        return _forward_and_backward(self._engine, forward, scaled, last)

    def _step(self) -> Tensor:
        shards = self._reducer.take_shards()
        squared = total_norm(shards).square()
        if self.peers.size > 1:
            dist.all_reduce(squared, group=self.peers.process_group)
        norm = self.guard.prepare(squared.sqrt())
        internals.set_reduced_gradients(self._engine, shards)
        self._engine.step()
        self._gatherer.is_stale = True
        return norm

    def _own_share(self, parameter: nn.Parameter, kind: str) -> Tensor:
        master = self._master_of[parameter]
        return master.detach() if kind == WEIGHTS else self.optimizer.state[master][kind]

    def _gather(self, parameter: nn.Parameter, kind: str) -> Tensor:
        return self._joined(self._own_share(parameter, kind))

    def _scatter(self, parameter: nn.Parameter, kind: str, value: Tensor) -> None:
        self._own_share(parameter, kind).copy_(value.chunk(self.peers.size)[self.peers.rank])


class StockZeroEngine(Engine):
    """ZeRO as DeepSpeed ships it, whose host reads each step's norm and overflow flag."""

    def __init__(self, model: TransformerXL, setup: EngineSetup, build: OptimizerBuilder) -> None:
        super().__init__(model, setup, build)
        self._engine = _initialize(self.module, self.optimizer, setup, self.peers)
        internals.go_on_at_least_loss_scale(self._engine)  # the trainer judges divergence
        self.guard.loss_scale.fill_(internals.loss_scale(self._engine))
        self.guard.norm_in_step = lambda: self._on_device(internals.norm_within_step(self._engine))
        self._init_optimizer_state(self._describe_shards())
        if self.flat:
            internals.link_optimizer_state(self._engine)

    def load_counters(self, counters: Counters) -> None:
        super().load_counters(counters)
        scale = float(self.guard.loss_scale)
        internals.set_loss_scale(self._engine, scale, counters.steps_since_overflow)

    def _forward_and_backward(
        self, forward: Forward, weight: float, last: bool
    ) -> tuple[Losses, Memory]:
        return _forward_and_backward(self._engine, forward, weight, last)

    def _step(self) -> Tensor:
        self._engine.step()
        self.guard.loss_scale.fill_(internals.loss_scale(self._engine))
        applied = self._engine.was_step_applied()
        return self._on_device(self._engine.get_global_grad_norm() if applied else math.inf)

    def _describe_shards(self) -> list[Shard]:
        if self.flat:
            return self._flat_shards(internals.fp32_shards(self._engine))
        name_of = {parameter: name for name, parameter in self.parameters.items()}
        ranks = range(dist.get_world_size())
        shards = []
        for tensor, parts in internals.stage_3_shards(self._engine):
            places = {}
            start = 0
            for parameter, elements, size in parts:
                counts = [min(max(elements - rank * size, 0), size) for rank in ranks]
                places[name_of[parameter]] = Place(start, counts)
                start += size
            shards.append(Shard(tensor, places, self.peers))
        return shards

    def _on_device(self, norm: Tensor | float) -> Tensor:
        return torch.as_tensor(norm, dtype=torch.float32, device=self.setup.device)

    def _gather(self, parameter: nn.Parameter, kind: str) -> Tensor:
        if kind == WEIGHTS:
            return zero.safe_get_full_fp32_param(parameter)
        return zero.safe_get_full_optimizer_state(parameter, kind)

    def _scatter(self, parameter: nn.Parameter, kind: str, value: Tensor) -> None:
        set_weight = zero.safe_set_full_fp32_param
        set_moment = zero.safe_set_full_optimizer_state
        if self.setup.engine.zero_stage == 3:
            # The `full` setters fail here unless the ranks divide the tensor.
            set_weight = zero.safe_set_local_fp32_param
            set_moment = zero.safe_set_local_optimizer_state
            ranks = dist.get_world_size()
            padded = F.pad(value.flatten(), (0, -value.numel() % ranks))
            value = padded.chunk(ranks)[dist.get_rank()]
        if kind == WEIGHTS:
            set_weight(parameter, value)
        else:
            set_moment(parameter, value, kind)
