"""Records a few steps as a trace, for Perfetto or chrome://tracing."""

import torch

from txl_dist import console
from txl_dist.cluster.group import Group
from txl_dist.train.plan import RunPlan


class Profiler:
    def __init__(self, plan: RunPlan, group: Group) -> None:
        first, count = plan.config.log.profile_at, plan.config.log.profile_steps
        self._steps = range(first, first + count) if first and group.is_leader else range(0)
        self._path = plan.folder / f"trace-step-{first}.json"
        self._running: torch.profiler.profile | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self._finish()

    def before_step(self, step: int) -> None:
        if step not in self._steps:
            self._finish()
        elif self._running is None:
            self._running = torch.profiler.profile(record_shapes=True)
            self._running.start()

    def _finish(self) -> None:
        if self._running is not None:
            self._running.stop()
            self._running.export_chrome_trace(str(self._path))
            console.say(f"Wrote a profiler trace to {self._path}")
            self._running = None
