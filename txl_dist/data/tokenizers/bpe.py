"""Subwords, through Hugging Face's `tokenizers`."""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, groupby, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from txl_dist import files
from txl_dist.console import log
from txl_dist.data.tokenizers.base import Tokenizer, between_words
from txl_dist.data.tokenizers.pretrained import Conventions
from txl_dist.errors import UserError

ENDS_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>", "</s>")
DEFAULT_SIZE = 32_000
SAMPLE_BYTES = 1 << 28  # merges are learnt from at most this much, spread over the text
CONTEXT_BYTES = 4096  # on each side of a piece of a long document

Sample = list[tuple[int, bytes]]  # pieces of text, each with its document's number

# Byte-level BPE writes the printable Latin-1 bytes as themselves, and the rest from U+0100 up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
BYTE_OF |= {chr(256 + i): byte for i, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}


class _InContext(bytes):
    """A piece of a long document, with the text around it."""

    before = after = ""


class SubwordTokenizer(Tokenizer):
    """Subwords, as the content of a `tokenizer.json` defines them.

    A model may have more ids than that names. It then gives its `size`.
    """

    kind = "bpe"
    metric = "ppl"

    def __init__(
        self,
        definition: dict[str, Any],
        size: int | None = None,
        conventions: dict[str, Any] | None = None,
    ) -> None:
        self._definition: dict[str, Any] = definition | {"truncation": None, "padding": None}
        self._inner = tokenizers.Tokenizer.from_str(json.dumps(self._definition))
        self.composes = definition.get("normalizer") == {"type": "NFC"}
        self._added = {i: own.content for i, own in self._inner.get_added_tokens_decoder().items()}
        self.added_ids = list(self._added)
        added = list(self._added.values())
        # A vocabulary that `txl prepare` has learnt adds no token but the separator.
        only = added[0] if len(added) == 1 and self.keeps_any_text else None
        self.separator = next((token for token in ENDS_OF_TEXT if token in added), only)
        self._padded_to = size
        self.conventions = stated = Conventions(**conventions or {})
        self.separator = stated.eos_token if stated.eos_token in added else self.separator
        if stated.bos_token and self._inner.encode("").tokens[:1] == [stated.bos_token]:
            self.opening = stated.bos_token

    @classmethod
    def from_file(cls, path: Path) -> "SubwordTokenizer":
        content = files.read_text(path)
        try:
            tokenizer = cls(json.loads(content))
        except Exception as error:  # the library raises nothing narrower
            raise UserError(f"{path} is not a tokenizer.json: {error}.") from None
        model = tokenizer._definition["model"]
        covers_all = model.get("unk_token") or model.get("byte_fallback") or "ByteLevel" in content
        if model.get("type") == "BPE" and not covers_all:
            log.warning(f"{path} has no unknown token: it drops the characters that it lacks.")
        return tokenizer

    @classmethod
    def from_folder(cls, folder: Path, size: int | None = None) -> "SubwordTokenizer":
        """A pretrained model's tokenizer, with its special tokens and its chat template."""
        bare = cls.from_file(folder / "tokenizer.json")
        if size is not None and size < len(bare):
            raise UserError(
                f"The tokenizer in {folder} has {len(bare):,} tokens, but the model only {size:,}."
            )
        conventions = Conventions.in_folder(folder).model_dump()
        return cls(bare._definition, None if size == len(bare) else size, conventions)

    def __len__(self) -> int:
        return self._padded_to or self._size

    @cached_property
    def _size(self) -> int:
        return max(self._inner.get_vocab().values()) + 1

    @property
    def unknown(self) -> int | None:
        model = self._definition["model"]
        symbol = model.get("unk_token")
        return self._inner.token_to_id(symbol) if symbol else model.get("unk_id")

    def encode_bytes(self, piece: bytes) -> np.ndarray:
        """A piece is encoded with its context, and gets the tokens that begin within it.

        Alone, it would be taken for a text's start, before which some tokenizers put a space.
        """
        text = piece.decode(errors="replace")
        before, after = (piece.before, piece.after) if isinstance(piece, _InContext) else ("", "")
        inner = self._inner
        encode = inner.encode_batch if before or after else inner.encode_batch_fast  # no offsets
        try:
            (encoded,) = encode([before + text + after], add_special_tokens=False)
        except Exception as error:
            raise UserError(f"The tokenizer cannot encode this text: {error}.") from None

        def first_from(char: int) -> int:
            span: Any = encoded.token_to_chars
            return bisect_left(range(len(encoded)), char, key=lambda token: span(token)[0])

        first = first_from(len(before)) if before else 0
        last = first_from(len(before) + len(text)) if after else None
        return np.array(encoded.ids[first:last], np.int32)

    def tokens_before(self, piece: bytes, places: Sequence[int]) -> list[int]:
        encoded = self._inner.encode(piece.decode(), add_special_tokens=False)
        ends = [end for _, end in encoded.offsets]
        return [bisect_right(ends, len(piece[:at].decode())) if at else 0 for at in places]

    def token_bytes(self, token: int, previous: int | None = None) -> bytes:
        symbol = self._inner.id_to_token(token) or ""
        if self._is_byte_level:
            is_spelled_in_bytes = token not in self._added and BYTE_OF.keys() >= set(symbol)
            return (
                bytes(map(BYTE_OF.__getitem__, symbol)) if is_spelled_in_bytes else symbol.encode()
            )
        single_byte = re.fullmatch(r"<0x([0-9A-F]{2})>", symbol)
        if single_byte and self._definition["model"].get("byte_fallback"):
            return bytes.fromhex(single_byte[1])
        # Whether a token begins with a space can depend on the one before.
        before = [] if previous is None else [previous]
        alone, both = (self._inner.decode(ids, False) for ids in (before, [*before, token]))
        return both[len(alone) :].encode()

    @cached_property
    def _is_byte_level(self) -> bool:
        steps = [self._definition.get(name) for name in ("pre_tokenizer", "decoder")]
        has_suffix = self._definition["model"].get("end_of_word_suffix")  # its decoder knows best
        return '"type": "ByteLevel"' in json.dumps(steps) and not has_suffix

    @cached_property
    def keeps_any_text(self) -> bool:
        inner = self._inner
        has_every_byte = all(inner.token_to_id(symbol) is not None for symbol in BYTE_OF)
        is_byte_level = isinstance(inner.pre_tokenizer, tokenizers.pre_tokenizers.ByteLevel)
        return has_every_byte and is_byte_level and (inner.normalizer is None or self.composes)

    def keeps(self, piece: bytes) -> bool:
        if self.keeps_any_text:
            return True
        ids = self.encode_bytes(bytes(piece)).tolist()  # without its context
        spelled = self._inner.decode(ids, skip_special_tokens=False)
        # Some tokenizers put a space before every text.
        return self.unknown in ids or spelled.encode().lstrip(b" ") == piece.lstrip(b" ")

    def settings(self) -> dict[str, Any]:
        return {"definition": self._definition} | ({"size": len(self)} if self._padded_to else {})

    def pieces(self, blocks: Iterable[bytes], name: str, encoding: str | None) -> Iterator[bytes]:
        bare = between_words(self._text(blocks, name, encoding), name)
        before = ""
        for own, following in pairwise(chain(bare, [b""])):
            piece = _InContext(own)
            piece.before = before
            piece.after = following[:CONTEXT_BYTES].decode(errors="ignore")
            yield piece
            before = own[-CONTEXT_BYTES:].decode(errors="ignore")


