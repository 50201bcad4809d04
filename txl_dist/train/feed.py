"""Reads each step's text while the steps before it run."""

from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain

import numpy as np
import torch

from txl_dist.train.plan import RunPlan
from txl_dist.train.step import Batch


class Feed:
    def __init__(self, plan: RunPlan) -> None:
        self._plan, self._text = plan, plan.corpus.split("train")
        self._lanes = list(chain(*plan.micro_batches))
        self._reader = ThreadPoolExecutor(1, "feed")
        self._ahead: dict[int, Future[Batch]] = {}
        for lane in self._lanes:
            self._text.announce(plan.lanes.offset(lane, plan.first_step))

    def batch(self, steps_done: int) -> Batch:
        """This rank's lanes for the next step."""
        ready = self._ahead.pop(steps_done, None)
        batch = ready.result() if ready else self._read(steps_done)
        if steps_done + 1 < self._plan.last_step:
            self._ahead = {steps_done + 1: self._reader.submit(self._read, steps_done + 1)}
        return batch

    def _read(self, steps_done: int) -> Batch:
        config, lanes, setup = self._plan.config, self._plan.lanes, self._plan.setup
        offsets = [lanes.offset(lane, steps_done) for lane in self._lanes]
        ids = torch.from_numpy(np.stack([self._text.read(at, lanes.tgt_len + 1) for at in offsets]))
        starts = None
        if config.train.within_documents:
            starts = torch.from_numpy(
                np.stack([self._text.starts(at, lanes.tgt_len) for at in offsets])
            )
        batch = Batch.of(ids, starts, config.model, setup.micro_batch_size)
        if setup.device.type != "cuda":
            return batch
        with torch.cuda.device(setup.device):  # or this thread would open a context on GPU 0
            return batch.pinned()
