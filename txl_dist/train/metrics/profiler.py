"""Records a few steps as a trace, for Perfetto or chrome://tracing."""

from torch import profiler

from txl_dist.checkpoint.run_dir import RunDir, trace_name
from txl_dist.config.schema import LogConfig
from txl_dist.console import log, survived


class StepProfiler:
    """Use it in a `with` block, and call `step` after each step. It may have nothing to record."""

    def __init__(self, config: LogConfig, steps_done: int, enabled: bool, run_dir: RunDir) -> None:
        self._run_dir = run_dir
        self._name = trace_name(config.profile_at)
        self._profile = None
        before = (config.profile_at or 0) - 1 - steps_done
        if enabled and before >= 0:
            warmup = min(before, 1)
            schedule = profiler.schedule(
                wait=before - warmup, warmup=warmup, active=config.profile_steps, repeat=1
            )
            self._profile = profiler.profile(
                schedule=schedule, on_trace_ready=self._write, record_shapes=True
            )

    def __enter__(self) -> None:
        if self._profile:
            self._profile.start()

    def __exit__(self, *error: object) -> None:
        if self._profile:
            self._profile.stop()

    def step(self) -> None:
        if self._profile:
            self._profile.step()

    def _write(self, trace: profiler.profile) -> None:
        with survived("No profiler trace was written."):
            path = self._run_dir.new_file(self._name)
            trace.export_chrome_trace(str(path))
            log.info(f"Wrote a profiler trace to {path}")
