"""Clipping, the loss scale and the skipping of bad updates, all decided on the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from txl_dist.train.engines.spikes import SpikeDetector

FIRST_LOSS_SCALE_POWER = 16
LOSS_SCALE_WINDOW = 1000  # the scale doubles after this many steps without an overflow


@dataclass
class Counters:
    """An engine's state apart from its tensors."""

    updates: int = 0  # the optimizer's step count
    skipped: int = 0  # spikes included
    skipped_in_a_row: int = 0  # for non-finite gradients
    loss_scale: float | None = None  # in fp16 only
    steps_since_overflow: int = 0
    spikes: int = 0
    recent_norms: list[float] = field(default_factory=list)  # with `optim.spike_threshold`


def total_norm(gradients: Sequence[Tensor]) -> Tensor:
    if gradients[0].is_cpu:  # its running sum in fp32 loses digits over a long tensor
        gradients = [part for whole in gradients for part in whole.flatten().split(1 << 20)]
    return nn.utils.get_total_norm(gradients)


class UpdateGuard:
    """Keeps the `Counters` in tensors, and changes them in place. Only `read` waits for them."""

    def __init__(
        self, clip: float, scales_loss: bool, device: torch.device, spike_threshold: float = 0
    ) -> None:
        self._clip = clip
        self._scales_loss = scales_loss
        first_scale = 2.0**FIRST_LOSS_SCALE_POWER if scales_loss else 1.0
        self.loss_scale = torch.tensor(first_scale, device=device)
        self.counts = torch.zeros(5, dtype=torch.long, device=device)
        self._spikes = SpikeDetector(spike_threshold, device) if spike_threshold else None
        self._is_spike = torch.zeros((), dtype=torch.bool, device=device)
        # For an engine that clips by itself, and so never calls `prepare`.
        self.norm_in_step: Callable[[], Tensor] | None = None

    @property
    def tensors(self) -> list[Tensor]:
        return [self.counts, self.loss_scale, *([self._spikes.norms] if self._spikes else [])]

    def attach(self, optimizer: torch.optim.Optimizer) -> None:
        """A fused optimizer applies `prepare`'s decision itself. For any other, the host does."""
        self._is_fused = all(group.get("fused") for group in optimizer.param_groups)
        # As torch's GradScaler drives a fused optimizer, by two attributes.
        self._decision: dict[str, Any] = vars(optimizer) if self._is_fused else {}
        self._skipped: dict[Tensor, Tensor] = {}

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._spikes and self.norm_in_step:  # on the host, where an offloaded optimizer runs
            skip = self._judge(self.norm_in_step()).float().cpu()
            self._decision.update(grad_scale=torch.ones(()), found_inf=skip)
        if self._decision and not self._is_fused:
            self._unscale_or_skip(optimizer)

    def after_step(self) -> None:
        for parameter, gradient in self._skipped.items():  # FairScale's are views of its buckets
            parameter.grad = gradient
        self._skipped.clear()

    def _judge(self, norm: Tensor) -> Tensor:
        """Whether the update must be skipped."""
        if self._spikes:
            self._is_spike.copy_(self._spikes.is_spike(norm))
        return ~norm.isfinite() | self._is_spike

    def _unscale_or_skip(self, optimizer: torch.optim.Optimizer) -> None:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if self._decision["found_inf"]:  # a parameter without a gradient is not updated
                    self._skipped[parameter] = parameter.grad
                    parameter.grad = None
                else:
                    parameter.grad /= self._decision["grad_scale"]

    def prepare(self, scaled_norm: Tensor) -> Tensor:
        """Has the optimizer's next step unscale and clip, or do nothing. Returns the true norm.

        The loss scale moves by the rule of DeepSpeed's ZeRO.
        """
        norm = scaled_norm / self.loss_scale
        finite = norm.isfinite()
        excess = ((norm + 1e-6) / self._clip).clamp(min=1) if self._clip else 1.0
        self._decision.update(
            grad_scale=self.loss_scale * excess, found_inf=self._judge(norm).float()
        )
        if self._scales_loss:
            since_overflow = self.counts[3]
            doubles = (since_overflow > 0) & (since_overflow % LOSS_SCALE_WINDOW == 0)
            self.loss_scale.mul_(torch.where(finite, 1.0 + doubles, 0.5)).clamp_(min=1)
        return norm

    def count(self, norm: Tensor) -> None:
        """Counts an update, or a skipped one if its norm is a spike or not finite."""
        updates, skipped, skipped_in_a_row, since_overflow, spikes = self.counts
        finite = norm.isfinite()
        is_spike = self._is_spike & finite
        updates += finite & ~is_spike
        skipped += ~finite | is_spike
        spikes += is_spike
        if self._spikes:
            self._spikes.add(norm)
        skipped_in_a_row.add_(1).mul_(~finite)
        since_overflow.add_(1).mul_(finite)

    def read(self) -> Counters:
        updates, skipped, skipped_in_a_row, since_overflow, spikes = self.counts.tolist()
        loss_scale = float(self.loss_scale) if self._scales_loss else None
        norms = [norm for norm in self._spikes.norms.tolist() if norm] if self._spikes else []
        return Counters(
            updates, skipped, skipped_in_a_row, loss_scale, since_overflow, spikes, norms
        )

    def write(self, counters: Counters) -> None:
        counts = [counters.updates, counters.skipped, counters.skipped_in_a_row]
        self.counts.copy_(torch.tensor([*counts, counters.steps_since_overflow, counters.spikes]))
        if self._spikes:
            self._spikes.load(counters.recent_norms)
        if self._scales_loss and counters.loss_scale:  # a run may move into or out of fp16
            self.loss_scale.fill_(counters.loss_scale)
