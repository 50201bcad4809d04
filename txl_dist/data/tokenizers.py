"""Text to token ids and back. A tokenizer is saved as JSON beside whatever uses its ids."""

import codecs
import json
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import repeat
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from txl_dist import console, files, text
from txl_dist.errors import UserError

VOCAB_FILE = "vocab.json"
PIECE_CHARS, LONGEST_WORD = 1 << 18, 1 << 24


class Tokenizer(ABC):
    """Works on bytes throughout. For all but the byte tokenizer, those are clean UTF-8."""

    kind: ClassVar[str]
    metric: ClassVar[str]  # how its scores are usually quoted: "bpc" or "ppl"

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def encode(self, piece: bytes) -> np.ndarray: ...

    @abstractmethod
    def spell(self, token: int, previous: int | None = None) -> bytes:
        """The token's text, where it follows `previous`."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """The constructor's arguments, as JSON."""

    @classmethod
    def pieces(cls, blocks: Iterable[bytes], name: str, encoding: str | None) -> Iterator[bytes]:
        """One document's raw blocks, as pieces that `encode` can take one at a time."""
        return (block.encode() for block in text.decode(blocks, name, encoding))

    def decode(self, tokens: Sequence[int]) -> bytes:
        return b"".join(map(self.spell, tokens, [None, *tokens]))

    def label(self, token: int) -> str:
        return self.spell(token).decode(errors="backslashreplace")

    @property
    def unknown(self) -> int | None:
        """The id that stands for whatever the vocabulary lacks, if there is one."""
        return None

    @cached_property
    def line_end(self) -> np.ndarray:
        """The ids of a newline; none if the vocabulary does without."""
        try:
            return self.encode(b"\n")
        except UserError:
            return self.encode(b"")

    @cached_property
    def fingerprint(self) -> str:
        return files.json_digest([self.kind, self.settings()])

    def save(self, folder: Path) -> dict[str, files.Seal]:
        (folder / VOCAB_FILE).write_text(json.dumps({"kind": self.kind, **self.settings()}))
        return {VOCAB_FILE: files.seal(folder / VOCAB_FILE)}


class ByteTokenizer(Tokenizer):
    """Ids are byte values, unless `symbols` lists the bytes in use. `dropped` ones are skipped."""

    kind, metric = "byte", "bpc"

    def __init__(self, symbols: Sequence[int] = range(256), dropped: Sequence[int] = ()) -> None:
        self.symbols, self.dropped = list(symbols), bytes(dropped)
        self._ids = np.full(256, -1, np.int16)
        self._ids[self.symbols] = np.arange(len(self.symbols))

    def __len__(self) -> int:
        return len(self.symbols)

    def encode(self, piece: bytes) -> np.ndarray:
        values = np.frombuffer(piece.translate(None, self.dropped), np.uint8)
        ids = self._ids[values]
        if (ids < 0).any():
            unknown = bytes(values[ids < 0][:1])
            raise UserError(f"The text holds the byte {unknown!r}, which the vocabulary lacks.")
        return ids

    def spell(self, token: int, previous: int | None = None) -> bytes:
        return bytes([self.symbols[token]])

    def settings(self) -> dict[str, Any]:
        return {"symbols": self.symbols, "dropped": list(self.dropped)}

    @classmethod
    def pieces(cls, blocks: Iterable[bytes], name: str, encoding: str | None) -> Iterator[bytes]:
        if encoding and codecs.lookup(encoding).name != "utf-8":
            raise UserError(
                f"Bytes are kept as they are, so --encoding cannot apply to {name}. "
                "Convert it, or use a tokenizer that reads text."
            )
        for number, block in enumerate(blocks):
            if number == 0 and text.looks_wide(block):
                console.warn(
                    f"{name} looks like UTF-16 or UTF-32, and its bytes are kept as they are. "
                    "Convert it to UTF-8, or use a tokenizer that reads text."
                )
            yield block


class CharTokenizer(Tokenizer):
    """Unicode characters. Any other than `symbols` becomes the replacement character."""

    kind, metric = "char", "bpc"
    UNKNOWN = "\ufffd"

    def __init__(self, symbols: str) -> None:
        self.symbols = symbols
        self._ids = np.full(sys.maxunicode + 1, symbols.index(self.UNKNOWN), np.int32)
        self._ids[code_points(symbols.encode())] = np.arange(len(symbols))

    def __len__(self) -> int:
        return len(self.symbols)

    def encode(self, piece: bytes) -> np.ndarray:
        return self._ids[code_points(piece)]

    @property
    def unknown(self) -> int:
        return self.symbols.index(self.UNKNOWN)

    def spell(self, token: int, previous: int | None = None) -> bytes:
        return self.symbols[token].encode()

    def settings(self) -> dict[str, Any]:
        return {"symbols": self.symbols}


