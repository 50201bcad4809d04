"""Chooses a vocabulary in one pass over the text.

Ids depend on counts that are known only at the end. So the text is first written with provisional
ids, and `finish` gives the table from those to the final ones.
"""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from txl_dist import text
from txl_dist.data.shards import token_dtype
from txl_dist.data.tokenizers import Tokenizer, WordTokenizer
from txl_dist.errors import UserError


class VocabularyBuilder(ABC):
    kind: type[Tokenizer]
    dtype = np.dtype(np.uint32)  # of the provisional ids
    scan: Callable[[bytes], Any]  # the heavy work on a piece; it needs no other piece

    def provisional_ids(self, scanned: Any) -> np.ndarray:
        return scanned

    @abstractmethod
    def finish(self, training_ids: Iterable[np.ndarray]) -> tuple[Tokenizer, np.ndarray]: ...


class FixedVocabulary(VocabularyBuilder):
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.kind, self.dtype = type(tokenizer), token_dtype(len(tokenizer))
        self.scan = tokenizer.encode

    def finish(self, training_ids: Iterable[np.ndarray]) -> tuple[Tokenizer, np.ndarray]:
        return self._tokenizer, np.arange(len(self._tokenizer))


class WordVocabulary(VocabularyBuilder):
    """The training split's words, most frequent first; ties go to the one seen first."""

    kind = WordTokenizer

    def __init__(self, max_size: int | None = None, min_count: int = 1) -> None:
        self._max_size, self._min_count = max_size, min_count
        self._seen: dict[str, int] = defaultdict(count().__next__)
        self.scan = _number_words

    def provisional_ids(self, scanned: tuple[list[str], np.ndarray]) -> np.ndarray:
        words, local_ids = scanned
        return np.fromiter(map(self._seen.__getitem__, words), self.dtype, len(words))[local_ids]

    def finish(self, training_ids: Iterable[np.ndarray]) -> tuple[Tokenizer, np.ndarray]:
        eos, unk = self._seen["<eos>"], self._seen["<unk>"]
        counts = count_ids(training_ids, len(self._seen))
        kept, table = most_frequent(counts, [eos, unk], self._max_size, self._min_count)
        words = list(self._seen)
        return WordTokenizer([words[i] for i in kept]), table


def _number_words(piece: bytes) -> tuple[list[str], np.ndarray]:
    numbers: dict[str, int] = defaultdict(count().__next__)
    words = WordTokenizer([]).split(piece)
    local_ids = np.fromiter(map(numbers.__getitem__, words), np.uint32, len(words))
    return list(numbers), local_ids


def count_ids(chunks: Iterable[np.ndarray], size: int) -> np.ndarray:
    return sum((np.bincount(ids, minlength=size) for ids in chunks), np.zeros(size, np.int64))


def most_frequent(
    counts: np.ndarray, reserved: list[int], max_size: int | None, min_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """The provisional ids to keep, in order, and each provisional id's final one.

    The `reserved` ids always stay, and the last of them stands for all that do not.
    """
    if max_size is not None and max_size <= len(reserved):
        raise UserError(f"--vocab-size must be at least {len(reserved) + 1}.")
    order = np.argsort(-counts, kind="stable")
    ordinary = order[(counts[order] >= min_count) & ~np.isin(order, reserved)]
    keep = np.zeros(len(counts), bool)
    keep[ordinary[: max_size and max_size - len(reserved)]] = keep[reserved] = True
    counts = counts.copy()
    counts[reserved[-1]] += counts[~keep].sum()
    order = np.argsort(-counts, kind="stable")
    kept = order[keep[order]]
    table = np.full(len(counts), np.flatnonzero(kept == reserved[-1])[0])
    table[kept] = np.arange(len(kept))
    return kept, table


def read_word_list(path: Path, encoding: str | None = None) -> list[str]:
    """One token a line, in id order; whatever follows it on its line is ignored."""
    lines = text.read_text(path, encoding).rstrip().split("\n")
    words = [(line.split() or [""])[0] for line in lines]
    if "" in words:
        raise UserError(f"{path}, line {words.index('') + 1} is empty. Give one token a line.")
    word, times = Counter(words).most_common(1)[0]
    if times > 1:
        raise UserError(f"{path} lists {word!r} {times} times. A token can have only one id.")
    return words
