"""Records a few steps as a trace, for Perfetto or chrome://tracing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import profiler

from txl_dist.config import Config
from txl_dist.console import log, survived
from txl_dist.train.run_dir import RunDir


def trace_name(config: Config) -> str:
    return f"trace-step-{config.log.profile_at}.json"


@contextmanager
def step_profiler(
    config: Config, steps_done: int, enabled: bool, run_dir: RunDir
) -> Iterator[Callable[[], None]]:
    """Yields the function to call after each step."""
    first = config.log.profile_at or 0
    before = first - 1 - steps_done
    if not enabled or before < 0:
        yield lambda: None
        return

    def write(trace: profiler.profile) -> None:
        with survived("No profiler trace was written."):
            path = run_dir.new_file(trace_name(config))
            trace.export_chrome_trace(str(path))
            log.info(f"Wrote a profiler trace to {path}")

    warmup = min(before, 1)
    schedule = profiler.schedule(
        wait=before - warmup, warmup=warmup, active=config.log.profile_steps, repeat=1
    )
    with profiler.profile(schedule=schedule, on_trace_ready=write, record_shapes=True) as trace:
        yield trace.step
