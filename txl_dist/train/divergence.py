"""Decides from the training loss whether a run is healthy, or has blown up."""

import math
from dataclasses import dataclass

from txl_dist.config import TrainConfig
from txl_dist.console import log

LEAST_RISE = 1.0  # nats; near a loss of zero, a ratio alone would be noise
LEAST_SHARE = 1 / 3  # of the way back to guessing; harder text after easy text stays below that
SMOOTHING_STEPS = 100  # about the span of the running mean
LASTING_STEPS = 20  # a rise that has lasted this long when the run ends is no passing one


class DivergedError(Exception):
    """Says why a run should not go on. The trainer adds what the user can do."""


@dataclass
class LossHistory:
    """What a checkpoint keeps of the losses so far."""

    smoothed: float | None = None
    best: float = 0.0  # of `smoothed`
    blown_up_at: int | None = None  # if every logged loss since has been too high


class LossMonitor:
    """Compares the logged losses with the best so far. All ranks give it the same numbers."""

    def __init__(self, config: TrainConfig, log_every: int, vocab_size: int) -> None:
        self._config = config
        self._log_every = log_every
        self._guessing = math.log(vocab_size)
        self.history = LossHistory()
        self.is_healthy = False  # whether the latest loss was near the best

    @property
    def limit(self) -> float:
        """The loss above which the run has blown up."""
        ratio = self._config.divergence_ratio
        best = self.history.best
        rise = max(LEAST_RISE, LEAST_SHARE * (self._guessing - best))
        return max(ratio * best, best + rise) if ratio else math.inf

    def observe(self, step: int, loss: float) -> None:
        history = self.history
        self.is_healthy = False
        if not math.isfinite(loss):  # the engine counts these, as skipped updates
            return
        if history.smoothed is None:
            history.smoothed = history.best = loss
        # Halfway, so that the checkpoints of a slow rise do not count as good.
        self.is_healthy = loss <= (history.best + self.limit) / 2
        every = self._log_every
        if step % every:  # the history must not depend on where the run was stopped
            return
        if loss <= self.limit:
            history.blown_up_at = None
            history.smoothed += min(every / SMOOTHING_STEPS, 0.5) * (loss - history.smoothed)
            history.best = min(history.best, history.smoothed)
        elif history.blown_up_at is None:
            history.blown_up_at = step
            log.warning(
                f"The loss has blown up to {loss:.4g} at step {step:,}, from {history.best:.4g}. "
                "The last good checkpoint is kept."
            )

    def check_loss(self, step: int) -> None:
        self._check_not_high_for(step, self._config.divergence_steps)

    def check_skipped(self, step: int, in_a_row: int) -> None:
        if in_a_row >= self._config.max_skipped_steps:
            raise DivergedError(
                f"the {in_a_row} steps up to step {step:,} all had non-finite gradients"
            )

    def check_last_weights(self, step: int, loss: float) -> None:
        """For a run that ends. `loss` is that of its last weights."""
        if not math.isfinite(loss) or loss > max(self.limit, self._guessing):
            raise DivergedError(f"the weights of step {step:,} give a loss of {loss:.4g}")
        self._check_not_high_for(step, LASTING_STEPS)

    def _check_not_high_for(self, step: int, steps: int) -> None:
        since = self.history.blown_up_at
        if since is not None and step - since >= steps and not self.is_healthy:
            raise DivergedError(
                f"from step {since:,} to {step:,} its loss has stayed above {self.limit:.4g} "
                "(see train.divergence_ratio)"
            )
