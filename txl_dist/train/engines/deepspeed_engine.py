"""Training on DeepSpeed: ZeRO stages 1 to 3, and stage 0 as plain data parallelism."""

import logging
import math
import os
import warnings
from typing import Any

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
from txl_dist.train.engines.autocast import AutocastEngine
from txl_dist.train.engines.base import (
    Counters,
    Engine,
    EngineSetup,
    Losses,
    MicroBatch,
    Objective,
    adam_for,
)
from txl_dist.train.engines.deepspeed_config import deepspeed_config


def _initialize(objective: Objective, setup: EngineSetup) -> tuple[Any, torch.optim.Optimizer]:
    if not setup.deepspeed_extras:  # a user's settings may well ask for DeepSpeed's reports
        zero.logger.setLevel(logging.ERROR)
    # About the names of the collectives that DeepSpeed calls, and once from every rank.
    warnings.filterwarnings("ignore", category=FutureWarning, module="torch.distributed")
    # Declares none of DeepSpeed's compiled ops available. Otherwise it probes for each, and on a
    # CPU spends a minute compiling a shared-memory op that gloo can do without.
    deepspeed.ops.__compatible_ops__ = {}
    os.environ["LOCAL_RANK"] = str(setup.device.index or 0)  # DeepSpeed's choice of device
    os.environ.pop("OMPI_COMM_WORLD_LOCAL_RANK", None)  # it would insist that the two agree
    deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False, verbose=False)

    parameters = list(objective.parameters())
    config = deepspeed_config(setup, dist.get_world_size(), sum(p.numel() for p in parameters))
    kind, settings = adam_for(setup.optim)
    adam = kind(parameters, **settings)
    try:
        engine, *_ = deepspeed.initialize(model=objective, optimizer=adam, config=config)
    except ValidationError as error:
        name, problem = ".".join(map(str, error.errors()[0]["loc"])), error.errors()[0]["msg"]
        raise UserError(f"--deepspeed_config: DeepSpeed refuses {name}: {problem}.") from None
    return engine, adam


def _forward_and_backward(
    engine: Any, batch: MicroBatch, memory: Memory, weight: float, last: bool
) -> tuple[Losses, Memory]:
    engine.set_gradient_accumulation_boundary(last)
    losses, memory = engine(batch, memory)
    engine.backward(sum(losses.values()) * weight, scale_wrt_gas=False)
    if not last:
        engine.step()  # before the last micro-batch, this only counts
    return losses, memory


class ReplicatedEngine(AutocastEngine):
    """Stage 0. DeepSpeed's own 16-bit optimizers for it take a phantom first step."""

    def __init__(self, model: TransformerXL, setup: EngineSetup) -> None:
        super().__init__(model, setup)
        self._engine, self.adam = _initialize(self.objective, setup)
        self._prime()

    def _forward_and_backward(
        self, batch: MicroBatch, memory: Memory, weight: float, last: bool
    ) -> tuple[Losses, Memory]:
        return _forward_and_backward(self._engine, batch, memory, weight * self._scale, last)

    def _step(self) -> float:
        norm = self._unscale_and_clip(float(nn.utils.get_total_norm(self._gradients())))
        if not math.isfinite(norm):
            self.model.zero_grad()  # Adam passes over a parameter without a gradient
        self._engine.step()
        return norm


class ZeroEngine(Engine):
    """Stages 1 to 3: working weights in the chosen precision, and sharded fp32 masters."""

    def __init__(self, model: TransformerXL, setup: EngineSetup) -> None:
        super().__init__(model, setup)
        if setup.precision == "fp16" and not deepspeed.get_accelerator().is_fp16_supported():
            raise UserError("DeepSpeed has no fp16 on this processor. Set engine.precision=bf16.")
        self._engine, self.adam = _initialize(Objective(model, setup.half_loss), setup)
        self._scaler = self._engine.optimizer.loss_scaler
        self._scaler.raise_error_at_min_scale = False  # the trainer decides when a run has diverged
        self._read_loss_scale()
        self._prime()

    def restore_counters(self, counters: Counters) -> None:
        super().restore_counters(counters)
        if self.counters.loss_scale and self._scaler.dynamic:
            self._scaler.cur_scale = self.counters.loss_scale
            self._scaler.cur_iter = counters.steps_since_overflow
            self._scaler.last_overflow_iter = -1

    def _forward_and_backward(
        self, batch: MicroBatch, memory: Memory, weight: float, last: bool
    ) -> tuple[Losses, Memory]:
        return _forward_and_backward(self._engine, batch, memory, weight, last)

    def _step(self) -> float:
        self._engine.step()
        self._read_loss_scale()
        applied = self._engine.was_step_applied()
        return float(self._engine.get_global_grad_norm()) if applied else math.inf

    def _read_loss_scale(self) -> None:
        if self.counters.loss_scale:
            self.counters.loss_scale = float(self._scaler.cur_scale)

    def _gather(self, parameter: nn.Parameter, kind: str) -> Tensor:
        if kind == WEIGHTS:
            return zero.safe_get_full_fp32_param(parameter)
        return zero.safe_get_full_optimizer_state(parameter, kind)

    def _scatter(self, parameter: nn.Parameter, kind: str, value: Tensor) -> None:
        set_weight, set_moment = zero.safe_set_full_fp32_param, zero.safe_set_full_optimizer_state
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
