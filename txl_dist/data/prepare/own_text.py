"""Prepares a user's own documents, which have to be split into train, valid and test."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from txl_dist.console import log
from txl_dist.data.corpus import CORPUS, SPLITS, Corpus
from txl_dist.data.prepare.catalog import Catalog, Source
from txl_dist.data.prepare.pipeline import Text, write_corpus
from txl_dist.data.prepare.splits import HELD_OUT_SHARE, Plan, Role
from txl_dist.data.prepare.spool import Spool, TokenRange
from txl_dist.data.prepare.tokenize import tokenize
from txl_dist.data.prepare.vocabulary import VocabularyBuilder
from txl_dist.data.sources.documents import Document
from txl_dist.data.tokenizers.bpe import (
    SubwordTokenizer,
    learn_subwords,
    sample_of,
    untrained_subwords,
)
from txl_dist.errors import UserError


class Documents(NamedTuple):
    """A user's documents. Each one's `source` is a number in `sources`."""

    each: Iterable[Document]
    sources: Sequence[Source]
    by_names: bool = True  # whether files named train, valid or test are those splits


class Tally(NamedTuple):
    """What went where. Each array has a number for each source."""

    documents: dict[str, np.ndarray]  # by split, and "left out"
    tokens: dict[str, np.ndarray]  # by split, without separators
    held_out_by_name: list[str]  # examples of the files that a data set's own splits hold


def prepare_documents(
    documents: Documents,
    vocabulary: VocabularyBuilder,
    out: Path,
    *,
    overwrite: bool = False,
    separator: bytes = b"",
) -> tuple[Corpus, Tally]:
    """Writes the corpus. Each split has its documents in the order given."""
    with CORPUS.create(out, overwrite) as folder, Spool(vocabulary.dtype, folder) as spool:
        reader = vocabulary.reader
        catalog = Catalog(reader, documents.sources, documents.by_names)
        if separator:
            vocabulary.reserve(separator)
        own_bytes = tokenize(catalog.read(documents.each), vocabulary, spool, True, separator)
        between = vocabulary.provisional_ids(vocabulary.scan([separator]))
        plan = catalog.plan()
        starts = spool.starts
        stops = np.append(starts - len(between), spool.length)[1:]
        parts = _parts(plan, starts, stops)
        _check(parts, catalog, plan, spool.length)

        texts = {}
        for name, (numbers, spans) in parts.items():
            is_cut = plan.is_cut[numbers]
            whole_bytes = int(catalog.lengths[numbers[~is_cut]].sum())
            texts[name] = Text(
                TokenRange(spool, _joined(spans, is_cut, numbers), between, reader.opening_ids),
                None if own_bytes is None else whole_bytes,
                TokenRange(spool, spans[is_cut]),
                separator_tokens=len(between) * (len(numbers) - 1),
                came_as_ids=reader.content == "ids",
            )
        write_corpus(folder, texts, vocabulary, separator=separator)
    return Corpus(out), _tally(catalog, plan, parts)


def learn_from_training_text(
    documents: Documents, size: int | None, special: str | None
) -> SubwordTokenizer:
    """Subwords that have seen no held-out text. It takes a pass over the documents of its own."""
    catalog = Catalog(untrained_subwords(), documents.sources, documents.by_names)
    sample = sample_of(catalog.read(documents.each))
    plan = catalog.plan()
    shares = np.where(plan.is_cut, 1 - 2 * HELD_OUT_SHARE, plan.roles == Role.TRAIN)
    return learn_subwords(sample, size, special, shares)


class _Parts(NamedTuple):
    """The documents that give text to a split, and the [n, 2] places of that text in the spool."""

    numbers: np.ndarray
    spans: np.ndarray


def _parts(plan: Plan, starts: np.ndarray, stops: np.ndarray) -> dict[str, _Parts]:
    """Each split's text. A cut document ends in `each` tokens for each of `plan.ends`."""
    is_cut = plan.is_cut
    lengths = stops - starts
    each = np.minimum(np.maximum(np.round(plan.share * lengths), 2), lengths // 3).astype(np.int64)
    each *= is_cut
    parts = {}
    for role, name in enumerate(SPLITS):
        is_in = plan.roles == role
        first, last = starts, stops
        if role == Role.TRAIN:
            is_in |= is_cut
            last = stops - len(plan.ends) * each
        elif role in plan.ends:
            is_in |= (plan.roles == Role.CUT) & (each > 0)
            last = stops - plan.ends[::-1].index(role) * each
            first = np.where(is_cut, last - each, starts)
        if is_in.any():
            parts[name] = _Parts(np.flatnonzero(is_in), np.stack([first, last], axis=1)[is_in])
    return parts


def _check(parts: dict[str, _Parts], catalog: Catalog, plan: Plan, tokens: int) -> None:
    for source in catalog.sources:
        if source.role != Role.TRAIN and (split := SPLITS[source.role]) not in parts:
            raise UserError(f"There is no {split} text in {source.name}.")
    if "train" not in parts and Role.LEFT_OUT in plan.roles:
        raise UserError("All the training text is also validation or test text. Name other text.")
    if "train" not in parts or (plan.ends and tokens < 6):
        raise UserError(f"The text has {tokens} tokens, too few for train, valid and test.")
    if "valid" not in parts:
        log.warning(
            "Nothing is held out, since the text only repeats a few short documents. "
            "To validate, give other text with --valid."
        )


def _joined(spans: np.ndarray, is_cut: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """The same text in fewer spans: whole documents that follow each other become one."""
    continues = (np.diff(numbers) == 1) & ~is_cut[:-1] & ~is_cut[1:]
    firsts, lasts = np.append(True, ~continues), np.append(~continues, True)
    return np.stack([spans[firsts, 0], spans[lasts, 1]], axis=1)


def _tally(catalog: Catalog, plan: Plan, parts: dict[str, _Parts]) -> Tally:
    source_of = catalog.source_numbers

    def by_source(chosen: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        return np.bincount(source_of[chosen], weights, len(catalog.sources)).astype(np.int64)

    documents = {name: by_source(part.numbers) for name, part in parts.items()}
    tokens = {name: by_source(n, spans[:, 1] - spans[:, 0]) for name, (n, spans) in parts.items()}
    documents["left out"] = by_source(plan.roles == Role.LEFT_OUT)
    return Tally(documents, tokens, catalog.held_out_by_name())
