"""Streams documents through a tokenizer into a spool."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

from txl_dist.data.corpus import LEAVES_TEXT_OUT, Tokens
from txl_dist.data.prepare.parallel import ordered_map
from txl_dist.data.prepare.spool import Spool, TokenRange
from txl_dist.data.prepare.vocabulary import FixedVocabulary, VocabularyBuilder
from txl_dist.data.sources.documents import Document, Sources
from txl_dist.data.sources.paths import find_files
from txl_dist.data.tokenizers import Tokenizer
from txl_dist.data.tokenizers.base import own_length

BATCH_BYTES = 1 << 20


def tokenize(
    documents: Iterable[Iterable[bytes]],
    vocabulary: VocabularyBuilder,
    spool: Spool,
    parallel: bool = False,
    separator: bytes = b"",
) -> int | None:
    """Takes each document's pieces. Returns their bytes, or None if the tokens leave some out."""
    firsts: deque[list[int]] = deque()  # for each batch under way, the pieces that begin a document
    own_bytes = 0

    def batches() -> Iterator[list[bytes]]:
        nonlocal own_bytes
        batch: list[bytes] = []
        size = 0
        for pieces in documents:
            for number, piece in enumerate(pieces):
                if size >= BATCH_BYTES:
                    yield batch
                    batch = []
                    size = 0
                if not batch:
                    firsts.append([])
                if number == 0:
                    batch += [separator] if separator and own_bytes else []
                    firsts[-1].append(len(batch))
                batch.append(piece)
                size += len(piece)
                own_bytes += own_length(piece)
        if batch:
            yield batch

    keeps_all = True
    for scanned in (ordered_map if parallel else map)(vocabulary.scan, batches()):
        offsets = [0, *accumulate(scanned.lengths)]
        starts = [offsets[piece] for piece in firsts.popleft()]
        spool.append(vocabulary.provisional_ids(scanned), starts)
        keeps_all &= scanned.keeps_all
    return own_bytes if keeps_all else None


def pieces_of(documents: Iterable[Document], reader: Tokenizer) -> Iterator[Iterator[bytes]]:
    """Each document's pieces, as that tokenizer gets them."""
    return (reader.pieces(one.blocks, one.name, one.encoding) for one in documents)


def sources_of(path: str | Path, tokenizer: Tokenizer, **options: Any) -> Sources:
    """The documents at a path or glob, read as this tokenizer needs them."""
    return Sources(find_files([path]), **options | reading_for(tokenizer))


def reading_for(tokenizer: Tokenizer) -> dict[str, Any]:
    """The options of `Sources` that a tokenizer decides."""
    as_bytes = tokenizer.kind == "byte"
    return {
        "content": tokenizer.content,
        "sample_rate": tokenizer.sample_rate,
        "as_bytes": as_bytes,
    }


def tokenize_sources(documents: Iterable[Document], tokenizer: Tokenizer) -> Tokens:
    vocabulary = FixedVocabulary(tokenizer)
    with Spool(vocabulary.dtype) as spool:
        own_bytes = tokenize(pieces_of(documents, tokenizer), vocabulary, spool)
        text = spool.mapped()
        if own_bytes is None:
            text.no_bpb = LEAVES_TEXT_OUT
        elif tokenizer.content == "text":
            chunks = TokenRange.whole(spool).chunks(BATCH_BYTES)
            text.byte_share = tokenizer.byte_share(own_bytes, (chunk.tokens for chunk in chunks))
        return text
