"""Streams documents through a tokenizer into a spool."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from txl_dist.data.corpus import Tokens
from txl_dist.data.prepare.parallel import ordered_map
from txl_dist.data.prepare.spool import Spool, TokenRange
from txl_dist.data.prepare.vocabulary import FixedVocabulary, Scanned, VocabularyBuilder
from txl_dist.data.sources.documents import Document, Sources
from txl_dist.data.sources.paths import find_files
from txl_dist.data.tokenizers import Tokenizer
from txl_dist.data.tokenizers.base import AddedPiece, own_length

BATCH_BYTES = 1 << 20


class _WithPrompts(bytes):
    """A piece in which `prompts` alternately begin and end."""

    prompts: list[int]

    @classmethod
    def of(cls, parts: list[bytes]) -> "_WithPrompts":
        """From pairs of a prompt and an answer."""
        piece = cls(b"".join(parts))
        piece.prompts = [0, *accumulate(map(len, parts[:-1]))]
        return piece


class _Opening(AddedPiece):
    """The token before a text. It is given, so like a prompt it is never predicted."""

    def __init__(self, token: bytes) -> None:
        self.prompts = [0, len(token)]


def tokenize(
    documents: Iterable[Iterable[bytes]],
    vocabulary: VocabularyBuilder,
    spool: Spool,
    parallel: bool = False,
    separator: bytes = b"",
) -> int | None:
    """Takes each document's pieces. Returns their bytes, or None if a score leaves some out."""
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
    scan = partial(_scan, vocabulary)
    for scanned, prompts in ordered_map(scan, batches()) if parallel else map(scan, batches()):
        offsets = [0, *accumulate(scanned.lengths)]
        starts = [offsets[piece] for piece in firsts.popleft()]
        spool.append(vocabulary.provisional_ids(scanned), starts, prompts)
        keeps_all &= scanned.keeps_all
    return own_bytes if keeps_all else None


def _scan(vocabulary: VocabularyBuilder, pieces: list[bytes]) -> tuple[Scanned, list[int]]:
    """The pieces' ids, and where among those the prompts begin and end."""
    scanned = vocabulary.scan(pieces)
    if any(isinstance(piece, _WithPrompts) for piece in pieces):
        scanned = scanned._replace(keeps_all=False)
    return scanned, [
        offset + count
        for piece, offset in zip(pieces, accumulate(scanned.lengths, initial=0), strict=False)
        if isinstance(piece, _WithPrompts | _Opening)
        for count in vocabulary.reader.tokens_before(piece, piece.prompts)
    ]


def pieces_of(documents: Iterable[Document], reader: Tokenizer) -> Iterator[Iterator[bytes]]:
    """Each document's pieces, as that tokenizer gets them."""
    return (document_pieces(document, reader) for document in documents)


def document_pieces(document: Document, reader: Tokenizer) -> Iterator[bytes]:
    """Its text, with the tokens that a pretrained model expects before it and after an answer."""
    opening = (reader.opening or "").encode()
    if document.exchange is None:
        for number, piece in enumerate(
            reader.pieces(document.blocks, document.name, document.encoding)
        ):
            if number == 0 and not piece.startswith(opening):
                yield _Opening(opening)
            yield piece
        return
    *earlier, last = (list(reader.pieces([part], document.name, None)) for part in document.blocks)
    parts = [b"".join(piece for piece in own if own_length(piece)) for own in earlier]
    parts.append(b"".join(last))
    if not document.exchange.is_chat:
        if not parts[0].startswith(opening):
            yield _Opening(opening)
        end = (reader.conventions.eos_token or "").encode()  # or the model never learns to stop
        parts[-1] = parts[-1].removesuffix(end) + end
    yield _WithPrompts.of(parts)


def sources_of(path: str | Path, tokenizer: Tokenizer, **options: Any) -> Sources:
    """The documents at a path or glob, read as this tokenizer needs them."""
    return Sources(find_files([path]), **options | reading_for(tokenizer))


def reading_for(tokenizer: Tokenizer) -> dict[str, Any]:
    """The options of `Sources` that a tokenizer decides."""
    as_bytes = tokenizer.kind == "byte"
    has_template = tokenizer.conventions.chat_template
    return {
        "content": tokenizer.content,
        "sample_rate": tokenizer.sample_rate,
        "as_bytes": as_bytes,
        "template": tokenizer.conventions.render_chat if has_template else None,
    }


def tokenize_sources(documents: Iterable[Document], tokenizer: Tokenizer) -> Tokens:
    vocabulary = FixedVocabulary(tokenizer)
    with Spool(vocabulary.dtype) as spool:
        own_bytes = tokenize(pieces_of(documents, tokenizer), vocabulary, spool)
        text = spool.mapped()
        if own_bytes is None:
            text.no_bpb = text.what_is_left_out
        elif tokenizer.content == "text":
            chunks = TokenRange.whole(spool).chunks(BATCH_BYTES)
            text.byte_share = tokenizer.byte_share(own_bytes, (chunk.tokens for chunk in chunks))
        return text
