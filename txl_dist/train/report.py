"""Tells the logs and the progress bar how training goes."""

from collections.abc import Callable
from statistics import fmean

from torch import Tensor

from txl_dist import console, files
from txl_dist.analysis.attention import Observation
from txl_dist.cluster.group import Group
from txl_dist.config import to_yaml
from txl_dist.inference.evaluate import Score, in_metric
from txl_dist.model.counts import training_flops_per_token
from txl_dist.train.engines.base import Losses
from txl_dist.train.engines.guard import Counters
from txl_dist.train.logs import Logs
from txl_dist.train.meter import Meter, peak_flops, peak_memory_gib
from txl_dist.train.plan import RunPlan


class Reporter:
    """Every rank calls every method. Only rank 0 writes."""

    def __init__(self, plan: RunPlan, group: Group) -> None:
        self._group, self._metric = group, plan.corpus.tokenizer.metric
        self._caveat = plan.corpus.caveat
        self._logs: Logs
        # What an earlier start logged at the step that this one resumes from.
        self.already_logged = group.on_leader(lambda: self._open(plan))
        train = plan.config.train
        self.meter = Meter(
            tokens_per_step=train.batch_size * train.tgt_len,
            flops_per_token=training_flops_per_token(plan.config),
            peak=group.size * peak_flops(group.device, plan.setup.precision),
        )

    def training(
        self, step: int, losses: list[Losses], lr: float, norm: Tensor | None, counters: Counters
    ) -> str:
        """Logs a step, given each micro-batch's losses. Returns a note for the progress bar."""
        own = {name: fmean(float(each[name]) for each in losses) for name in losses[0]}
        everyones, memories = zip(
            *self._group.gather((own, peak_memory_gib(self._group.device))), strict=True
        )
        means = {name: fmean(each[name] for each in everyones) for name in own}
        mean = means.pop("loss")
        values = {
            **self._losses("train", mean),
            **{f"auxiliary/{name}": value for name, value in means.items()},
            "optim/lr": lr,
            **({} if norm is None else {"optim/grad_norm": float(norm)}),
            "optim/loss_scale": counters.loss_scale or 1.0,
            "optim/skipped_steps": counters.skipped,
            **self.meter.read(),
            "perf/peak_memory_gib": max(memories),
        }
        self._write(lambda: self._logs.scalars(step, values))
        return f"{self.phrase(mean)}  {values['perf/tokens_per_s']:,.0f} tokens/s"

    def validation(self, step: int, score: Score) -> None:
        self._write(lambda: self._logs.scalars(step, self._losses("valid", score.loss)))
        result = f"{self.phrase(score.loss)} on {score.tokens:,} tokens{self._caveat}"
        console.say(f"step {step:,}: valid {result}")

    def text(self, step: int, tag: str, text: str) -> None:
        self._write(lambda: self._logs.text(step, tag, text))

    def attention(self, step: int, observe: Callable[[], Observation]) -> None:
        def write() -> None:
            from txl_dist.analysis.plots import distance_plot  # matplotlib is slow to import

            seen = observe()
            self._logs.scalars(step, {f"attention/{part}": v for part, v in seen.shares.items()})
            self._logs.image(step, "attention/by_distance", distance_plot(seen))

        self._write(write)

    def sync(self) -> None:
        self._write(lambda: self._logs.sync())

    def phrase(self, loss: float) -> str:
        return f"loss {loss:.4f}  {self._metric} {in_metric(loss, self._metric):.3f}"

    def _open(self, plan: RunPlan) -> dict[str, float]:
        self._logs = Logs(plan.folder, plan.first_step)
        if plan.first_step < plan.last_step:
            resolved = to_yaml(plan.config)
            files.replace_text(plan.folder / "config.yaml", resolved)
            # At the next step, so that a restart replaces it.
            self._logs.text(plan.first_step + 1, "config", resolved)
        return self._logs.at_resumed_step

    def _losses(self, split: str, loss: float) -> dict[str, float]:
        return {f"{split}/loss": loss, f"{split}/{self._metric}": in_metric(loss, self._metric)}

    def _write(self, write: Callable[[], None]) -> None:
        with self._group.together():
            if self._group.is_leader:
                write()