def code_points(piece: bytes) -> np.ndarray:
    return np.frombuffer(piece.decode(errors="replace").encode("utf-32-le"), "<u4")


class WordTokenizer(Tokenizer):
    """Words between whitespace, and `eos` after every line. Any other word becomes `unk`."""

    kind, metric = "word", "ppl"

    def __init__(
        self,
        symbols: Sequence[str],
        eos: str | None = "<eos>",
        unk: str | None = "<unk>",
        lowercase: bool = False,
    ) -> None:
        self.symbols, self.eos, self.unk, self.lowercase = list(symbols), eos, unk, lowercase

    @classmethod
    def from_symbols(cls, symbols: Sequence[str], lowercase: bool = False) -> "WordTokenizer":
        """Takes the line end and the unknown word from among the usual spellings."""
        eos = next((name for name in ("<eos>", "<S>") if name in symbols), None)
        unk = next((name for name in ("<unk>", "<UNK>") if name in symbols), None)
        if eos is None:
            console.warn("The vocabulary has no <eos>, so line ends count as plain whitespace.")
        return cls(symbols, eos, unk, lowercase)

    def __len__(self) -> int:
        return len(self.symbols)

    @cached_property
    def ids(self) -> dict[str, int]:
        return {symbol: i for i, symbol in enumerate(self.symbols)}

    def split(self, piece: bytes) -> list[str]:
        content = piece.decode(errors="replace")
        content = content.lower() if self.lowercase else content
        return (content.replace("\n", f" {self.eos} ") if self.eos else content).split()

    def encode(self, piece: bytes) -> np.ndarray:
        words = self.split(piece)
        unknown = -1 if self.unknown is None else self.unknown
        ids = np.fromiter(map(self.ids.get, words, repeat(unknown)), np.int32, len(words))
        if (ids < 0).any():
            raise UserError(f"The vocabulary has neither {words[ids.argmin()]!r} nor <unk>.")
        return ids

    @property
    def unknown(self) -> int | None:
        return None if self.unk is None else self.ids[self.unk]

    def spell(self, token: int, previous: int | None = None) -> bytes:
        if self.symbols[token] == self.eos:
            return b"\n"
        starts_line = previous is None or self.symbols[previous] == self.eos
        return (b"" if starts_line else b" ") + self.symbols[token].encode(errors="replace")

    def label(self, token: int) -> str:
        return self.symbols[token]

    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("symbols", "eos", "unk", "lowercase")}

    @classmethod
    def pieces(cls, blocks: Iterable[bytes], name: str, encoding: str | None) -> Iterator[bytes]:
        piece = b"\n"
        for piece in between_words(text.decode(blocks, name, encoding), name):
            yield piece
        if not piece.endswith(b"\n"):
            yield b"\n"


def between_words(blocks: Iterable[str], name: str) -> Iterator[bytes]:
    """The same text, cut where a word ends and whitespace begins.

    The cuts depend on the text alone, not on its blocks, and so not on its encoding.
    """
    word_end = re.compile(r"\S(?=\s)")
    held, searched = "", PIECE_CHARS
    for block in blocks:
        held += block
        while found := word_end.search(held, searched):
            yield held[: found.end()].encode()
            held, searched = held[found.end() :], PIECE_CHARS
        searched = max(len(held) - 1, PIECE_CHARS)
        if len(held) > LONGEST_WORD:
            raise UserError(
                f"{name} runs for over {LONGEST_WORD:,} characters without a word ending. "
                "Use --tokenizer byte or char."
            )
    if held:
        yield held.encode()


def load_tokenizer(path: Path) -> Tokenizer:
    settings = json.loads(path.read_bytes())
    kinds: list[type[Tokenizer]] = [ByteTokenizer, CharTokenizer, WordTokenizer]
    if (kind := settings.pop("kind")) == "bpe":
        from txl_dist.data.subwords import SubwordTokenizer

        kinds.append(SubwordTokenizer)
    return {known.kind: known for known in kinds}[kind](**settings)
