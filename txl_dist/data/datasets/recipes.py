"""Each benchmark's splits, vocabulary and denominators."""

import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from txl_dist import files
from txl_dist.console import log
from txl_dist.data.corpus import CORPUS, SPLITS, Corpus
from txl_dist.data.datasets import pg19
from txl_dist.data.datasets.catalog import CATALOG
from txl_dist.data.datasets.obtain import Copy, download_dataset, find_copy
from txl_dist.data.prepare.pipeline import prepare
from txl_dist.data.prepare.splits import held_out_size
from txl_dist.data.prepare.tokenize import pieces_of
from txl_dist.data.prepare.vocabulary import (
    FixedVocabulary,
    Limits,
    VocabularyBuilder,
    WordVocabulary,
    read_word_list,
)
from txl_dist.data.sources.archives import BLOCK_BYTES
from txl_dist.data.sources.documents import Document, Sources
from txl_dist.data.tokenizers import Tokenizer
from txl_dist.data.tokenizers.basic import ByteTokenizer, WordTokenizer
from txl_dist.data.tokenizers.bpe import learn_subwords, sample_of, untrained_subwords
from txl_dist.errors import RunError, UserError

LM1B_SHUFFLES = 4


@dataclass(frozen=True)
class Request:
    """What a user asks `txl prepare` to do with a benchmark."""

    name: str
    out: Path
    copies: list[Path] = field(default_factory=list)  # on disk already; if none, it is downloaded
    mirror: str | None = None
    accept_non_canonical: bool = False
    tokenizer: Tokenizer | None = None  # a model's, in place of the benchmark's own
    protocol: str | None = None
    shuffles: int | None = None
    overwrite: bool = False


@dataclass(frozen=True)
class _Recipe:
    splits: dict[str, Iterable[Document]]
    vocabulary: VocabularyBuilder
    notes: dict[str, Any] = field(default_factory=dict)
    shuffles: int = 0


def prepare_dataset(request: Request) -> Corpus:
    CORPUS.check_free(request.out, request.overwrite)  # before a long download
    beside = request.out.resolve().parent
    beside.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=beside, prefix=".unpacked-") as scratch:
        copy = _obtain(request, Path(scratch))
        if copy.flaws and not request.accept_non_canonical:
            raise UserError(
                f"This is not the canonical {request.name}: {'; '.join(copy.flaws)}. Scores on it "
                "cannot be compared with published ones. To use it, pass --accept-non-canonical."
            )
        recipe = _RECIPES.get(request.name, _words)(request, copy)
        return prepare(
            recipe.splits,
            recipe.vocabulary,
            request.out,
            overwrite=request.overwrite,
            shuffles=recipe.shuffles,
            dataset={"name": request.name, "canonical": not copy.flaws, **recipe.notes},
        )


def _obtain(request: Request, scratch: Path) -> Copy:
    downloads = files.cache_folder() / "downloads" / request.name
    copies = request.copies
    try:
        if request.name == "pg19":
            copies = copies or [pg19.download_books(downloads, request.mirror)]
        else:
            copies = copies or download_dataset(CATALOG[request.name], downloads, request.mirror)
    except RunError as error:
        raise RunError(f"{error} Run it again to go on, or name a copy with --from.") from None
    if request.name == "pg19":
        return pg19.find_books(copies, scratch)
    return find_copy(CATALOG[request.name], copies, scratch)


def _sources(copy: Copy) -> dict[str, Iterable[Document]]:
    return {split: Sources(copy.files[split], label=split, raw=True) for split in SPLITS}


def _bytes(request: Request, copy: Copy) -> _Recipe:
    """The file is cut 90, 5 and 5 million before any byte is dropped."""
    content = copy.files["text"][0].read_bytes()
    valid, test = (len(content) - n * held_out_size(len(content)) for n in (2, 1))
    ends = zip(SPLITS, (0, valid, test), (valid, test, len(content)), strict=True)
    splits: dict[str, Iterable[Document]] = {
        split: [Document(split, _blocks(content, start, stop))] for split, start, stop in ends
    }
    # The original code loses enwik8's newlines, and its scores are per remaining byte.
    dropped = b"\n" if request.name == "enwik8" and request.protocol != "all-bytes" else b""
    occurs = np.zeros(256, bool)
    occurs[np.frombuffer(content, np.uint8)] = True
    symbols = [byte for byte in range(256) if occurs[byte] and byte not in dropped]
    tokenizer = request.tokenizer or ByteTokenizer(symbols, dropped)
    protocol = "all-bytes" if len(tokenizer.line_end) else "paper"
    if request.protocol not in (None, protocol):
        raise UserError(f"That vocabulary is for --protocol {protocol}, not {request.protocol}.")
    notes = {"protocol": protocol} if request.name == "enwik8" else {}
    return _Recipe(splits, FixedVocabulary(tokenizer), notes)


def _shakespeare(request: Request, copy: Copy) -> _Recipe:
    """As nanoGPT has it: the first 90% trains, the rest validates, and there is no test split."""
    content = copy.files["text"][0].read_bytes()
    cut = len(content) * 9 // 10
    splits: dict[str, Iterable[Document]] = {
        "train": [Document("train", _blocks(content, 0, cut))],
        "valid": [Document("valid", _blocks(content, cut, len(content)))],
    }
    return _Recipe(splits, FixedVocabulary(request.tokenizer or ByteTokenizer(sorted({*content}))))


def _blocks(content: bytes, start: int, stop: int) -> Iterable[bytes]:
    return (content[at : min(at + BLOCK_BYTES, stop)] for at in range(start, stop, BLOCK_BYTES))


def _words(request: Request, copy: Copy) -> _Recipe:
    given = request.tokenizer
    return _Recipe(
        _sources(copy),
        FixedVocabulary(given) if given else WordVocabulary(Limits(), composes=False),
    )


def _sentences(request: Request, copy: Copy) -> _Recipe:
    """One <S> before the first sentence and one after each: the benchmark's official count."""
    tokenizer = request.tokenizer or WordTokenizer.from_symbols(
        read_word_list(copy.files["words"][0])
    )
    if len(tokenizer.line_end) != 1:
        raise UserError("lm1b needs a vocabulary with one token for the end of a sentence.")
    splits = _sources(copy)
    for split in ("valid", "test"):
        (path,) = copy.files[split]
        splits[split] = [Document(str(path), [b"\n" + path.read_bytes()])]
    return _Recipe(splits, FixedVocabulary(tokenizer), shuffles=request.shuffles or LM1B_SHUFFLES)


def _books(request: Request, copy: Copy) -> _Recipe:
    splits = _sources(copy)
    words = pg19.WORDS
    if copy.flaws:
        words = {s: sum(len(book.read_bytes().split()) for book in copy.files[s]) for s in words}
        log.info("Word-level perplexity will count this copy's words between whitespace.")
    books = pieces_of(splits["train"], untrained_subwords(composes=False))
    tokenizer = request.tokenizer or learn_subwords(sample_of(books), composes=False)
    return _Recipe(splits, FixedVocabulary(tokenizer), {"words": words})


_RECIPES = {
    "enwik8": _bytes,
    "text8": _bytes,
    "lm1b": _sentences,
    "pg19": _books,
    "shakespeare": _shakespeare,
}
