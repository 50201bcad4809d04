"""Reads text with gradients, and carries the memory from one call to the next."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from txl_dist.config import EvalConfig
from txl_dist.model import Memory, TransformerXL


class LearningStream:
    """The twin of an inference stream for `model.train()`. No gradient reaches an earlier segment.

    Each lane keeps its memory as of its last whole segment, and the tokens since. Those are read
    again with the next call's, so the result does not depend on how the text is cut into calls.
    """

    def __init__(self, model: TransformerXL, settings: EvalConfig, padding: list[int]) -> None:
        self._model = model
        self._settings = settings
        self._padding = padding  # how many of each lane's next tokens are no text
        self._unfinished = [torch.zeros(0, dtype=torch.long) for _ in padding]
        _, mem_len = settings.lengths
        self._memory = model.empty_memory(len(padding), mem_len, settings.cmem_len)
        self._memory.filled.fill_(mem_len * settings.zero_memory)

    def select(self, lanes: Tensor) -> None:
        """Goes on with these lanes, as beam search does."""
        self._padding = [self._padding[lane] for lane in lanes]
        self._unfinished = [self._unfinished[lane] for lane in lanes]
        self._memory = self._memory.select(lanes)

    def read(self, tokens: Tensor) -> Tensor:
        """The last layer's output [B, T, d_model] for each lane's next tokens [B, T]."""
        model = self._model
        tgt_len, _ = self._settings.lengths
        window = {"same_length": self._settings.same_length, "clamp_len": self._settings.clamp_len}
        lanes = zip(self._unfinished, tokens, self._padding, strict=True)
        rows = [torch.cat([earlier, new[skip:]]) for earlier, new, skip in lanes]
        lengths = torch.tensor(list(map(len, rows)))
        # Each row starts at the left, so that its segments start where its text does.
        filler = torch.zeros(int(lengths.max() + -lengths.max() % model.compress.rate)).long()
        aligned = pad_sequence([*rows, filler], batch_first=True)[:-1]

        memory = self._memory
        outputs = []
        for number, segment in enumerate(aligned.split(tgt_len, 1), start=1):
            h, memory = model.forward_hidden(segment, memory, **window)
            outputs.append(h)
            self._memory = _where(lengths >= number * tgt_len, memory, self._memory)
        self._unfinished = [row[len(row) // tgt_len * tgt_len :] for row in rows]
        self._padding = [max(skip - tokens.size(1), 0) for skip in self._padding]

        # Each row's last T outputs. Those of padding mean nothing.
        places = (lengths[:, None] + torch.arange(-tokens.size(1), 0)).clamp(min=0)
        h = torch.cat(outputs, 1)[torch.arange(len(rows))[:, None], places]
        return model.output_dropout(h)


def _where(lanes: Tensor, chosen: Memory, other: Memory) -> Memory:
    lanes = lanes.to(chosen.filled.device)
    pairs = zip(chosen.rows, other.rows, strict=True)
    rows = tuple(a.where(lanes[:, None, None], b) for a, b in pairs)
    return chosen._replace(rows=rows, filled=chosen.filled.where(lanes, other.filled))
