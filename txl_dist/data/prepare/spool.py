"""Token ids in a temporary file, so that no text has to fit in memory."""

import tempfile
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from txl_dist import console
from txl_dist.data.corpus import ArrayTokens
from txl_dist.data.shards import Chunk


class Spool:
    """A temporary file of token ids, with the places where documents begin."""

    def __init__(self, dtype: np.dtype, folder: Path | None = None) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (closed by __exit__)
        self._dtype = dtype
        self._starts = array("q")
        self.length = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._file.close()

    @property
    def starts(self) -> np.ndarray:
        return np.array(self._starts, np.int64)

    def append(self, ids: np.ndarray, starts: Iterable[int] = ()) -> None:
        """`starts` are the places in `ids` where a document begins."""
        self._starts.extend(self.length + start for start in starts)
        self._file.write(ids.astype(self._dtype).tobytes())
        self.length += len(ids)

    def read(self, start: int, stop: int) -> Chunk:
        self._file.seek(start * self._dtype.itemsize)
        tokens = np.frombuffer(self._file.read((stop - start) * self._dtype.itemsize), self._dtype)
        starts = np.frombuffer(self._starts, np.int64)
        first, last = starts.searchsorted([start, stop])
        return Chunk(tokens, starts[first:last] - start)

    def array(self) -> np.ndarray:
        """Everything written so far. It stays readable after the spool closes."""
        self._file.flush()
        return np.memmap(self._file, self._dtype, "r") if self.length else np.empty(0, self._dtype)

    def mapped(self) -> ArrayTokens:
        return ArrayTokens(self.array(), self.starts)


class TokenRange(NamedTuple):
    """The parts of a spool that become one split, with `separator` between them."""

    spool: Spool
    parts: np.ndarray  # [n, 2]: where each starts and stops
    separator: np.ndarray = np.empty(0, np.uint8)

    @classmethod
    def whole(cls, spool: Spool) -> "TokenRange":
        return cls(spool, np.array([[0, spool.length]]))

    @property
    def length(self) -> int:
        return int(np.diff(self.parts).sum()) + len(self.separator) * max(len(self.parts) - 1, 0)

    def chunks(self, size: int) -> Iterator[Chunk]:
        """Of `size` tokens each, but for the last. Each part after the first begins a document."""
        tokens: list[np.ndarray] = []
        starts: list[np.ndarray] = []
        held = 0
        for piece in self._pieces(size):
            tokens.append(piece.tokens)
            starts.append(piece.starts + held)
            held += len(piece.tokens)
            while held >= size:
                ids, marks = np.concatenate(tokens), np.unique(np.concatenate(starts))
                yield Chunk(ids[:size], marks[marks < size])
                tokens, starts, held = [ids[size:]], [marks[marks >= size] - size], held - size
        if held:
            yield Chunk(np.concatenate(tokens), np.unique(np.concatenate(starts)))

    def _pieces(self, size: int) -> Iterator[Chunk]:
        joint = Chunk(self.separator, np.array([len(self.separator)]))
        for number, (start, stop) in enumerate(self.parts):
            if number:
                yield joint
            for at in range(start, stop, size):
                yield self.spool.read(at, min(at + size, stop))


TOKENS_AT_ONCE = 1 << 24
SENTENCES_AT_ONCE = 1 << 17


def shuffled_sentences(source: Spool, boundary: int, times: int, out: Spool) -> TokenRange:
    """The sentences in `times` random orders, with `boundary` after each and before the first."""
    chunks = enumerate(TokenRange.whole(source).chunks(TOKENS_AT_ONCE))
    found = [np.flatnonzero(chunk.tokens == boundary) + i * TOKENS_AT_ONCE for i, chunk in chunks]
    edges = np.concatenate([[-1], *found]) + 1
    tokens = source.array()
    sentences = len(edges) - 1

    out.append(np.array([boundary]), starts=[0])
    with console.progress("shuffling", times * sentences) as bar:
        for seed in range(times):
            # RandomState's stream is frozen, so every numpy prepares the same corpus.
            order = np.random.RandomState(seed).permutation(sentences)
            for first in range(0, sentences, SENTENCES_AT_ONCE):
                chosen = order[first : first + SENTENCES_AT_ONCE]
                starts = edges[chosen]
                lengths = edges[chosen + 1] - edges[chosen]
                shifts = starts - (lengths.cumsum() - lengths)
                out.append(tokens[np.arange(lengths.sum()) + shifts.repeat(lengths)])
                bar.advance(len(chosen))
    return TokenRange.whole(out)
