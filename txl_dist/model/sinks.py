"""Attention sinks (Xiao et al. 2023): a text's first tokens, which stay in view for good.

A pretrained model parks most of its attention on them, and fails once they have left the memory.
A lane keeps the tokens and not their rows, which would go stale as the weights train.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Sinks(NamedTuple):
    """Each lane's first tokens, in its text or else in its newest document."""

    tokens: Tensor  # [B, sink_len]; only the first `age` mean anything
    age: Tensor  # [B]: how many tokens the lane has read since the first

    @classmethod
    def empty(cls, lanes: int, sink_len: int, device: torch.device) -> "Sinks":
        tokens = torch.zeros(lanes, sink_len, dtype=torch.long, device=device)
        return cls(tokens, tokens.new_zeros(lanes))

    def after(self, tokens: Tensor, starts: Tensor | None) -> "Sinks":
        """Once the lanes have read `tokens` [B, T], of which `starts` begin a document."""
        length = tokens.size(1)
        first = -self.age  # the text's first token, counted from the segment's
        if starts is not None:
            first = torch.arange(length, device=first.device).where(starts, first[:, None]).amax(1)
        places = first[:, None] + torch.arange(self.tokens.size(1), device=first.device)
        new = tokens.gather(1, places.clamp(0, length - 1))
        return Sinks(new.where(places >= 0, self.tokens), length - first)
