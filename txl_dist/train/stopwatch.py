"""Timing that does not make the host wait for the device."""

import time

import torch


class Stopwatch:
    """Times a block on the device. A CUDA graph records it too, and times each replay."""

    def __init__(self, device: torch.device) -> None:
        self._events = []
        if device.type == "cuda" and torch.version.hip is None:
            self._events = [torch.cuda.Event(enable_timing=True, external=True) for _ in range(2)]
        self._host_times = [0.0, 0.0]

    def __enter__(self) -> None:
        self._record(0)

    def __exit__(self, *error: object) -> None:
        self._record(1)

    def seconds(self) -> float:
        """The latest time. Call it once the device has finished the block."""
        if self._events:
            return self._events[0].elapsed_time(self._events[1]) / 1000
        return self._host_times[1] - self._host_times[0]

    def _record(self, which: int) -> None:
        self._host_times[which] = time.perf_counter()
        if self._events:
            self._events[which].record()
