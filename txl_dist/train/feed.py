"""Reads each step's text while the step before it runs."""

from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain

import numpy as np
import torch

from txl_dist.train.engines.base import MicroBatch
from txl_dist.train.plan import RunPlan


class Feed:
    def __init__(self, plan: RunPlan) -> None:
        self._plan, self._text = plan, plan.corpus.split("train")
        self._reader = ThreadPoolExecutor(1, "feed")
        self._ahead: dict[int, Future[list[MicroBatch]]] = {}
        for lane in chain(*plan.micro_batches):
            self._text.announce(plan.lanes.offset(lane, plan.first_step))

    def batches(self, steps_done: int) -> list[MicroBatch]:
        """This rank's micro-batches for the next step."""
        ready = self._ahead.pop(steps_done, None)
        batches = ready.result() if ready else self._read(steps_done)
        if steps_done + 1 < self._plan.last_step:
            self._ahead = {steps_done + 1: self._reader.submit(self._read, steps_done + 1)}
        return batches

    def _read(self, steps_done: int) -> list[MicroBatch]:
        return [self._read_lanes(lanes, steps_done) for lanes in self._plan.micro_batches]

    def _read_lanes(self, own: range, steps_done: int) -> MicroBatch:
        lanes, device = self._plan.lanes, self._plan.setup.device
        offsets = [lanes.offset(lane, steps_done) for lane in own]
        ids = torch.from_numpy(np.stack([self._text.read(at, lanes.tgt_len + 1) for at in offsets]))
        starts = None
        if self._plan.config.train.within_documents:
            starts = torch.from_numpy(
                np.stack([self._text.starts(at, lanes.tgt_len) for at in offsets])
            )
        batch = MicroBatch.of(ids, starts)
        if device.type != "cuda":
            return batch
        with torch.cuda.device(device):  # or this thread would open a context on the first GPU
            return batch.pinned()
