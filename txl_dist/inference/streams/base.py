"""What every stream offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from txl_dist.config import EvalConfig
from txl_dist.model import Memory, TransformerXL

CHUNK = 1024  # the most tokens of a lane that are computed at once


class Stream(ABC):
    """Lanes of text that a model reads side by side. Tokens are given in host memory."""

    def __init__(self, model: TransformerXL, settings: EvalConfig, lanes: int = 1) -> None:
        self.model = model
        self.settings = settings
        self.lanes = lanes
        self.tgt_len, self.mem_len = settings.lengths
        self.device = model.device
        self.forget()

    def forget(self) -> None:
        """Starts every lane afresh."""
        with self._mode():
            self._forget()

    def read(self, tokens: Tensor, starts: Tensor | None = None) -> Tensor:
        """The last layer's output [B, T, d_model] for each lane's next tokens [B, T].

        Attention does not go back past a token that `starts` marks.
        """
        starts = torch.zeros_like(tokens, dtype=torch.bool) if starts is None else starts
        chunks = self._chunks(tokens.size(1))
        with self._mode():
            return torch.cat([self._read_chunk(tokens[:, at], starts[:, at]) for at in chunks], 1)

    @torch.inference_mode()
    def score(self, tokens: Tensor, targets: Tensor, starts: Tensor | None = None) -> Tensor:
        """Reads the tokens, and gives each target's negative log-likelihood [B, T]."""
        return self.model.softmax(self.read(tokens, starts), targets)

    @torch.inference_mode()
    def predict(self, tokens: Tensor) -> Tensor:
        """Reads the tokens, and gives the next one's log-probabilities [B, vocab_size]."""
        return self.model.softmax.log_probabilities(self.read(tokens)[:, -1])

    def _mode(self) -> AbstractContextManager[Any]:
        return torch.inference_mode()

    def _empty_memory(self) -> Memory:
        memory = self.model.empty_memory(self.lanes, self.mem_len, self.settings.cmem_len)
        memory.filled.fill_(self.mem_len * self.settings.zero_memory)
        return memory

    def _chunks(self, length: int) -> Iterator[slice]:
        return (slice(start, start + CHUNK) for start in range(0, length, CHUNK))

    @abstractmethod
    def _forget(self) -> None: ...

    @abstractmethod
    def _read_chunk(self, tokens: Tensor, starts: Tensor) -> Tensor: ...
