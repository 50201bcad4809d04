"""Chooses a vocabulary in one pass over the text.

Ids depend on counts that are known only at the end. So the text is first written with provisional
ids, and `finish` gives the table from those to the final ones.
"""

import sys
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple

import numpy as np

from txl_dist import files
from txl_dist.data.shards import token_dtype
from txl_dist.data.sources.arrays import MOST_IDS
from txl_dist.data.tokenizers import IdsTokenizer, Tokenizer
from txl_dist.data.tokenizers.basic import CharTokenizer, WordTokenizer, code_points
from txl_dist.errors import UserError


class Scanned(NamedTuple):
    """A batch of text as ids."""

    ids: np.ndarray
    lengths: list[int]  # of each piece, in tokens
    words: Sequence[str] = ()  # what the ids stand for, if they are this batch's own
    keeps_all: bool = True  # see `Tokenizer.keeps`


@dataclass(frozen=True)
class Limits:
    max_size: int | None = None
    min_count: int = 1


class VocabularyBuilder(ABC):
    """Gives text provisional ids while it counts, and the final vocabulary at the end."""

    reader: Tokenizer  # cuts documents into pieces as the final tokenizer would
    dtype = np.dtype(np.uint32)  # of the provisional ids

    @abstractmethod
    def scan(self, pieces: list[bytes]) -> Scanned:
        """Turns text into ids. It may run in another process, so it changes no state."""

    def provisional_ids(self, scanned: Scanned) -> np.ndarray:
        return scanned.ids

    def reserve(self, piece: bytes) -> None:  # noqa: B027 (most need do nothing)
        """Makes sure that the vocabulary can spell a separator."""

    @abstractmethod
    def finish(self, training_ids: Iterable[np.ndarray]) -> tuple[Tokenizer, np.ndarray]: ...


def _joined(each: list[np.ndarray]) -> Scanned:
    return Scanned(np.concatenate(each), list(map(len, each)))


class FixedVocabulary(VocabularyBuilder):
    """A vocabulary that is given, so that its ids are final at once."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.reader = tokenizer
        self.dtype = token_dtype(len(tokenizer))

    def scan(self, pieces: list[bytes]) -> Scanned:
        scanned = _joined(list(map(self._tokenizer.encode_bytes, pieces)))
        return scanned._replace(keeps_all=all(map(self._tokenizer.keeps, pieces)))

    def finish(self, training_ids: Iterable[np.ndarray]) -> tuple[Tokenizer, np.ndarray]:
        return self._tokenizer, np.arange(len(self._tokenizer))

    def reserve(self, piece: bytes) -> None:
        ids = self._tokenizer.encode_bytes(piece).tolist()
        is_split = self.reader.kind == "bpe" and len(ids) > 1 and piece.strip()
        if is_split or not ids or self._tokenizer.unknown in ids:
            raise UserError(f"--separator {piece.decode()!r} is not a token of this vocabulary.")


class IdsVocabulary(VocabularyBuilder):
    """Ids that are ready made: a `given` tokenizer's, or the integers up to the largest seen."""

    def __init__(self, given: Tokenizer | None = None) -> None:
        self.reader = IdsTokenizer(MOST_IDS if given is None else len(given))
        self._given = given
        self._size = 1 if given is None else len(given)

    def scan(self, pieces: list[bytes]) -> Scanned:
        return _joined(list(map(self.reader.encode_bytes, pieces)))

    def provisional_ids(self, scanned: Scanned) -> np.ndarray:
        self._size = max(self._size, int(scanned.ids.max(initial=0)) + 1)
        return scanned.ids

    def finish(self, training_ids: Iterable[np.ndarray]) -> tuple[Tokenizer, np.ndarray]:
        return self._given or IdsTokenizer(self._size), np.arange(self._size)


