"""Scores a text: its first token is context, and every other is scored exactly once.

In a text with prompts, only the answers' tokens are scored.
`eval.lanes` cuts the text into pieces, which the ranks share. A piece is read from far enough
before its start that the cut changes no score. A score of only some of the tokens, as validation
in training takes, is of pieces that are spread evenly over the text.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from txl_dist import console
from txl_dist.cluster.group import Group
from txl_dist.config import CompressConfig, EvalConfig, ModelConfig
from txl_dist.data.corpus import Tokens
from txl_dist.data.tokenizers import Tokenizer
from txl_dist.errors import UserError
from txl_dist.inference.dynamic import dynamic_losses
from txl_dist.inference.streams import CHUNK, needs_whole_segments, open_stream, receptive_field
from txl_dist.model import TransformerXL

LANES_AT_ONCE = 16
SAMPLED_PIECES = 32  # each costs the reading of its context
COUNTED_AT_ONCE = 1 << 20
TOKENS_AT_ONCE = 4096  # over all lanes; this bounds the softmax's memory
UNKNOWN_TOKENS = "some tokens are unknown, and the model pays nothing for their spelling"


def perplexity(nats: float) -> float:
    return math.exp(nats) if nats < 700 else math.inf


def in_metric(nats: float, metric: str) -> float:
    """A mean loss as "ppl", or else in bits."""
    return perplexity(nats) if metric == "ppl" else nats / math.log(2)


@dataclass(frozen=True)
class Score:
    """A text's score: `tokens`, mean `loss` in nats, `bits_per_token`, `bpc`, `bpb` and `ppl`.

    Example:
        >>> score = load("runs/demo").score("import os")
        >>> print(score.tokens, score.loss, score.bpb)
    """

    tokens: int
    nats: float  # in all
    seconds: float
    bytes: float = 0  # of the scored tokens' own text, if they stand for text
    unknown: int = 0  # of the scored tokens
    no_bpb: str | None = None  # why `bpb` is None, though the tokens stand for text
    metric: str = "bpc"  # the tokenizer's
    separators: float = 0  # how many of the scored tokens spell a separator

    @property
    def bpb(self) -> float | None:
        """Bits per byte of the text, or None if the tokens leave some of the text out."""
        return self.nats / self.bytes / math.log(2) if self.bytes and not self.no_bpb else None

    @property
    def loss(self) -> float:
        return self.nats / self.tokens

    @property
    def bits_per_token(self) -> float:
        return self.loss / math.log(2)

    @property
    def bpc(self) -> float | None:
        """Bits per character of the text itself. It is None for words, subwords and ids."""
        characters = self.tokens - self.separators
        return self.nats / characters / math.log(2) if self.metric == "bpc" else None

    @property
    def ppl(self) -> float:
        return in_metric(self.loss, "ppl")

    @property
    def tokens_per_s(self) -> float:
        return self.tokens / self.seconds


class _Piece(NamedTuple):
    """Offsets of inputs: each is scored on the token that follows it."""

    warm_up: int
    start: int
    stop: int


# Receives the offset of a run of scored tokens, and their losses. Runs come in any order.
Recorder = Callable[[int, np.ndarray], object]


def evaluate(
    model: TransformerXL,
    text: Tokens,
    settings: EvalConfig,
    group: Group | None = None,
    *,
    limit: int | None = None,
    record: Recorder | None = None,
    tokenizer: Tokenizer | None = None,
) -> Score:
    """Scores about `limit` tokens, or all. With their `tokenizer`, it also counts their bytes."""
    group = group or Group(device=model.device)
    with group.sync_errors():
        share = score_share(model, text, settings, group, limit, record, tokenizer)
    return total_score(share, group)


def score_share(
    model: TransformerXL,
    text: Tokens,
    settings: EvalConfig,
    group: Group,
    limit: int | None = None,
    record: Recorder | None = None,
    tokenizer: Tokenizer | None = None,
) -> Score:
    """Scores this rank's pieces, with no collective."""
    if len(text) < 2:
        raise UserError("The text has fewer than 2 tokens, so there is nothing to score.")
    scored = len(text) - 1
    if settings.dynamic:  # every score depends on all the text before it
        pieces = [_Piece(0, 0, min(scored, limit or scored))]
    elif limit and limit < scored:
        pieces = _spread(
            scored, limit, settings, sampled_context(model.config, model.compress, settings)
        )
    else:
        pieces = _cut(scored, settings, receptive_field(model.config, model.compress, settings))
    own = pieces[group.rank :: group.world_size]
    lanes = math.ceil(settings.lanes / group.world_size)
    nats, total = 0.0, 0
    started = time.perf_counter()
    with console.progress("scoring", sum(piece.stop - piece.start for piece in own)) as bar:
        for offset, losses in _losses(model, text, settings, own, lanes):
            counted = losses[text.counts(offset, len(losses))]
            nats += float(counted.sum(dtype=np.float64))
            total += len(counted)
            if record:
                record(offset, losses)
            bar.advance(len(losses))
    seconds = time.perf_counter() - started
    if tokenizer is None:
        return Score(total, nats, seconds)
    spelled = unknown = 0
    for piece in own if tokenizer.content == "text" else ():
        for at in range(piece.start, piece.stop, COUNTED_AT_ONCE):
            ids = text.read(at, min(COUNTED_AT_ONCE, piece.stop - at) + 1)
            spelled += tokenizer.count_bytes(ids)
            scored_ids = ids[1:][text.counts(at + 1, len(ids) - 1)]
            unknown += int(np.count_nonzero(scored_ids == tokenizer.unknown))
    no_bpb = text.no_bpb if tokenizer.content == "text" else None
    no_bpb = UNKNOWN_TOKENS if unknown else no_bpb
    size = spelled * text.byte_share
    separators = total * text.separator_share
    return Score(total, nats, seconds, size, unknown, no_bpb, tokenizer.metric, separators)


