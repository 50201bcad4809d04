"""Turns splits of text into a prepared corpus: tokenize, choose the vocabulary, write shards."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from txl_dist import console, files
from txl_dist.data.corpus import CORPUS, Corpus
from txl_dist.data.prepare.spool import Spool, TokenRange, shuffled_sentences
from txl_dist.data.prepare.tokenize import pieces_of, tokenize
from txl_dist.data.prepare.vocabulary import VocabularyBuilder
from txl_dist.data.shards import Chunk, token_dtype, write_shard
from txl_dist.data.sources.documents import Document
from txl_dist.data.tokenizers import Tokenizer
from txl_dist.errors import UserError

CHUNK_TOKENS = 1 << 20
CHUNKS_PER_SHARD = 16


class Text(NamedTuple):
    """A split's tokens, and what is needed to count its text's own bytes."""

    tokens: TokenRange
    whole_bytes: int | None  # of its whole documents; None if the tokens leave some text out
    ends: TokenRange | None = None  # its parts of other documents
    separator_tokens: int = 0
    came_as_ids: bool = False  # so its text is known only by what they spell


def prepare(
    splits: Mapping[str, Iterable[Document]],
    vocabulary: VocabularyBuilder,
    out: Path,
    *,
    overwrite: bool = False,
    shuffles: int = 0,
    dataset: dict[str, Any] | None = None,
) -> Corpus:
    """Writes the splits exactly as they are given, as a benchmark needs.

    With `shuffles`, the training split holds its lines that many times, each in another order.
    """
    with CORPUS.create(out, overwrite) as folder, ExitStack() as spools:

        def new_spool() -> Spool:
            return spools.enter_context(Spool(vocabulary.dtype, folder))

        texts = {}
        for name, documents in splits.items():
            spool = new_spool()
            size = tokenize(
                pieces_of(documents, vocabulary.reader), vocabulary, spool, parallel=True
            )
            texts[name] = Text(TokenRange.whole(spool), size)
        if shuffles and texts["train"].tokens.length:
            (line_end,) = vocabulary.provisional_ids(vocabulary.scan([b"\n"]))
            lines = texts["train"].tokens.spool
            texts["train"] = Text(shuffled_sentences(lines, line_end, shuffles, new_spool()), None)
        write_corpus(folder, texts, vocabulary, dataset)
    return Corpus(out)


def write_corpus(
    folder: Path,
    texts: Mapping[str, Text],
    vocabulary: VocabularyBuilder,
    dataset: dict[str, Any] | None = None,
    separator: bytes = b"",
) -> None:
    for name, text in texts.items():
        if text.tokens.length < 2:
            raise UserError(f"The {name} text has fewer than 2 tokens: nothing to predict.")
    training_ids = (chunk.tokens for chunk in texts["train"].tokens.chunks(CHUNK_TOKENS))
    tokenizer, final_ids = vocabulary.finish(training_ids)
    if separator.strip() and vocabulary.reader.content == "text":
        tokenizer.separator = separator.decode()
    final_ids = final_ids.astype(token_dtype(len(tokenizer)))
    splits = {}
    for name, text in texts.items():
        splits[name] = _write_split(folder, name, text.tokens, final_ids, tokenizer.unknown)
        if name != "train" and tokenizer.content == "text":
            splits[name]["byte_share"] = _byte_share(text, tokenizer, final_ids)
        if name != "train" and text.separator_tokens:
            splits[name]["separator_tokens"] = text.separator_tokens
    shards = [shard for split in splits.values() for shard in split["shards"]]
    contents = {name: split["sha256"] for name, split in splits.items()}
    manifest = {
        "dataset": dataset,
        "tokenizer": tokenizer.kind,
        "vocab_size": len(tokenizer),
        "fingerprint": files.json_digest([tokenizer.fingerprint, contents]),
        "chunk_tokens": CHUNK_TOKENS,
        "shard_tokens": CHUNK_TOKENS * CHUNKS_PER_SHARD,
        "splits": splits,
        "files": tokenizer.save(folder)
        | {shard: files.file_digest(folder / shard) for shard in shards},
    }
    CORPUS.write(folder, manifest)


def _byte_share(text: Text, tokenizer: Tokenizer, final_ids: np.ndarray) -> float | None:
    def ids(tokens: TokenRange) -> Iterator[np.ndarray]:
        return (final_ids[chunk.tokens] for chunk in tokens.chunks(CHUNK_TOKENS))

    if text.came_as_ids:
        return _byte_share_of_ids(tokenizer, lambda: ids(text.tokens))
    if text.whole_bytes is None:
        return None
    in_ends = sum(tokenizer.spelled_bytes(ids(text.ends))) if text.ends else 0
    return tokenizer.byte_share(text.whole_bytes + in_ends, ids(text.tokens))


def _byte_share_of_ids(
    tokenizer: Tokenizer, ids: Callable[[], Iterator[np.ndarray]]
) -> float | None:
    """Their text is all that they spell but the separator, unless the tokenizer may lose some."""
    if not tokenizer.keeps_any_text:
        return None
    separator = (tokenizer.separator or "").encode()
    separators = sum(int(np.isin(chunk, tokenizer.encode(separator)[:1]).sum()) for chunk in ids())
    own_bytes = sum(tokenizer.spelled_bytes(ids())) - separators * len(separator)
    return tokenizer.byte_share(own_bytes, ids())


def _write_split(
    folder: Path, name: str, tokens: TokenRange, final_ids: np.ndarray, unknown_id: int | None
) -> dict[str, Any]:
    chunks = (
        Chunk(final_ids[chunk.tokens], chunk.starts.astype(np.uint32), chunk.counted)
        for chunk in tokens.chunks(CHUNK_TOKENS)
    )
    shards: list[str] = []
    # Of the tokens and not of the tars, so that a fingerprint outlives a library's upgrade.
    content = hashlib.sha256()
    unknown = counted = 0
    with console.progress(f"writing {name}", tokens.length) as bar:
        while batch := list(islice(chunks, CHUNKS_PER_SHARD)):
            shard = f"{name}-{len(shards):06d}.tar"
            write_shard(folder / shard, batch, first_key=len(shards) * CHUNKS_PER_SHARD)
            shards.append(shard)
            for chunk in batch:
                content.update(chunk.tokens.tobytes())
                unknown += 0 if unknown_id is None else int((chunk.tokens == unknown_id).sum())
                if chunk.counted is not None:
                    content.update(chunk.counted.tobytes())
                    counted += int(chunk.counted.sum())
                bar.advance(len(chunk.tokens))
    if tokens.spool.has_prompts and not counted:
        raise UserError(f"The {name} text has only prompts. Give more records, or other ones.")
    return {
        "tokens": tokens.length,
        "sha256": content.hexdigest(),
        "shards": shards,
        "unknown": unknown,
    } | ({"counted": counted} if counted else {})
