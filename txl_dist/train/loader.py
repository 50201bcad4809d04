"""Where each step's batch comes from."""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from txl_dist.config import Config
from txl_dist.console import log
from txl_dist.data.corpus import Corpus
from txl_dist.data.lanes import Lanes, derive_seed
from txl_dist.errors import RunError, TxlError, one_line
from txl_dist.train.task import Batch

State = Mapping[str, Any]


class Loader(ABC):
    """Gives each step's batch for a rank's `lanes`. `saved` has its `state` if the run resumes."""

    def __init__(self, config: Config, corpus: Corpus, lanes: range, saved: State | None) -> None:
        self.config = config
        self.corpus = corpus
        self.lanes = lanes

    @abstractmethod
    def batch(self, step: int) -> Batch:
        """The batch of `step`, counted from 1, in host memory. A thread asks ahead of time."""

    def state(self, step: int) -> State:
        """What a checkpoint after `step` must hold for the loader, as JSON. Rank 0's is stored."""
        return {}


class LaneLoader(Loader):
    """The default `Loader`: each lane continues its own stream of the training split."""

    def __init__(self, config: Config, corpus: Corpus, lanes: range, saved: State | None) -> None:
        super().__init__(config, corpus, lanes, saved)
        train = config.train
        self._text = corpus.split("train")
        shift = derive_seed("lanes", config.run.seed)
        self._positions = Lanes(len(self._text), train.batch_size, train.tgt_len, shift)
        if saved:  # even with another seed or tgt_len, a lane must go on where its memory ends
            shift = saved["first_lane_offset"] - saved["step"] * train.tgt_len
            self._positions = replace(self._positions, shift=shift)
        self._announced = False

    def batch(self, step: int) -> Batch:
        length = self.config.train.tgt_len
        offsets = [self._positions.offset(lane, step - 1) for lane in self.lanes]
        if not self._announced:  # so that remote shards download side by side
            self._announced = True
            for offset in offsets:
                self._text.announce(offset)
        ids = torch.from_numpy(np.stack([self._text.read(at, length + 1) for at in offsets]))
        batch = {"tokens": ids[:, :-1], "targets": ids[:, 1:]}
        if self.config.train.within_documents:
            starts = np.stack([self._text.starts(at, length) for at in offsets])
            batch["starts"] = torch.from_numpy(starts)
        return batch

    def state(self, step: int) -> State:
        return {"first_lane_offset": self._positions.offset(0, step)}


class Prefetcher:
    """Reads the next step's batch in a thread, into pinned memory on a GPU."""

    def __init__(self, loader: Loader, last_step: int, device: torch.device) -> None:
        self._loader = loader
        self._last_step = last_step
        self._device = device
        self._thread = ThreadPoolExecutor(1, "loader")
        self._ahead: dict[int, Future[Batch]] = {}

    def batch(self, step: int) -> Batch:
        ready = self._ahead.pop(step, None)
        batch = ready.result() if ready else self._read(step)
        if step < self._last_step:
            self._ahead = {step + 1: self._thread.submit(self._read, step + 1)}
        return batch

    def _read(self, step: int) -> Batch:
        try:
            batch = self._loader.batch(step)
        except (TxlError, OSError):
            raise
        except Exception as error:  # as a RunError it reaches all ranks, which save first
            log.error(traceback.format_exc())
            raise RunError(f"The loader failed at step {step:,} ({one_line(error)}).") from error
        if self._device.type != "cuda":
            return batch
        with torch.cuda.device(self._device):  # or this thread would open a context on GPU 0
            return {name: tensor.contiguous().pin_memory() for name, tensor in batch.items()}