def untrained_subwords(composes: bool = True) -> SubwordTokenizer:
    """Byte-level BPE before it has learnt anything. It reads text as the learnt one will."""
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    if composes:
        inner.normalizer = tokenizers.normalizers.NFC()
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    return SubwordTokenizer(json.loads(inner.to_str()))


def learn_subwords(
    sample: Sample,
    size: int | None = None,
    special: str | None = None,
    shares: np.ndarray | None = None,
    composes: bool = True,
) -> SubwordTokenizer:
    """Byte-level BPE, which can spell anything. It learns from each document's first `shares`."""
    if size is not None and size < 256:
        raise UserError("--vocab-size must be at least 256 for bpe, which starts from the bytes.")
    kept = []
    for document, pairs in groupby(sample, key=lambda pair: pair[0]):
        pieces = [piece for _, piece in pairs]
        remaining = int((1 if shares is None else shares[document]) * sum(map(len, pieces)))
        for piece in pieces:
            kept.append(piece[: max(remaining, 0)])
            remaining -= len(piece)

    inner = untrained_subwords(composes)._inner
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size or DEFAULT_SIZE,
        min_frequency=2,
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=[special] if special else [],
        show_progress=False,
    )
    # The library buffers hundreds of items, so they are kept short.
    short = (
        line
        for piece in kept
        for line in re.findall(r"(?s).{1,4000}\S{0,99}", piece.decode(errors="ignore"))
    )
    inner.train_from_iterator(short, trainer)
    return SubwordTokenizer(json.loads(inner.to_str()))


def sample_of(documents: Iterable[Iterable[bytes]]) -> Sample:
    """Every n-th piece of the documents, where n doubles whenever the sample outgrows its bound."""
    sample: Sample = []
    held = 0
    stride = 1
    document = -1  # empty ones have no number
    pieces = (pair for own in documents for pair in enumerate(own))
    for number, (in_document, piece) in enumerate(pieces):
        document += in_document == 0
        if number % stride == 0:
            sample.append((document, piece))
            held += len(piece)
        if held > SAMPLE_BYTES:
            sample = sample[::2]
            stride = stride * 2
            held = sum(len(piece) for _, piece in sample)
    return sample
