"""The base of engines that keep whole fp32 weights and compute in 16 bits under autocast."""

import math

import torch
from torch import Tensor, nn

from txl_dist.checkpoint.format import WEIGHTS
from txl_dist.model import TransformerXL
from txl_dist.model.precision import DTYPES
from txl_dist.train.engines.base import LOSS_SCALE_WINDOW, Engine, EngineSetup, Objective


class AutocastEngine(Engine):
    """Their libraries neither measure the gradient nor guard against a bad one, so this does."""

    def __init__(self, model: TransformerXL, setup: EngineSetup) -> None:
        super().__init__(model.to(setup.device), setup)
        autocast = None if setup.precision == "fp32" else DTYPES[setup.precision]
        self.objective = Objective(model, setup.half_loss, autocast)

    @property
    def _scale(self) -> float:
        return self.counters.loss_scale or 1.0

    def _gradients(self) -> list[Tensor]:
        """Those that this rank's optimizer applies."""
        return [p.grad for group in self.adam.param_groups for p in group["params"]]

    def _unscale_and_clip(self, scaled_norm: float) -> float:
        """Also moves the loss scale, by the rule of DeepSpeed's ZeRO. Returns the true norm."""
        norm, clip, counters = scaled_norm / self._scale, self.setup.optim.clip, self.counters
        factor = (min(clip / (norm + 1e-6), 1.0) if clip else 1.0) / self._scale
        if math.isfinite(norm) and factor != 1.0:
            torch._foreach_mul_(self._gradients(), factor)
        if counters.loss_scale and not math.isfinite(norm):
            counters.loss_scale = max(counters.loss_scale / 2, 1.0)
        elif counters.loss_scale and (calm := counters.steps_since_overflow):
            counters.loss_scale *= 2 if calm % LOSS_SCALE_WINDOW == 0 else 1
        return norm

    def _gather(self, parameter: nn.Parameter, kind: str) -> Tensor:
        return parameter if kind == WEIGHTS else self.adam.state[parameter][kind]

    @torch.no_grad()
    def _scatter(self, parameter: nn.Parameter, kind: str, value: Tensor) -> None:
        if kind == WEIGHTS:
            parameter.copy_(value)
        elif parameter in self.adam.state:
            self.adam.state[parameter][kind].copy_(value)
