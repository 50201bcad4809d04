"""Muon (Jordan et al. 2024), with each update scaled to Adam's size (Liu et al. 2025)."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from txl_dist.config import OptimConfig
from txl_dist.train.optim.state import DECLARATION

QUINTIC = (3.4445, -4.7750, 2.0315)  # Jordan's: the steepest at 0 that keeps values near 1
ITERATIONS = 5
ADAM_RMS = 0.2  # the typical root mean square of Adam's update


def orthogonalise(matrix: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """The matrix with its singular values moved near 1, by Newton-Schulz iterations in `dtype`."""
    if matrix.size(0) > matrix.size(1):  # the smaller Gram matrix is cheaper
        return orthogonalise(matrix.T, dtype).T
    a, b, c = QUINTIC
    x = (matrix / matrix.norm().clamp(min=1e-12)).to(dtype)
    for _ in range(ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.to(matrix.dtype)


class Muon(torch.optim.Optimizer):
    """Muon for the matrices of the layers and compressors, and AdamW for all other parameters.

    Like torch's fused optimizers, it divides gradients by its attribute `grad_scale` and does
    nothing if `found_inf`, without reading either from the device.
    """

    def __init__(
        self, model: nn.Module, optim: OptimConfig, dtype: torch.dtype = torch.float32
    ) -> None:
        matrices = {
            module.weight
            for name, module in model.named_modules()
            if isinstance(module, nn.Linear) and name.startswith(("layers.", "compressors."))
        }
        groups: list[dict[str, Any]] = [
            {"params": [p for p in model.parameters() if p in matrices]},
            {
                "params": [p for p in model.parameters() if p not in matrices],
                DECLARATION: ["exp_avg", "exp_avg_sq"],
                "lr": optim.lr * optim.adam_lr_ratio,
            },
        ]
        super().__init__(groups, {"lr": optim.lr, "fused": True})
        self.optim = optim
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        decision = {name: getattr(self, name, None) for name in ("grad_scale", "found_inf")}
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if DECLARATION in group:
                self._adamw(weights, group["lr"], decision)
            else:
                for weight in weights:
                    self._muon(weight, group["lr"], **decision)

    def _muon(
        self, weight: Tensor, lr: Any, grad_scale: Tensor | None, found_inf: Tensor | None
    ) -> None:
        assert weight.grad is not None
        state = self.state[weight]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        gradient = weight.grad if grad_scale is None else weight.grad / grad_scale
        applies = weight.new_ones(()) if found_inf is None else 1 - found_inf.to(weight.device)
        gradient = gradient.where(applies.bool(), 0)
        momentum = state["momentum_buffer"].lerp_(gradient, applies * (1 - self.optim.momentum))
        update = orthogonalise(gradient.lerp(momentum, self.optim.momentum), self.dtype)  # Nesterov
        update.mul_(ADAM_RMS * max(weight.shape) ** 0.5).add_(weight, alpha=self.optim.weight_decay)
        weight.addcmul_(update, applies * lr, value=-1)

    def _adamw(self, weights: list[Any], lr: Any, decision: dict[str, Any]) -> None:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight] = {
                    "step": weight.new_zeros(()),
                    "exp_avg": torch.zeros_like(weight),
                    "exp_avg_sq": torch.zeros_like(weight),
                }
        kinds = ("exp_avg", "exp_avg_sq", "step")
        first, second, steps = ([self.state[weight][kind] for weight in weights] for kind in kinds)
        optim = self.optim
        adamw(
            weights, [weight.grad for weight in weights], first, second, [], steps,
            lr=lr, beta1=optim.beta1, beta2=optim.beta2, eps=optim.eps,
            weight_decay=optim.weight_decay, amsgrad=False, maximize=False, fused=True, **decision,
        )  # fmt: skip
