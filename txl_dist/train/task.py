"""What training minimises."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from txl_dist.config import Config
from txl_dist.model import Memory, TransformerXL

Batch = dict[str, Tensor]  # each with the lanes as its first axis, and of one shape at every step
Losses = dict[str, Tensor]  # "loss" and any auxiliary ones; training lowers their sum
TARGET_WEIGHTS = "target_weights"  # in a batch of a corpus with prompts
MEAN_WEIGHT = "mean_weight"  # beside the losses: it has no gradient, and divides the logged "loss"


class Task:
    """Turns a batch into losses. This one predicts the next token: subclass it for another.

    Args:
        config: The run's whole `Config`.

    Example:
        >>> class WithPenalty(Task):
        ...     def losses(self, model, batch, memory, **options):
        ...         losses, memory = super().losses(model, batch, memory, **options)
        ...         return losses | {"size": 1e-3 * model.u_and_v.square().mean()}, memory
    """

    # The trainer sets it: from ids to the ranks by frequency that `model.cutoffs` refer to.
    rank_of: Callable[[Tensor], Tensor] = staticmethod(lambda ids: ids)

    def __init__(self, config: Config) -> None:
        self.config = config

    def losses(
        self, model: TransformerXL, batch: Batch, memory: Memory, **options: Any
    ) -> tuple[Losses, Memory]:
        """A micro-batch's losses, each a mean over its lanes, and its next memory.

        Pass `options` on to the model: they hold the dropout seeds and the softmax's fixed shapes.
        """
        nll, memory, auxiliary = model(
            batch["tokens"], batch["targets"], memory, starts=batch.get("starts"), **options
        )
        return self.mean_loss(nll, batch) | auxiliary, memory

    def mean_loss(self, nll: Tensor, batch: Batch) -> Losses:
        """Averages each target's loss [B, T]. It leaves out prompts, and follows `half_loss`."""
        first = nll.size(1) // 2 if self.config.train.half_loss else 0
        if TARGET_WEIGHTS not in batch:
            return {"loss": nll[:, first:].mean()}
        # Dividing by their sum here would make the run depend on how the lanes are shared out.
        weights = batch[TARGET_WEIGHTS][:, first:].to(nll.device)
        return {"loss": (nll[:, first:] * weights).mean(), MEAN_WEIGHT: weights.mean()}

    def tail_targets(self, batch: Batch) -> list[int]:
        """How many of a micro-batch's targets each tail of the adaptive softmax has."""
        tails = self.config.model.cluster_ranges[1:]
        if not tails:
            return []
        targets = self.rank_of(batch["targets"]).numpy()
        return [int(((targets >= tail.start) & (targets < tail.stop)).sum()) for tail in tails]
