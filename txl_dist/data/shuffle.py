"""Packs a corpus of independent sentences in several random orders."""

import numpy as np

from txl_dist import console
from txl_dist.data.spool import Spool, Stretch

TOKENS_AT_ONCE, SENTENCES_AT_ONCE = 1 << 24, 1 << 17


def shuffled_sentences(source: Stretch, boundary: int, times: int, out: Spool) -> Stretch:
    """`source` has `boundary` after each sentence. The result also has one before the first."""
    chunks = enumerate(source.chunks(TOKENS_AT_ONCE))
    found = [np.flatnonzero(chunk.tokens == boundary) + i * TOKENS_AT_ONCE for i, chunk in chunks]
    edges = np.concatenate([[-1], *found]) + source.start + 1
    tokens, sentences = source.spool.array(), len(edges) - 1

    out.append(np.array([boundary]), starts=[0])
    with console.progress("shuffling", times * sentences) as bar:
        for seed in range(times):
            # RandomState's stream is frozen, so every numpy prepares the same corpus.
            order = np.random.RandomState(seed).permutation(sentences)
            for first in range(0, sentences, SENTENCES_AT_ONCE):
                chosen = order[first : first + SENTENCES_AT_ONCE]
                starts, lengths = edges[chosen], edges[chosen + 1] - edges[chosen]
                shifts = starts - (lengths.cumsum() - lengths)
                out.append(tokens[np.arange(lengths.sum()) + shifts.repeat(lengths)])
                bar.advance(len(chosen))
    return Stretch(out, 0, out.length)