class CharVocabulary(VocabularyBuilder):
    """The training split's characters, most frequent first."""

    def __init__(self, limits: Limits) -> None:
        self.reader = CharTokenizer(CharTokenizer.UNKNOWN, composes=True)
        self._limits = limits
        self._reserved: list[int] = []

    def reserve(self, piece: bytes) -> None:
        self._reserved = sorted(set(code_points(piece).tolist()))

    def scan(self, pieces: list[bytes]) -> Scanned:
        return _joined(list(map(code_points, pieces)))

    def finish(self, training_ids: Iterable[np.ndarray]) -> tuple[Tokenizer, np.ndarray]:
        counts = count_ids(training_ids, sys.maxunicode + 1)
        kept, table = _most_frequent(
            counts, [*self._reserved, ord(CharTokenizer.UNKNOWN)], self._limits
        )
        return CharTokenizer("".join(map(chr, kept)), composes=True), table


class WordVocabulary(VocabularyBuilder):
    """The training split's words, most frequent first; ties go to the one seen first."""

    def __init__(self, limits: Limits, composes: bool = True) -> None:
        self.reader = WordTokenizer([], composes=composes)
        self._limits = limits
        self._seen = _numbering()
        self._reserved: list[str] = []

    def reserve(self, piece: bytes) -> None:
        self._reserved = sorted(set(piece.decode().split()) - {"<eos>", "<unk>"})

    def __reduce__(self) -> tuple[type, tuple[Limits]]:
        return WordVocabulary, (self._limits,)  # a worker has no use for the words seen

    def scan(self, pieces: list[bytes]) -> Scanned:
        tokenizer = WordTokenizer([])
        each = list(map(tokenizer.split, pieces))
        numbers = _numbering()
        ids = np.fromiter(map(numbers.__getitem__, chain.from_iterable(each)), self.dtype)
        return Scanned(ids, list(map(len, each)), list(numbers), all(map(tokenizer.keeps, pieces)))

    def provisional_ids(self, scanned: Scanned) -> np.ndarray:
        return np.fromiter(map(self._seen.__getitem__, scanned.words), self.dtype)[scanned.ids]

    def finish(self, training_ids: Iterable[np.ndarray]) -> tuple[Tokenizer, np.ndarray]:
        reserved = [self._seen[word] for word in (*self._reserved, "<eos>", "<unk>")]
        kept, table = _most_frequent(
            count_ids(training_ids, len(self._seen)), reserved, self._limits
        )
        words = list(self._seen)
        return WordTokenizer([words[i] for i in kept], composes=self.reader.composes), table


def _numbering() -> dict[str, int]:
    """Gives each new key the next number."""
    return defaultdict(count().__next__)


def count_ids(chunks: Iterable[np.ndarray], size: int) -> np.ndarray:
    return sum((np.bincount(ids, minlength=size) for ids in chunks), np.zeros(size, np.int64))


def _most_frequent(
    counts: np.ndarray, reserved: list[int], limits: Limits
) -> tuple[np.ndarray, np.ndarray]:
    """The provisional ids to keep, in order, and each provisional id's final one.

    The `reserved` ids always stay, and the last of them stands for all that do not.
    """
    room = len(counts) if limits.max_size is None else max(limits.max_size - len(reserved), 0)
    order = np.argsort(-counts, kind="stable")
    ordinary = order[(counts[order] >= limits.min_count) & ~np.isin(order, reserved)]
    keep = np.zeros(len(counts), bool)
    keep[ordinary[:room]] = keep[reserved] = True
    counts[reserved[-1]] += counts[~keep].sum()
    order = np.argsort(-counts, kind="stable")
    kept = order[keep[order]]
    table = np.full(len(counts), np.flatnonzero(kept == reserved[-1])[0])
    table[kept] = np.arange(len(kept))
    return kept, table


def read_word_list(path: Path) -> list[str]:
    """One token a line, in id order; whatever follows it on its line is ignored."""
    lines = files.read_text(path).rstrip().split("\n")
    # Only ASCII whitespace ends a token: One Billion Word's list may hold the other kinds.
    words = [(line.encode().split() or [b""])[0].decode() for line in lines]
    if "" in words:
        raise UserError(f"{path}, line {words.index('') + 1} is empty. Give one token a line.")
    word, times = Counter(words).most_common(1)[0]
    if times > 1:
        raise UserError(f"{path} lists {word!r} {times} times. A token can have only one id.")
    return words
