"""What every tokenizer offers. One is saved as JSON beside whatever uses its ids."""

import json
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from txl_dist import files
from txl_dist.data.tokenizers.pretrained import Conventions
from txl_dist.errors import UserError

VOCAB_FILE = "vocab.json"
PIECE_CHARS = 1 << 18
LONGEST_WORD = 1 << 24
MOST_ACCENTS = 32  # on one letter


class AddedPiece(bytes):
    """A piece that a tokenizer adds to a document, and that is none of the text's own bytes."""


def own_length(piece: bytes) -> int:
    return 0 if isinstance(piece, AddedPiece) else len(piece)


class Tokenizer(ABC):
    """Turns text into token ids and back. A `Corpus` and a `LanguageModel` each have one.

    Example:
        >>> tokenizer = Corpus("data/readme").tokenizer
        >>> tokenizer.decode(tokenizer.encode("import os").tolist())
    """

    kind: ClassVar[str]
    metric: ClassVar[str]  # how its scores are usually quoted: "bpc", "bits_per_token" or "ppl"
    content: ClassVar[str] = "text"  # what its tokens stand for: also "sound" or "ids"
    dtype: ClassVar[np.dtype] = np.dtype(np.uint8)  # of the elements of a piece
    sample_rate = 0  # of sound
    separator: str | None = None  # the text that ends a document, if it is known
    opening: str | None = None  # the token that a pretrained model expects before every text
    conventions = Conventions()
    added_ids: Sequence[int] = ()  # of special tokens, such as those that begin and end a text
    composes = False  # whether it reads text in NFC, so that both spellings of an accent are one

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def encode_bytes(self, piece: bytes) -> np.ndarray:
        """Ids in any integer type. For all but the byte tokenizer, `piece` is UTF-8."""

    @abstractmethod
    def token_bytes(self, token: int, previous: int | None = None) -> bytes:
        """The token's text, where it follows `previous`."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """The constructor's arguments, as JSON."""

    def pieces(self, blocks: Iterable[bytes], name: str, encoding: str | None) -> Iterator[bytes]:
        """One document's raw blocks, as pieces that `encode` can take one at a time."""
        return (block.encode() for block in self._text(blocks, name, encoding))

    def _text(self, blocks: Iterable[bytes], name: str, encoding: str | None) -> Iterator[str]:
        text = files.decode(blocks, name, encoding)
        return _composed(text) if self.composes else text

    def as_read(self, piece: bytes) -> str:
        """A text as this tokenizer sees it."""
        text = piece.decode(errors="replace")
        return unicodedata.normalize("NFC", text) if self.composes else text

    def encode(self, piece: str | bytes) -> np.ndarray:
        """The text's ids, as int64."""
        return self.encode_bytes(as_bytes(piece)).astype(np.int64)

    @cached_property
    def opening_ids(self) -> np.ndarray:
        """The id of the `opening` token, or nothing."""
        return self.encode(self.opening) if self.opening else np.empty(0, np.int64)

    def with_opening(self, ids: np.ndarray) -> np.ndarray:
        """A text's ids after the `opening` token, if there is one and they lack it."""
        first = self.opening_ids
        return ids if np.array_equal(ids[: len(first)], first) else np.append(first, ids)

    def tokens_before(self, piece: bytes, places: Sequence[int]) -> list[int]:
        """For each of some places in a piece, how many of its tokens have ended there."""
        return [len(self.encode_bytes(piece[:place])) for place in places]

    def decode(self, tokens: Sequence[int]) -> bytes:
        """The ids' text, as bytes, since a token may be part of a character."""
        return b"".join(map(self.token_bytes, tokens, [None, *tokens]))

    def count_bytes(self, tokens: np.ndarray) -> int:
        """The length in UTF-8 of the text of all tokens but the first, which is their context."""
        kinds, counts = np.unique(tokens[1:], return_counts=True)
        return sum(
            len(self.token_bytes(t, t)) * n
            for t, n in zip(kinds.tolist(), counts.tolist(), strict=True)
        )

    def spelled_bytes(self, chunks: Iterable[np.ndarray]) -> tuple[int, int]:
        """The length of the text that consecutive chunks spell: the first token's, and the rest."""
        first = rest = 0
        previous = None
        for chunk in chunks:
            if previous is None and self.label(int(chunk[0])) != self.opening:
                first = len(self.token_bytes(int(chunk[0])))
            rest += self.count_bytes(chunk if previous is None else np.append(previous, chunk))
            previous = chunk[-1]
        return first, rest

    def byte_share(self, own_bytes: int, chunks: Iterable[np.ndarray]) -> float:
        """The share of what a text's tokens spell that is its own bytes. A separator is not."""
        first, rest = self.spelled_bytes(chunks)
        return max(own_bytes - first, 0) / rest if rest else 1.0

    @property
    def keeps_any_text(self) -> bool:
        return True

    def keeps(self, piece: bytes) -> bool:
        """Whether its tokens hold all of this text, apart from any that become the unknown one."""
        return True

    def can_spell(self, text: bytes) -> bool:
        """Whether its tokens give back this text."""
        try:
            ids = self.encode(text).tolist()
        except UserError:  # it has no unknown token
            return False
        return self.essence(self.decode(ids)) == self.essence(text) and bool(ids or not text)

    def essence(self, text: bytes) -> bytes:
        """What tokens must give back to spell a text: all but the whitespace between words."""
        return b"".join((self.as_read(text).encode() if self.composes else text).split())

    def label(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="backslashreplace")

    @property
    def unknown(self) -> int | None:
        """The id that stands for whatever the vocabulary lacks, if there is one."""
        return None

    def unknown_in(self, piece: bytes) -> list[str]:
        """The distinct words or characters of a text that become the unknown token."""
        text = self.as_read(piece)
        parts = dict.fromkeys(text if self.kind == "char" else text.split())
        return [part for part in parts if self.unknown in self.encode(part).tolist()]

    @cached_property
    def line_end(self) -> np.ndarray:
        """The ids of a newline; none if the vocabulary does without."""
        try:
            return self.encode(b"\n")
        except UserError:
            return self.encode(b"")

    @cached_property
    def line_start(self) -> np.ndarray:
        """The context of a line's first token: a line end, or else a space, or else id 0."""
        if self.opening:
            return self.opening_ids
        with suppress(UserError):
            if len(ids := self.line_end if len(self.line_end) else self.encode(b" ")):
                return ids
        return np.zeros(1, np.int64)

    @property
    def document_start(self) -> np.ndarray:
        """The context of a document's first token: the opening or else the separator, if any."""
        token = self.opening or self.separator
        return self.encode(token) if token else self.line_start

    @cached_property
    def fingerprint(self) -> str:
        return files.json_digest([self.kind, self.settings()])

    def save(self, folder: Path) -> dict[str, files.FileDigest]:
        content = {"kind": self.kind, "separator": self.separator, **self.settings()}
        if stated := self.conventions.model_dump(exclude_defaults=True):
            content["conventions"] = stated
        (folder / VOCAB_FILE).write_text(json.dumps(content))
        return {VOCAB_FILE: files.file_digest(folder / VOCAB_FILE)}


