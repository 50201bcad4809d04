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
        self._prompts = array("q")  # where each begins, and where it ends
        self.length = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._file.close()

    @property
    def starts(self) -> np.ndarray:
        return np.array(self._starts, np.int64)

    def append(
        self, ids: np.ndarray, starts: Iterable[int] = (), prompts: Iterable[int] = ()
    ) -> None:
        """With the places in `ids` where a document begins, and where prompts begin and end."""
        self._prompts.extend(self.length + place for place in prompts)
        self._starts.extend(self.length + start for start in starts)
        self._file.write(ids.astype(self._dtype).tobytes())
        self.length += len(ids)

    def read(self, start: int, stop: int) -> Chunk:
        self._file.seek(start * self._dtype.itemsize)
        tokens = np.frombuffer(self._file.read((stop - start) * self._dtype.itemsize), self._dtype)
        starts = np.frombuffer(self._starts, np.int64)
        first, last = starts.searchsorted([start, stop])
        return Chunk(tokens, starts[first:last] - start, self._counted(start, stop))

    def array(self) -> np.ndarray:
        """Everything written so far. It stays readable after the spool closes."""
        self._file.flush()
        return np.memmap(self._file, self._dtype, "r") if self.length else np.empty(0, self._dtype)

    def mapped(self) -> ArrayTokens:
        return ArrayTokens(self.array(), self.starts, self._counted(0, self.length))

    @property
    def has_prompts(self) -> bool:
        return bool(self._prompts)

    def _counted(self, start: int, stop: int) -> np.ndarray | None:
        if not self.has_prompts:
            return None
        edges = np.frombuffer(self._prompts, np.int64)
        return edges.searchsorted(np.arange(start, stop), side="right") % 2 == 0


class TokenRange(NamedTuple):
    """The parts of a spool that become one split, with `separator` between them.

    A part that is cut from the middle of a document gets the `opening` token, as documents have.
    """

    spool: Spool
    parts: np.ndarray  # [n, 2]: where each starts and stops
    separator: np.ndarray = np.empty(0, np.uint8)
    opening: np.ndarray = np.empty(0, np.uint8)

    @classmethod
    def whole(cls, spool: Spool) -> "TokenRange":
        return cls(spool, np.array([[0, spool.length]]))

    @property
    def length(self) -> int:
        separators = len(self.separator) * max(len(self.parts) - 1, 0)
        openings = len(self.opening) * int(self._needs_opening().sum())
        return int(np.diff(self.parts).sum()) + separators + openings

    def chunks(self, size: int) -> Iterator[Chunk]:
        """Of `size` tokens each, but for the last. Each part after the first begins a document."""
        held: list[Chunk] = []
        length = 0
        for piece in self._pieces(size):
            held.append(piece._replace(starts=piece.starts + length))
            length += len(piece.tokens)
            while length >= size:
                first, rest = _cut(_joined(held), size)
                yield first
                held, length = [rest], length - size
        if length:
            yield _joined(held)

    def _needs_opening(self) -> np.ndarray:
        if not len(self.opening):
            return np.zeros(len(self.parts), bool)
        return ~np.isin(self.parts[:, 0], self.spool.starts)

    def _pieces(self, size: int) -> Iterator[Chunk]:
        def added(ids: np.ndarray, start: int, counts: bool) -> Chunk:
            counted = np.full(len(ids), counts) if self.spool.has_prompts else None
            return Chunk(ids, np.array([start]), counted)

        joint = added(self.separator, len(self.separator), counts=True)
        opening = added(self.opening, 0, counts=False)
        needs_opening = self._needs_opening()
        for number, (start, stop) in enumerate(self.parts):
            if number:
                yield joint
            if needs_opening[number]:
                yield opening
            for at in range(start, stop, size):
                yield self.spool.read(at, min(at + size, stop))


def _joined(chunks: list[Chunk]) -> Chunk:
    tokens, starts, counted = zip(*chunks, strict=True)
    marks = None if counted[0] is None else np.concatenate(counted)
    return Chunk(np.concatenate(tokens), np.unique(np.concatenate(starts)), marks)


def _cut(chunk: Chunk, at: int) -> tuple[Chunk, Chunk]:
    tokens, starts, counted = chunk
    before, after = (None, None) if counted is None else np.split(counted, [at])
    first = Chunk(tokens[:at], starts[starts < at], before)
    return first, Chunk(tokens[at:], starts[starts >= at] - at, after)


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
