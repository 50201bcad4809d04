"""Gathers a step's metrics from all ranks, for the logs and the progress bar."""

from collections.abc import Callable
from statistics import fmean

from torch import Tensor

from txl_dist import files
from txl_dist.analysis.attention import Observation
from txl_dist.cluster.group import Group
from txl_dist.config import Config, to_yaml
from txl_dist.console import log
from txl_dist.data.corpus import Corpus
from txl_dist.inference.evaluate import Score, in_metric
from txl_dist.model.counts import training_flops_per_token
from txl_dist.train.engines.guard import Counters
from txl_dist.train.metrics.throughput import ThroughputMeter, peak_flops, peak_memory_gib
from txl_dist.train.metrics.writers import LogWriter
from txl_dist.train.task import Losses


class MetricsLogger:
    """Logs the `steps` of this start. Every rank calls every method, and only rank 0 writes."""

    def __init__(
        self, config: Config, corpus: Corpus, group: Group, steps: range, precision: str
    ) -> None:
        self._group = group
        self._metric = corpus.tokenizer.metric
        self._caveat = corpus.caveat
        self._logs: LogWriter
        # What an earlier start logged at the step that this one resumes from.
        self.already_logged = group.run_on_rank0(lambda: self._open(config, steps))
        self.meter = ThroughputMeter(
            tokens_per_step=config.train.batch_size * config.train.tgt_len,
            flops_per_token=training_flops_per_token(config),
            peak=group.world_size * peak_flops(group.device, precision),
        )

    def training(
        self, step: int, losses: list[Losses], lr: float, norm: Tensor | None, counters: Counters
    ) -> str:
        """Logs a step, given each micro-batch's losses. Returns a note for the progress bar."""
        own = {name: fmean(float(each[name]) for each in losses) for name in losses[0]}
        by_rank, memories = zip(
            *self._group.gather((own, peak_memory_gib(self._group.device))), strict=True
        )
        means = {name: fmean(each[name] for each in by_rank) for name in own}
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
        return f"{self.format_loss(mean)}  {values['perf/tokens_per_s']:,.0f} tokens/s"

    def validation(self, step: int, score: Score) -> None:
        self._write(lambda: self._logs.scalars(step, self._losses("valid", score.loss)))
        result = f"{self.format_loss(score.loss)} on {score.tokens:,} tokens{self._caveat}"
        log.info(f"step {step:,}: valid {result}")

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

    def format_loss(self, loss: float) -> str:
        return f"loss {loss:.4f}  {self._metric} {in_metric(loss, self._metric):.3f}"

    def _open(self, config: Config, steps: range) -> dict[str, float]:
        folder = files.user_path(config.run.dir)
        self._logs = LogWriter(folder, steps.start - 1)
        if steps:
            files.replace_text(folder / "config.yaml", to_yaml(config))
            # At the next step, so that a restart replaces it.
            self._logs.text(steps.start, "config", to_yaml(config))
        return self._logs.at_resumed_step

    def _losses(self, split: str, loss: float) -> dict[str, float]:
        return {f"{split}/loss": loss, f"{split}/{self._metric}": in_metric(loss, self._metric)}

    def _write(self, write: Callable[[], None]) -> None:
        with self._group.sync_errors():
            if self._group.is_rank0:
                write()
