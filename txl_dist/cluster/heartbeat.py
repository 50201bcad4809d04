"""Ends this rank when another has died, however long its own collective would have waited."""

import os
import threading
from datetime import timedelta
from typing import NoReturn

import torch
import torch.distributed as dist

from txl_dist.cluster.stop import PASSED_ON, STOP
from txl_dist.console import log

SECONDS_BETWEEN_BEATS = 1.0


class Heartbeat(threading.Thread):
    """A thread in which all ranks all-reduce once a second, apart from their work.

    A dead rank's sockets close, which fails the all-reduce at once. A frozen or unreachable one
    fails it after the timeout. A beat also spreads a stop request, which cuts validation short.
    """

    def __init__(self, timeout: timedelta) -> None:
        super().__init__(daemon=True, name="heartbeat")
        self._group = dist.new_group(backend="gloo", timeout=timeout)
        self._finished = threading.Event()

    def run(self) -> None:
        while True:
            working = not self._finished.wait(SECONDS_BETWEEN_BEATS)
            anyone = torch.tensor([working, STOP.reason is not None], dtype=torch.int32)
            try:
                dist.all_reduce(anyone, dist.ReduceOp.MAX, self._group)
            except RuntimeError:
                _exit_alone()
            if anyone[1]:
                STOP.ask(PASSED_ON)
            if not anyone[0]:
                return

    def finish(self) -> None:
        """Returns once every rank has called it."""
        self._finished.set()
        self.join()


def _exit_alone() -> NoReturn:
    log.error(
        f"rank {dist.get_rank()} lost contact with another rank, which died or is "
        "unreachable. The same command resumes from the last checkpoint."
    )
    os._exit(1)  # the main thread may be stuck in a collective
