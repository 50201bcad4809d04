"""Several corpora in one run. Each has whole lanes, so every lane's memory stays valid."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import PurePosixPath
from typing import NamedTuple

from txl_dist import files
from txl_dist.data.corpus import Corpus, Split
from txl_dist.errors import UserError
from txl_dist.urls import public_url


class Part(NamedTuple):
    """One corpus of a run, and the lanes that read it."""

    name: str  # for logs; empty if it is the only one
    corpus: Corpus
    lanes: range


def share_lanes(weights: Sequence[float], lanes: int) -> list[int]:
    """One lane for each weight, then each further lane to the one furthest below its share."""
    if len(weights) > lanes:
        raise UserError(
            f"data.mix has {len(weights)} corpora, but train.batch_size only {lanes} lanes."
        )
    due = [lanes * weight / sum(weights) for weight in weights]
    counts = [1] * len(weights)
    for _ in range(lanes - len(weights)):
        counts[max(range(len(due)), key=lambda i: due[i] - counts[i])] += 1
    return counts


class Mixture(Corpus):
    """Corpora of one vocabulary. It has no text of its own: see `parts`."""

    def __init__(self, weights: Mapping[Corpus, float], lanes: int) -> None:
        first, *others = weights
        for other in others:
            if other.tokenizer.fingerprint != first.tokenizer.fingerprint:
                raise UserError(
                    f"{first.location} and {other.location} have different vocabularies. "
                    f"Prepare one again with: txl prepare ... --vocab {first.location}"
                )
        counts = share_lanes(list(weights.values()), lanes)
        names = [PurePosixPath(public_url(corpus.location)).name for corpus in weights]
        if len(set(names)) < len(names):
            names = [f"{number}-{name}" for number, name in enumerate(names, start=1)]
        blocks = (range(end - n, end) for end, n in zip(accumulate(counts), counts, strict=True))
        self.parts = list(map(Part, names, weights, blocks))
        self.tokenizer = first.tokenizer
        self.location = "data.mix"
        identity = [[corpus.fingerprint for corpus in weights], counts]
        self.manifest = {"fingerprint": files.json_digest(identity), "dataset": None}

    def split(self, name: str) -> Split:
        raise UserError(f"A mixture has no {name} split of its own. Read the corpora in its parts.")


def parts_of(corpus: Corpus, lanes: int) -> list[Part]:
    return corpus.parts if isinstance(corpus, Mixture) else [Part("", corpus, range(lanes))]
