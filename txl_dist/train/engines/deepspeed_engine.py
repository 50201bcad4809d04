"""Training on DeepSpeed: ZeRO stages 1 to 3, and stage 0 as plain data parallelism.

`ReplicatedEngine` and `ShardedEngine` never read from the device. `ZeroEngine` does, at every step.
"""

import logging
import math
import os
import warnings
from contextlib import suppress
from importlib import import_module
from typing import Any
from unittest import mock

import deepspeed
import torch
import torch.distributed as dist
import torch.nn.functional as F
from deepspeed import utils as zero
from pydantic import ValidationError
from torch import Tensor, nn

from txl_dist.checkpoint.format import WEIGHTS
from txl_dist.errors import UserError
from txl_dist.model import Memory, TransformerXL
from txl_dist.model.ops import DTYPES
from txl_dist.train.engines.base import Engine, EngineSetup, Forward
from txl_dist.train.engines.deepspeed_config import accumulate_dtype, deepspeed_config
from txl_dist.train.engines.guard import Counters, total_norm
from txl_dist.train.engines.reducer import GradientReducer
from txl_dist.train.engines.whole import Place, Shard
from txl_dist.train.optim.build import OptimizerBuilder
from txl_dist.train.task import Losses


def _initialize(module: nn.Module, optimizer: torch.optim.Optimizer, setup: EngineSetup) -> Any:
    needs_fp16 = setup.precision == "fp16" and setup.engine.zero_stage
    if needs_fp16 and not deepspeed.get_accelerator().is_fp16_supported():
        raise UserError("DeepSpeed has no fp16 on this processor. Set engine.precision=bf16.")
    if not setup.deepspeed_extras:  # a user's settings may well ask for DeepSpeed's reports
        zero.logger.setLevel(logging.ERROR)
    # About the names of the collectives that DeepSpeed calls, and once from every rank.
    warnings.filterwarnings("ignore", category=FutureWarning, module="torch.distributed")
    warnings.filterwarnings("ignore", r"barrier\(\): using the device")  # it is this rank's
    # Declares none of DeepSpeed's compiled ops available. Otherwise it probes for each, and on a
    # CPU spends a minute compiling a shared-memory op that gloo can do without.
    deepspeed.ops.__compatible_ops__ = {}
    os.environ["LOCAL_RANK"] = str(setup.device.index or 0)  # DeepSpeed's choice of device
    os.environ.pop("OMPI_COMM_WORLD_LOCAL_RANK", None)  # it would insist that the two agree
    # These may still refer to the process group of an earlier run in this process.
    deepspeed.comm.comm.cdb = deepspeed.utils.groups._WORLD_GROUP = None
    deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False, verbose=False)

    # DeepSpeed imports its Muon, whose `torch.compile` would spend seconds importing Inductor.
    with suppress(ImportError), mock.patch.object(torch, "compile", _uncompiled):
        import_module("deepspeed.runtime.zero.muon.muon_optimizer")

    config = deepspeed_config(
        setup, dist.get_world_size(), sum(map(torch.numel, module.parameters()))
    )
    try:
        return deepspeed.initialize(model=module, optimizer=optimizer, config=config)[0]
    except ValidationError as error:
        name = ".".join(map(str, error.errors()[0]["loc"]))
        problem = error.errors()[0]["msg"]
        raise UserError(f"--deepspeed_config: DeepSpeed refuses {name}: {problem}.") from None


def _uncompiled(function: Any = None, **options: Any) -> Any:
    return function or _uncompiled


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
        self._engine = _initialize(self.module, self.optimizer, setup)
        self._init_optimizer_state(
            self._flat_shards([*self.module.parameters()], is_replicated=True)
        )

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