def total_score(share: Score, group: Group) -> Score:
    shares = group.gather(share)
    if not any(own.tokens for own in shares):
        raise UserError("The text that was read holds only prompts. Raise eval.valid_tokens.")
    return _sum(shares, [1] * len(shares), max(own.seconds for own in shares))


def weighted(scores: Sequence[Score], weights: Sequence[float]) -> Score:
    """The score of a mixture in which the texts have these shares of the tokens."""
    if len(scores) == 1:
        return scores[0]
    tokens = sum(score.tokens for score in scores)
    scales = [w / sum(weights) * tokens / s.tokens for w, s in zip(weights, scores, strict=True)]
    return _sum(scores, scales, sum(score.seconds for score in scores))


def _sum(scores: Sequence[Score], scales: Sequence[float], seconds: float) -> Score:
    pairs = list(zip(scales, scores, strict=True))
    unknown = sum(score.unknown for score in scores)
    return Score(
        tokens=sum(score.tokens for score in scores),
        nats=math.fsum(scale * score.nats for scale, score in pairs),
        seconds=seconds,
        bytes=sum(scale * score.bytes for scale, score in pairs),
        unknown=unknown,
        no_bpb=UNKNOWN_TOKENS if unknown else next((s.no_bpb for s in scores if s.no_bpb), None),
        metric=scores[0].metric,
        separators=sum(scale * score.separators for scale, score in pairs),
    )


def sampled_context(model: ModelConfig, compress: CompressConfig, settings: EvalConfig) -> int:
    """How many tokens are read before each piece of a partial score.

    That is all that can affect it, except with `most_used`, whose reach has no bound.
    """
    return receptive_field(model, compress.model_copy(update={"function": "mean"}), settings)


