"""Streams documents through a tokenizer into a spool."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import accumulate

from txl_dist.data.corpus import Tokens
from txl_dist.data.prepare.parallel import ordered_map
from txl_dist.data.prepare.spool import Spool
from txl_dist.data.prepare.vocabulary import FixedVocabulary, VocabularyBuilder
from txl_dist.data.sources.documents import Document, Sources
from txl_dist.data.tokenizers import Tokenizer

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
                    batch = []
                    firsts = []
                    size = 0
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


def tokenize_sources(sources: Sources, tokenizer: Tokenizer) -> Tokens:
    vocabulary = FixedVocabulary(tokenizer)
    with Spool(vocabulary.dtype) as spool:
        tokenize(sources, vocabulary, spool, parallel=False)
        return spool.mapped()


def clean_documents(sources: Sources, tokenizer: Tokenizer) -> Iterator[Iterator[bytes]]:
    """Each document's pieces, as the tokenizer would get them."""
    return (tokenizer.pieces(one.blocks, one.name, one.encoding) for one in sources)