class ShardedEngine(Engine):
    """Stages 1 and 2, with gradients reduced by `GradientReducer` and checked by `UpdateGuard`.

    DeepSpeed shards the fp32 masters and the optimizer's state, steps, and all-gathers weights.
    """

    def __init__(self, model: TransformerXL, setup: EngineSetup, build: OptimizerBuilder) -> None:
        super().__init__(model, setup, build)
        self._engine = _initialize(self.module, self.optimizer, setup)
        self._zero = self._engine.optimizer
        self._groups = self.optimizer.param_groups
        flats = list(self.module.parameters())
        self._master_of = dict(zip(flats, self._zero.single_partition_of_fp32_groups, strict=True))

        for hook in self._zero._grad_acc_hooks:
            hook.remove()
        self._engine.enable_backward_allreduce = False
        self._zero.check_grad_overflow = False  # in fp16 it has no setting
        self._reducer = GradientReducer(
            flats,
            reduce_dtype=self._engine.communication_data_type,
            accumulate_dtype=DTYPES[accumulate_dtype(setup)],
            overlap=self._engine.zero_overlap_comm(),
        )
        self._init_optimizer_state(self._flat_shards([*self._master_of.values()]))

    def discard_gradients(self) -> None:
        super().discard_gradients()
        self._reducer.discard()
        self.optimizer.param_groups = self._groups  # DeepSpeed swaps them while it steps

    def _forward_and_backward(
        self, forward: Forward, weight: float, last: bool
    ) -> tuple[Losses, Memory]:
        self._reducer.enabled = last or self.setup.engine.zero_stage == 2
        scaled = weight / dist.get_world_size() * self.guard.loss_scale
        return _forward_and_backward(self._engine, forward, scaled, last)

    def _step(self) -> Tensor:
        shards = self._reducer.take_shards()
        squared = total_norm(shards).square()
        if dist.get_world_size() > 1:
            dist.all_reduce(squared)
        norm = self.guard.prepare(squared.sqrt())
        self._zero.averaged_gradients.update({i: [shard] for i, shard in enumerate(shards)})
        self._engine.step()
        return norm

    def _own_share(self, parameter: nn.Parameter, kind: str) -> Tensor:
        master = self._master_of[parameter]
        return master.detach() if kind == WEIGHTS else self.optimizer.state[master][kind]

    def _gather(self, parameter: nn.Parameter, kind: str) -> Tensor:
        share = self._own_share(parameter, kind)
        whole = share.new_empty(parameter.shape)
        deepspeed.comm.all_gather_into_tensor(whole, share)
        return whole

    def _scatter(self, parameter: nn.Parameter, kind: str, value: Tensor) -> None:
        self._own_share(parameter, kind).copy_(value.chunk(dist.get_world_size())[dist.get_rank()])


class ZeroEngine(Engine):
    """ZeRO as DeepSpeed ships it, for stage 3, offload, and a user's own loss scaling."""

    def __init__(self, model: TransformerXL, setup: EngineSetup, build: OptimizerBuilder) -> None:
        super().__init__(model, setup, build)
        self._engine = _initialize(self.module, self.optimizer, setup)
        self._scaler = self._engine.optimizer.loss_scaler
        self._scaler.raise_error_at_min_scale = False  # the trainer decides when a run has diverged
        self.guard.loss_scale.fill_(self._scaler.cur_scale)
        self.guard.norm_in_step = lambda: self._on_device(self._engine.optimizer._global_grad_norm)
        self._init_optimizer_state(self._shards())
        if self.flat:  # DeepSpeed links the state after the first group's step, before the others'
            self._engine.optimizer._relink_hp_params_optimizer_state()

    def load_counters(self, counters: Counters) -> None:
        super().load_counters(counters)
        if self._scaler.dynamic:
            self._scaler.cur_scale = float(self.guard.loss_scale)
            self._scaler.cur_iter = counters.steps_since_overflow
            self._scaler.last_overflow_iter = -1

    def _forward_and_backward(
        self, forward: Forward, weight: float, last: bool
    ) -> tuple[Losses, Memory]:
        return _forward_and_backward(self._engine, forward, weight, last)

    def _step(self) -> Tensor:
        self._engine.step()
        self.guard.loss_scale.fill_(self._scaler.cur_scale)
        applied = self._engine.was_step_applied()
        return self._on_device(self._engine.get_global_grad_norm() if applied else math.inf)

    def _shards(self) -> list[Shard]:
        optimizer = self._engine.optimizer
        if self.flat:
            return self._flat_shards(optimizer.single_partition_of_fp32_groups)
        # Stage 3 pads each parameter to equal parts, and a shard joins one part of each.
        name_of = {parameter: name for name, parameter in self.parameters.items()}
        ranks = range(dist.get_world_size())
        shards = []
        for tensor, parameters in zip(
            optimizer.fp32_partitioned_groups_flat, optimizer.fp16_groups, strict=True
        ):
            places = {}
            start = 0
            for parameter in parameters:
                size = parameter.partition_numel()
                counts = [min(max(parameter.ds_numel - rank * size, 0), size) for rank in ranks]
                places[name_of[parameter]] = Place(start, counts)
                start += size
            shards.append(Shard(tensor, places))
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