def batching(
    model: TransformerXL, settings: EvalConfig, lanes: int = LANES_AT_ONCE
) -> tuple[int, int]:
    """How many lanes to score together, up to `lanes`, and how many tokens of each at a time."""
    if needs_whole_segments(model, settings):
        return 1, math.ceil(CHUNK / settings.lengths[0]) * settings.lengths[0]
    return lanes, min(CHUNK, TOKENS_AT_ONCE // lanes)


def _cut(scored: int, settings: EvalConfig, warm_up: int) -> list[_Piece]:
    (tgt_len, _) = settings.lengths
    lanes = settings.lanes
    segments = math.ceil(scored / tgt_len)
    cuts = sorted({min(lane * segments // lanes * tgt_len, scored) for lane in range(lanes + 1)})
    return [_Piece(max(start - warm_up, 0), start, stop) for start, stop in pairwise(cuts)]


def _spread(scored: int, limit: int, settings: EvalConfig, warm_up: int) -> list[_Piece]:
    """Pieces of `limit` tokens in all, one from the middle of each equal stretch of the text."""
    (tgt_len, _) = settings.lengths
    wanted = math.ceil(limit / tgt_len)  # segments
    spare = max(scored // tgt_len - wanted, 0)
    count = min(SAMPLED_PIECES, wanted)
    pieces = []
    for i in range(count):
        before, after = (n * wanted // count * tgt_len for n in (i, i + 1))  # tokens scored
        skipped = (2 * i + 1) * spare // (2 * count) * tgt_len
        start = before + skipped
        pieces.append(_Piece(max(start - warm_up, 0), start, min(after, limit) + skipped))
    return pieces


def _losses(
    model: TransformerXL, text: Tokens, settings: EvalConfig, pieces: list[_Piece], lanes: int
) -> Iterator[tuple[int, np.ndarray]]:
    if settings.dynamic and pieces:
        yield from dynamic_losses(model, text, settings, pieces[0].stop)
        return
    at_once, _ = batching(model, settings, min(lanes, LANES_AT_ONCE))
    for first in range(0, len(pieces), at_once):
        batch = pieces[first : first + at_once]
        stream = open_stream(model, settings, len(batch))
        longest = max(piece.stop - piece.warm_up for piece in batch)
        _, step = batching(model, settings, len(batch))
        sinks = [_sinks_for(piece, text, model.config.sink_len, settings) for piece in batch]
        for done in range(0, longest, step):
            length = min(step, longest - done)
            offsets = [piece.warm_up + done for piece in batch]
            ids = torch.from_numpy(np.stack([text.read(at, length + 1) for at in offsets]))
            for row, own in zip(ids, sinks, strict=True):
                due = own[done : done + length]
                row[: len(due)] = torch.from_numpy(due)
            starts = None
            if settings.within_documents:
                starts = torch.from_numpy(np.stack([text.starts(at, length) for at in offsets]))
            losses = stream.score(ids[:, :-1], ids[:, 1:], starts).cpu().numpy()
            for piece, at, run in zip(batch, offsets, losses, strict=True):
                skip = max(piece.start - at, 0)
                yield at + skip + 1, run[skip : max(piece.stop - at, 0)]


def _sinks_for(piece: _Piece, text: Tokens, sink_len: int, settings: EvalConfig) -> np.ndarray:
    """The tokens that replace the first that a piece reads, so that it has its text's own sinks.

    Those places are too far before the scored tokens to affect them in any other way:

        text    a b c d e f g h i j k l
        piece           a b g h i j k l        with 2 sinks; it scores k and l
    """
    has_memory = settings.mem_len or settings.cmem_len
    count = min(sink_len, piece.start - piece.warm_up) if has_memory else 0
    if not (count and settings.within_documents):
        return text.read(0, count)
    in_document = np.append(text.starts(piece.warm_up + 1, count - 1), True).argmax() + 1
    return text.read(text.start_of_document(piece.warm_up), int(in_document))
