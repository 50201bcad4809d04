"""Scores each line of a text on its own, from empty memory, for ranking sentences."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from txl_dist.cluster.group import Group
from txl_dist.config import EvalConfig
from txl_dist.data.tokenizers import Tokenizer
from txl_dist.errors import UserError
from txl_dist.inference.evaluate import batching
from txl_dist.inference.streams import Stream, open_stream
from txl_dist.model import TransformerXL


class LineScore(NamedTuple):
    """One line's total negative log-likelihood."""

    text: str
    tokens: int
    nll: float  # in all, in nats


def split_lines(pieces: Iterable[bytes]) -> Iterator[bytes]:
    held = b""
    for piece in pieces:
        *whole, held = (held + piece).split(b"\n")
        yield from whole
    if held:
        yield held


@torch.inference_mode()
def score_lines(
    model: TransformerXL,
    tokenizer: Tokenizer,
    settings: EvalConfig,
    lines: Iterable[bytes],
    group: Group,
) -> Iterator[LineScore]:
    """Scores every token of each line, and its line end if the vocabulary has one."""
    if tokenizer.content != "text":
        raise UserError(f"This model reads {tokenizer.content}, which has no lines to score.")
    lanes, step = batching(model, settings)
    stream = open_stream(model, settings, lanes)
    lines = iter(lines)
    while True:
        with group.sync_errors():
            batches = [list(islice(lines, lanes)) for _ in range(group.world_size)]
            scores = _score_batch(stream, tokenizer, batches[group.rank], step)
        if not batches[0]:
            return
        yield from (score for batch in group.gather(scores) for score in batch)


def _score_batch(
    stream: Stream, tokenizer: Tokenizer, lines: list[bytes], step: int
) -> list[LineScore]:
    rows = [
        torch.from_numpy(
            np.concatenate([tokenizer.line_start, tokenizer.encode(line + b"\n")])
        ).long()
        for line in lines
    ]
    filler = [torch.zeros(2, dtype=torch.long)] * stream.lanes
    ids = pad_sequence([*rows, *filler], batch_first=True)[: stream.lanes]
    stream.forget()
    chunks = zip(ids[:, :-1].split(step, dim=1), ids[:, 1:].split(step, dim=1), strict=True)
    losses = torch.cat([stream.score(*chunk) for chunk in chunks], dim=1).double().cpu()
    counts = [max(len(row) - 1, 0) for row in rows]
    return [
        LineScore(line.decode(errors="replace"), count, float(losses[lane, :count].sum()))
        for lane, (line, count) in enumerate(zip(lines, counts, strict=True))
    ]
