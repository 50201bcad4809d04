"""Where each step's batch comes from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from txl_dist.cluster.background import in_background, wait_for_read
from txl_dist.cluster.group import Group
from txl_dist.config import Config
from txl_dist.config.schedule import StepRange
from txl_dist.data.corpus import Corpus, Split
from txl_dist.data.lanes import Lanes, derive_seed
from txl_dist.data.mixture import parts_of
from txl_dist.errors import UserError, as_run_error
from txl_dist.train.task import TARGET_WEIGHTS, Batch

State = Mapping[str, Any]


class Loader(ABC):
    """Gives each step's batch for one rank. Subclass it, and pass the class to `train`.

    Args:
        config: The run's whole `Config`.
        corpus: The corpus at `data.path`.
        lanes: The rows of the global batch that this rank trains on.
        saved: If the run resumes, a mapping that holds what `state` returned.

    Example:
        >>> class Zeros(Loader):
        ...     def batch(self, step):
        ...         ids = torch.zeros(len(self.lanes), self.config.train.tgt_len, dtype=torch.long)
        ...         return {"tokens": ids, "targets": ids}
    """

    def __init__(self, config: Config, corpus: Corpus, lanes: range, saved: State | None) -> None:
        self.config = config
        self.corpus = corpus
        self.lanes = lanes

    @abstractmethod
    def batch(self, step: int) -> Batch:
        """Returns the batch of `step`, counted from 1, as a dict of tensors in host memory.

        A thread calls it ahead of time, so it must depend on `step` alone.
        """

    def state(self, step: int) -> State:
        """Returns what a checkpoint after `step` must hold for the loader, in JSON's types.

        Only rank 0's is stored.
        """
        return {}


class LaneLoader(Loader):
    """The default `Loader`: each lane continues its own stream of its corpus's training split.

    Its batches hold `tokens`, `targets` and, with `train.within_documents`, `starts`. With prompts
    in the corpus they also hold `target_weights`: 0 in a prompt, and 1 on average.

    Example:
        >>> class Reversed(LaneLoader):
        ...     def batch(self, step):
        ...         return {name: x.flip(0) for name, x in super().batch(step).items()}
    """

    def __init__(self, config: Config, corpus: Corpus, lanes: range, saved: State | None) -> None:
        super().__init__(config, corpus, lanes, saved)
        train = config.train
        parts = parts_of(corpus, train.batch_size)
        shifts = [derive_seed("lanes", config.run.seed)] * len(parts)
        if saved and {"first_lane_offset", "first_lane_offsets"} & saved.keys():
            # Even with another seed or tgt_len, a lane must go on where its memory ends.
            offsets = saved.get("first_lane_offsets") or [saved["first_lane_offset"]]
            shifts = [offset - saved["step"] * train.tgt_len for offset in offsets]
        self._positions: list[Lanes] = []
        self._own: list[tuple[Split, Lanes, int]] = []  # with each lane's number in its corpus
        for part, shift in zip(parts, shifts, strict=True):
            text = part.corpus.split("train")
            try:
                positions = Lanes(len(text), len(part.lanes), train.tgt_len, shift)
            except UserError as error:
                raise UserError(f"{part.corpus.location}: {error}") from None
            self._positions.append(positions)
            self._own += [
                (text, positions, i) for i, lane in enumerate(part.lanes) if lane in lanes
            ]
        self._has_prompts = any(part.corpus.split("train").has_prompts for part in parts)
        self._announced = False

    def batch(self, step: int) -> Batch:
        length = self.config.train.tgt_len
        places = [(text, positions.offset(lane, step - 1)) for text, positions, lane in self._own]
        if not self._announced:  # so that remote shards download side by side
            self._announced = True
            for text, offset in places:
                text.announce(offset)
        ids = torch.from_numpy(np.stack([text.read(at, length + 1) for text, at in places]))
        batch = {"tokens": ids[:, :-1], "targets": ids[:, 1:]}
        if self.config.train.within_documents:
            starts = np.stack([text.starts(at, length) for text, at in places])
            batch["starts"] = torch.from_numpy(starts)
        if self._has_prompts:
            weights = [text.counts(at + 1, length) / text.counted_share for text, at in places]
            batch[TARGET_WEIGHTS] = torch.from_numpy(np.stack(weights)).float()
        return batch

    def state(self, step: int) -> State:
        offsets = [positions.offset(0, step) for positions in self._positions]
        return {"first_lane_offsets": offsets} if offsets[1:] else {"first_lane_offset": offsets[0]}


class Prefetcher:
    """Reads the next update's batches in a thread, into pinned memory on a GPU.

    A run cannot be saved within an update, so an update never waits for data once it has begun.
    """

    def __init__(
        self,
        loader: Loader,
        text_skipped: int,
        steps: StepRange,
        waiting: Callable[[], AbstractContextManager[None]],
        group: Group,
    ) -> None:
        self._loader = loader
        self._text_skipped = text_skipped
        self._steps = steps
        self._waiting = waiting  # times the waits
        self._group = group
        self._ready: dict[int, Batch] = {}
        self._ahead: Future[dict[int, Batch]] | None = None

    def batch(self, step: int) -> Batch:
        """Ask for the steps in order."""
        if step not in self._ready:
            what = f"the data of step {step:,} for {self._group.names[self._group.rank]}"
            with self._waiting():
                self._ready = wait_for_read(self._ahead or self._start(step), what)
            following = max(self._ready) + 1
            self._ahead = self._start(following) if following <= self._steps.last else None
        return self._ready[step]

    def _start(self, first: int) -> Future[dict[int, Batch]]:
        end = self._steps.update_of(first).stop
        return in_background(lambda: {step: self._read(step) for step in range(first, end)})

    def _read(self, step: int) -> Batch:
        device = self._group.device
        with as_run_error(f"The loader's step {step:,}"):  # it reaches all ranks, which save first
            batch = self._loader.batch(step + self._text_skipped)
            if device.type != "cuda":
                return batch
            with torch.cuda.device(device):  # or this thread would open a context on GPU 0
                return {name: tensor.contiguous().pin_memory() for name, tensor in batch.items()}
