"""Scores continuations given their contexts, as multiple-choice benchmarks do."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from txl_dist.config import EvalConfig
from txl_dist.data.tokenizers import Tokenizer
from txl_dist.data.tokenizers.base import as_bytes
from txl_dist.errors import UserError
from txl_dist.inference.evaluate import batching
from txl_dist.inference.streams import open_stream
from txl_dist.model import TransformerXL

ROWS_AT_ONCE = 256  # of log-probabilities, each as long as the vocabulary


class Likelihood(NamedTuple):
    """A continuation's log-probability in nats, and whether greedy decoding would give it."""

    loglikelihood: float
    is_greedy: bool


# Of a text that the model cannot spell. The unknown token's probability is that of all such texts.
IMPOSSIBLE = Likelihood(-math.inf, False)


def split_tokens(
    tokenizer: Tokenizer, context: str | bytes, continuation: str | bytes
) -> tuple[np.ndarray, int] | None:
    """The ids of both as one text, and how many are context. A token that spans both is scored.

    It is None if the scored tokens do not spell the continuation.
    """
    context, continuation = as_bytes(context), as_bytes(continuation)
    own = tokenizer.with_opening(tokenizer.encode(context))
    try:
        ids = tokenizer.with_opening(tokenizer.encode(context + continuation))
    except UserError:  # the vocabulary has no unknown token
        return None
    length = min(len(own), len(ids))
    shared = int(np.append(own[:length] != ids[:length], True).argmax())
    if not shared:
        ids, shared = np.append(tokenizer.document_start, ids), len(tokenizer.document_start)
    scored = b"".join(map(tokenizer.token_bytes, ids[shared:].tolist(), ids[shared - 1 :].tolist()))
    spelled, wanted, whole = map(tokenizer.essence, (scored, continuation, context + continuation))
    is_spelled = whole.endswith(spelled) and spelled.endswith(wanted)
    return (ids, shared) if is_spelled and (scored or not continuation) else None


@torch.inference_mode()
def score_continuations(
    model: TransformerXL, settings: EvalConfig, texts: Sequence[tuple[np.ndarray, int]]
) -> list[Likelihood]:
    """For texts as `split_tokens` gives them. Those of like length share a batch."""
    lanes, step = batching(model, settings)
    order = sorted(range(len(texts)), key=lambda i: len(texts[i][0]))
    totals = torch.zeros(len(texts), dtype=torch.float64)
    misses = torch.zeros(len(texts), dtype=torch.long)
    for first in range(0, len(order), lanes):
        batch = torch.tensor(order[first : first + lanes])
        rows, contexts = zip(*(texts[i] for i in batch), strict=True)
        ids = pad_sequence(list(map(torch.from_numpy, rows)), batch_first=True)
        place = torch.arange(1, ids.size(1))
        is_scored = (place >= torch.tensor(contexts)[:, None]) & (
            place < torch.tensor(list(map(len, rows)))[:, None]
        )
        stream = open_stream(model, settings, len(batch))
        for start in range(0, len(place), step):
            span = slice(start, start + step)
            h = stream.read(ids[:, :-1][:, span])
            for part in is_scored[:, span].nonzero().split(ROWS_AT_ONCE):
                lane, at = part.T
                scores = model.softmax.log_probabilities(h[lane, at]).cpu()
                targets = ids[lane, start + at + 1]
                totals.index_add_(0, batch[lane], scores.gather(1, targets[:, None])[:, 0].double())
                misses.index_add_(0, batch[lane], (scores.argmax(1) != targets).long())
    return list(map(Likelihood, totals.tolist(), (misses == 0).tolist()))