def as_bytes(text: str | bytes) -> bytes:
    return text.encode(errors="surrogateescape") if isinstance(text, str) else text


def _composed(blocks: Iterable[str]) -> Iterator[str]:
    """The same text in NFC. Each block's last letter waits for any accent that opens the next."""
    text = ""
    for block in blocks:
        last = max(len(text) - 1, 0)
        while last > max(len(text) - MOST_ACCENTS, 0) and unicodedata.combining(text[last]):
            last -= 1
        if last:
            yield text[:last]
        text = unicodedata.normalize("NFC", text[last:] + block)
    if text:
        yield text


def between_words(blocks: Iterable[str], name: str) -> Iterator[bytes]:
    """The same text, cut where a word ends and whitespace begins.

    The cuts depend on the text alone, not on its blocks, and so not on its encoding.
    """
    word_end = re.compile(r"\S(?=\s)")
    held = ""
    searched = PIECE_CHARS
    for block in blocks:
        held += block
        while found := word_end.search(held, searched):
            yield held[: found.end()].encode()
            held = held[found.end() :]
            searched = PIECE_CHARS
        searched = max(len(held) - 1, PIECE_CHARS)
        if len(held) > LONGEST_WORD:
            raise UserError(
                f"{name} runs for over {LONGEST_WORD:,} characters without a word ending. "
                "Use --tokenizer byte or char."
            )
    if held:
        yield held.encode()
