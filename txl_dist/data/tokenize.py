"""Streams documents through a tokenizer into a spool."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import accumulate

from txl_dist.data.corpus import Tokens
from txl_dist.data.parallel import ordered_map
from txl_dist.data.sources import Document, Sources, find_files
from txl_dist.data.spool import Spool
from txl_dist.data.tokenizers import Tokenizer
from txl_dist.data.vocabulary import FixedVocabulary, VocabularyBuilder

BATCH_BYTES = 1 << 20


def tokenize(
    documents: Iterable[Document], vocabulary: VocabularyBuilder, spool: Spool, parallel: bool
) -> None:
    first_pieces: deque[list[int]] = deque()  # for each batch under way, which begin a document

    def batches() -> Iterator[list[bytes]]:
        batch: list[bytes] = []
        firsts: list[int] = []
        size = 0
        for document in documents:
            pieces = vocabulary.kind.pieces(document.blocks, document.name, document.encoding)
            for number, piece in enumerate(pieces):
                if size >= BATCH_BYTES:
                    first_pieces.append(firsts)
                    yield batch
                    batch, firsts, size = [], [], 0
                if number == 0:
                    firsts.append(len(batch))
                batch.append(piece)
                size += len(piece)
        if batch:
            first_pieces.append(firsts)
            yield batch

    for scanned in (ordered_map if parallel else map)(vocabulary.scan, batches()):
        offsets = [0, *accumulate(scanned.lengths)]
        starts = [offsets[piece] for piece in first_pieces.popleft()]
        spool.append(vocabulary.provisional_ids(scanned), starts)


def tokenize_file(path: str, tokenizer: Tokenizer, encoding: str | None = None) -> Tokens:
    vocabulary = FixedVocabulary(tokenizer)
    with Spool(vocabulary.dtype) as spool:
        tokenize(Sources(find_files([path]), encoding), vocabulary, spool, parallel=False)
        return spool.mapped()


def file_pieces(path: str, tokenizer: Tokenizer, encoding: str | None = None) -> Iterator[bytes]:
    for document in Sources(find_files([path]), encoding):
        yield from tokenizer.pieces(document.blocks, document.name, document.encoding)
