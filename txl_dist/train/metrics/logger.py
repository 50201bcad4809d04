"""Gathers a step's metrics from all ranks, for the logs and the progress bar."""

import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from statistics import median_low

import numpy as np
from torch import Tensor

from txl_dist.analysis.attention import Observation
from txl_dist.checkpoint.run_dir import RunDir
from txl_dist.cluster.group import Group
from txl_dist.cluster.stop import STOP
from txl_dist.config import Config, to_yaml
from txl_dist.config.record import RunRecord
from txl_dist.config.schedule import StepRange, learning_rate
from txl_dist.console import log, survived
from txl_dist.data.corpus import Corpus
from txl_dist.inference.evaluate import Score, in_metric
from txl_dist.model.counts import training_flops_per_token
from txl_dist.train.metrics.communication import CommunicationAdvice
from txl_dist.train.metrics.throughput import ThroughputMeter, peak_flops, peak_memory_gib
from txl_dist.train.metrics.trackers import TrackedRun, Tracker
from txl_dist.train.metrics.writers import LogWriter
from txl_dist.train.state import TrainState

_PROGRESS = ("progress/wall_s", "progress/tokens")


class MetricsLogger:
    """Logs the `steps` of this start. All ranks call `training`, and only rank 0 writes."""

    def __init__(
        self,
        config: Config,
        corpus: Corpus,
        group: Group,
        steps: StepRange,
        state: TrainState,
        run_dir: RunDir,
    ) -> None:
        self._group = group
        self._metric = corpus.tokenizer.metric
        self._caveat = corpus.caveat
        self._spikes = state.counters().spikes  # those that have been reported
        self._steps = steps
        self._every = config.log.every
        self._tokens_per_step = config.train.batch_size * config.train.tgt_len
        self._has_explained_bpb = False
        self._last_validation: dict[str, float] = {}
        self._unlogged_save_s = 0.0
        self._step_without_save_s = 0  # the latest logged step, if it has no perf/save_s yet
        self._logs: LogWriter
        self._trackers: list[Tracker] = []
        self._already_tracked = range(0)
        # What an earlier start logged at the step that this one resumes from.
        self.already_logged = group.run_on_rank0(lambda: self._open(config, steps, run_dir))
        # Times are of the steps that count: a killed start's lost steps and the wait are left out.
        self._started = time.monotonic() - self.already_logged.get("progress/wall_s", 0)
        self._last_progress = self.already_logged.get("step")
        self._progress_values = {k: v for k, v in self.already_logged.items() if k in _PROGRESS}
        self._tokens_before = self.already_logged.get(
            "progress/tokens", steps.first * self._tokens_per_step
        )
        self._advice = CommunicationAdvice(config, state.engine, group)
        self._pace_from: tuple[int, float] | None = None
        self.meter = ThroughputMeter(
            tokens_per_step=self._tokens_per_step,
            flops_per_token=training_flops_per_token(config),
            peak=group.world_size * peak_flops(group.device, state.engine.setup.precision),
        )

    def is_due(self, step: int) -> bool:
        return step % self._every == 0 or step == self._steps.last

    def training(self, state: TrainState, losses: Mapping[str, float], norm: Tensor | None) -> str:
        """Logs the latest step. Returns a note for the progress bar."""
        step = state.step
        lr = learning_rate(self._steps.optim, step, self._steps.total)
        counters = state.counters()
        by_layer = state.engine.layer_norms
        layer_norms = by_layer.read(norm, self._group) if by_layer and norm is not None else {}
        values = {}
        if (loss := losses.get("loss")) is not None:
            values = {"train/loss": loss, f"train/{self._metric}": in_metric(loss, self._metric)}
        values |= {
            **{f"auxiliary/{name}": value for name, value in losses.items() if name != "loss"},
            "optim/lr": lr,
            **({} if norm is None else {"optim/grad_norm": float(norm)}),
            "optim/loss_scale": counters.loss_scale or 1.0,
            "optim/skipped_steps": counters.skipped,
            **layer_norms,
            **self._performance(state.train_step.forward_seconds()),
            **self._progress(step),
        }
        self._step_without_save_s = 0 if self._unlogged_save_s else step
        if self._unlogged_save_s:
            values["perf/save_s"] = self._unlogged_save_s
            self._unlogged_save_s = 0.0
        self._advice.observe(values["perf/step_s"])
        left = values["progress/left_s"] = self._seconds_left(step, values["perf/step_s"])
        self._scalars(step, values)
        speed = f"{values['perf/tokens_per_s']:,.0f} tokens/s"
        parts = ["only prompts" if loss is None else self._format(values, "train"), f"lr {lr:.3g}"]
        parts += [] if norm is None else [f"norm {values['optim/grad_norm']:.3g}"]
        parts += [speed, f"{timedelta(seconds=round(left))} left"]
        _line(f"step {step:,}/{self._steps.total:,}: {'  '.join(parts)}")
        if (spikes := counters.spikes - self._spikes) > 0:
            self._spikes = counters.spikes
            log.warning(f"step {step:,}: skipped {spikes} update(s) for a spike in the gradient.")
        return f"{parts[0]} at step {step:,}  {speed}"

    def validation(
        self, step: int, score: Score, by_corpus: Mapping[str, Score], seconds: float
    ) -> None:
        """`by_corpus` has a mixture's scores by name."""
        values = {"perf/valid_s": seconds, **self._progress(step)}
        for name, own in ({"": score} | dict(by_corpus)).items():
            tag = f"valid/{name}".rstrip("/")
            values |= {f"{tag}/loss": own.loss, f"{tag}/{self._metric}": getattr(own, self._metric)}
            values |= {f"{tag}/bpb": own.bpb} if own.bpb else {}
            result = f"{self._format(values, tag)} on {own.tokens:,} tokens"
            result += f" of {name}" if name else f"{self._caveat} in {seconds:.1f} s"
            _line(f"step {step:,}: valid {result}")
        self._last_validation = values
        if score.no_bpb and not self._has_explained_bpb:
            self._has_explained_bpb = True
            log.info(f"There is no valid/bpb, since {score.no_bpb}.")
        self._scalars(step, values | {"valid/tokens": score.tokens}, self._progress_values)

    def save_begun(self, step: int, seconds: float) -> None:
        """Logs how long the loop waited for a save: at this logged step, or else the next."""
        if step == self._step_without_save_s:
            self._step_without_save_s = 0
            self._scalars(step, {"perf/save_s": seconds})
        else:
            self._unlogged_save_s += seconds

    def saved(self, step: int, seconds: float) -> None:
        _line(f"step {step:,}: saved in {seconds:.1f} s")

    def sound(self, step: int, tag: str, codes: np.ndarray, sample_rate: int) -> None:
        from txl_dist.data.sources.sound import to_samples

        self._write(lambda: self._logs.sound(step, tag, to_samples(codes), sample_rate))

    def text(self, step: int, tag: str, text: str) -> None:
        self._write(lambda: self._logs.text(step, tag, text))

    def attention(self, step: int, seen: Observation) -> None:
        def write() -> None:
            from txl_dist.analysis.plots import distance_plot  # matplotlib is slow to import

            self._logs.image(step, "attention/by_distance", distance_plot(seen))

        self._scalars(step, {f"attention/{part}": share for part, share in seen.shares.items()})
        self._write(write)

    def flush(self) -> None:
        self._write(lambda: self._logs.flush())

    def sync(self) -> None:
        self._write(lambda: self._logs.sync())

    def close_trackers(self, ending: str) -> None:
        for tracker in self._trackers:  # after a signal, the job is about to be killed
            tracker.close(ending, seconds=5 if STOP.reason else 30)

    def describe_validation(self) -> str:
        """The result of the last step's validation, which an earlier start may have logged."""
        return self._format(self._last_validation or self.already_logged, "valid")

    def _format(self, values: Mapping[str, float], tag: str) -> str:
        loss = values[f"{tag}/loss"]
        quoted = values.get(f"{tag}/{self._metric}") or in_metric(loss, self._metric)
        return f"loss {loss:.4f}  {self._metric} {quoted:.3f}"

    def _open(self, config: Config, steps: StepRange, run_dir: RunDir) -> dict[str, float]:
        self._logs = LogWriter(run_dir, steps.first)
        if steps.last > steps.first:
            # At the next step, so that a restart replaces it.
            self._logs.text(steps.first + 1, "config", to_yaml(config))
            self._logs.hyperparameters(steps.first + 1, config.public().flat())
            record = RunRecord.read(run_dir.path)
            tracked = TrackedRun(record.tracked_as, run_dir.path.absolute(), config.public().flat())
            self._trackers = [Tracker(name, tracked) for name in dict.fromkeys(config.log.trackers)]
            self._already_tracked = range(steps.first + 1, record.tracked_up_to + 1)
        return self._logs.at_resumed_step

    def _progress(self, step: int) -> dict[str, float]:
        """The wall time and the tokens seen, unless this step has logged them already."""
        if step == self._last_progress:
            return {}
        self._last_progress = step
        tokens = self._tokens_before + (step - self._steps.first) * self._tokens_per_step
        seconds = time.monotonic() - self._started
        self._progress_values = {"progress/wall_s": seconds, "progress/tokens": tokens}
        return self._progress_values

    def _seconds_left(self, step: int, step_s: float) -> float:
        """At the pace since this start's first logged step, with its saves and validations."""
        if self._pace_from:
            step_s = (time.monotonic() - self._pace_from[1]) / (step - self._pace_from[0])
        self._pace_from = self._pace_from or (step, time.monotonic())
        return (self._steps.total - step) * step_s

    def _performance(self, forward_s: float) -> dict[str, float]:
        """All ranks wait for the slowest, so it shows only in the work that waits for no other."""
        own = self.meter.read()
        memory = peak_memory_gib(self._group.device)
        by_rank = self._group.gather(
            (own["perf/step_s"], own["perf/data_wait_s"] + forward_s, memory)
        )
        step_s, alone_s, memories = zip(*by_rank, strict=True)
        return own | {
            "perf/slowest_step_s": max(step_s),
            "perf/slowest_rank": alone_s.index(max(alone_s)),
            "perf/slowest_rank_lag_s": max(alone_s) - median_low(alone_s),
            "perf/peak_memory_gib": max(memories),
        }

    def _scalars(
        self, step: int, values: dict[str, float], repeated: dict[str, float] | None = None
    ) -> None:
        self._write(lambda: self._logs.scalars(step, values, repeated))
        for tracker in () if step in self._already_tracked else self._trackers:
            tracker.send(step, values)

    def _write(self, write: Callable[[], None]) -> None:
        if self._group.is_rank0:
            with survived("Something was not logged."):
                write()


def _line(text: str) -> None:
    log.info(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}")
