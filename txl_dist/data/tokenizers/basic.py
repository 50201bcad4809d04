"""The byte, character and word tokenizers."""

import codecs
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np

from txl_dist.console import log
from txl_dist.data.tokenizers.base import AddedPiece, Tokenizer, between_words
from txl_dist.errors import UserError

_OTHER_SPACING = re.compile(r"[^\S \n]| [ \n]|\n ")  # than one space between two words


class ByteTokenizer(Tokenizer):
    """Bytes. Ids are their values, unless `symbols` lists those in use. `dropped` are skipped."""

    kind = "byte"
    metric = "bpc"

    def __init__(self, symbols: Sequence[int] = range(256), dropped: Sequence[int] = ()) -> None:
        self.symbols = list(symbols)
        self.dropped = bytes(dropped)
        self._ids = np.full(256, -1, np.int16)
        self._ids[self.symbols] = np.arange(len(self.symbols))

    def __len__(self) -> int:
        return len(self.symbols)

    def encode_bytes(self, piece: bytes) -> np.ndarray:
        values = np.frombuffer(piece.translate(None, self.dropped), np.uint8)
        ids = self._ids[values]
        if (ids < 0).any():
            unknown = bytes(values[ids < 0][:1])
            raise UserError(f"The text holds the byte {unknown!r}, which the vocabulary lacks.")
        return ids

    def token_bytes(self, token: int, previous: int | None = None) -> bytes:
        return bytes([self.symbols[token]])

    @property
    def keeps_any_text(self) -> bool:
        return not self.dropped

    def keeps(self, piece: bytes) -> bool:
        return not any(byte in piece for byte in self.dropped)

    def essence(self, text: bytes) -> bytes:
        return text

    def settings(self) -> dict[str, Any]:
        return {"symbols": self.symbols, "dropped": list(self.dropped)}

    def pieces(self, blocks: Iterable[bytes], name: str, encoding: str | None) -> Iterator[bytes]:
        if encoding and codecs.lookup(encoding).name != "utf-8":
            raise UserError(
                f"Bytes are kept as they are, so --encoding cannot apply to {name}. "
                "Convert it, or use a tokenizer that reads text."
            )
        for number, block in enumerate(blocks):
            if number == 0 and block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                log.warning(
                    f"{name} has a UTF-16 byte-order mark, but bytes are kept as they are. "
                    "Convert it to UTF-8, or use a tokenizer that reads text."
                )
            if block:
                yield block


class CharTokenizer(Tokenizer):
    """Unicode characters. Any other than `symbols` becomes the replacement character."""

    kind = "char"
    metric = "bpc"
    UNKNOWN = "\ufffd"

    def __init__(self, symbols: str, composes: bool = False) -> None:
        self.composes = composes
        self.symbols = symbols
        self._ids = np.full(sys.maxunicode + 1, symbols.index(self.UNKNOWN), np.int32)
        self._ids[code_points(symbols.encode())] = np.arange(len(symbols))

    def __len__(self) -> int:
        return len(self.symbols)

    def encode_bytes(self, piece: bytes) -> np.ndarray:
        return self._ids[code_points(self.as_read(piece).encode())]

    @property
    def unknown(self) -> int:
        return self.symbols.index(self.UNKNOWN)

    def token_bytes(self, token: int, previous: int | None = None) -> bytes:
        return self.symbols[token].encode()

    def settings(self) -> dict[str, Any]:
        return {"symbols": self.symbols} | _composes_setting(self)


def _composes_setting(tokenizer: Tokenizer) -> dict[str, Any]:
    """`composes` as a setting. Without it, a vocabulary keeps the fingerprint that it has had."""
    return {"composes": True} if tokenizer.composes else {}


def code_points(piece: bytes) -> np.ndarray:
    return np.frombuffer(piece.decode(errors="replace").encode("utf-32-le"), "<u4")


class WordTokenizer(Tokenizer):
    """Words between whitespace, and `eos` after every line. Any other word becomes `unk`."""

    kind = "word"
    metric = "ppl"

    def __init__(
        self,
        symbols: Sequence[str],
        eos: str | None = "<eos>",
        unk: str | None = "<unk>",
        lowercase: bool = False,
        composes: bool = False,
    ) -> None:
        self.composes = composes
        self.symbols = list(symbols)
        self.eos = eos
        self.unk = unk
        self.lowercase = lowercase

    @classmethod
    def from_symbols(cls, symbols: Sequence[str], lowercase: bool = False) -> "WordTokenizer":
        """Takes the line end and the unknown word from among the usual spellings."""
        eos = next((name for name in ("<eos>", "<S>") if name in symbols), None)
        unk = next((name for name in ("<unk>", "<UNK>") if name in symbols), None)
        if eos is None:
            log.warning("The vocabulary has no <eos>, so line ends count as plain whitespace.")
        return cls(symbols, eos, unk, lowercase)

    def __len__(self) -> int:
        return len(self.symbols)

    @cached_property
    def ids(self) -> dict[str, int]:
        return {symbol: i for i, symbol in enumerate(self.symbols)}

    def split(self, piece: bytes) -> list[str]:
        content = self.as_read(piece)
        content = content.lower() if self.lowercase else content
        return (content.replace("\n", f" {self.eos} ") if self.eos else content).split()

    def encode_bytes(self, piece: bytes) -> np.ndarray:
        words = self.split(piece)
        unknown = -1 if self.unknown is None else self.unknown
        ids = np.fromiter(map(self.ids.get, words, repeat(unknown)), np.int32, len(words))
        if (ids < 0).any():
            raise UserError(f"The vocabulary has neither {words[ids.argmin()]!r} nor <unk>.")
        return ids

    def tokens_before(self, piece: bytes, places: Sequence[int]) -> list[int]:
        def is_within_a_word(at: int) -> bool:
            return 0 < at < len(piece) and not re.search(rb"\s", piece[at - 1 : at + 1])

        return [len(self.split(piece[:at])) - is_within_a_word(at) for at in places]

    @property
    def unknown(self) -> int | None:
        return None if self.unk is None else self.ids[self.unk]

    def token_bytes(self, token: int, previous: int | None = None) -> bytes:
        if self.symbols[token] == self.eos:
            return b"\n"
        starts_line = previous is None or self.symbols[previous] == self.eos
        return (b"" if starts_line else b" ") + self.symbols[token].encode(errors="replace")

    def count_bytes(self, tokens: np.ndarray) -> int:
        is_word = ~np.isin(tokens, self.line_end)
        first_words = int((is_word[1:] & ~is_word[:-1]).sum())  # which have no space before them
        return super().count_bytes(tokens) - first_words

    @property
    def keeps_any_text(self) -> bool:
        return False

    def keeps(self, piece: bytes) -> bool:
        text = piece.decode(errors="replace")
        loses_case = self.lowercase and text != text.lower()
        loses_lines = not self.eos and "\n" in text
        return not (loses_case or loses_lines or _OTHER_SPACING.search(text))

    def label(self, token: int) -> str:
        return self.symbols[token]

    def settings(self) -> dict[str, Any]:
        return {
            name: getattr(self, name) for name in ("symbols", "eos", "unk", "lowercase")
        } | _composes_setting(self)

    def pieces(self, blocks: Iterable[bytes], name: str, encoding: str | None) -> Iterator[bytes]:
        piece = b"\n"
        for piece in between_words(self._text(blocks, name, encoding), name):
            yield piece
        if not piece.endswith(b"\n"):
            yield AddedPiece(b"\n")
