"""Turns a user's bytes into text, or says which encoding to try. Nothing is guessed in silence."""

import codecs
import io
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from txl_dist.errors import UserError

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_GUESS_FROM_BYTES = 1 << 16
_Adviser = Callable[[bytes, str], str]


def check_encoding(name: str) -> None:
    try:
        "a".encode(name)
    except (LookupError, UnicodeError):
        raise UserError(f"There is no text encoding '{name}'. Try utf-8 or cp1252.") from None


def marked_encoding(start: bytes) -> str | None:
    return next((name for mark, name in _MARKS.items() if start.startswith(mark)), None)


def looks_wide(start: bytes) -> bool:
    """Whether these bytes seem to be UTF-16 or UTF-32: by their mark, or NULs at every other."""
    if marked_encoding(start) not in (None, "utf-8"):
        return True
    nuls = [start[first:4096:2].count(0) / max(len(start[first:4096:2]), 1) for first in (0, 1)]
    return max(nuls) > 0.6 and min(nuls) < 0.6


def read_text(path: Path) -> str:
    """A small file of settings, for which there is no --encoding."""
    return "".join(decode([path.read_bytes()], str(path), mend="Save it as UTF-8."))


def decode(
    blocks: Iterable[bytes], name: str, encoding: str | None = None, mend: str | None = None
) -> Iterator[str]:
    """Text without its byte-order mark and with `\\n` line ends, block by block.

    A mark decides the encoding; without one it is `encoding`, or else UTF-8.
    """
    blocks = iter(blocks)
    block = next(blocks, b"")
    encoding = marked_encoding(block) or encoding or "utf-8"
    if not codecs.lookup(encoding).name.startswith("utf") and _is_plainly_utf8(block):
        raise UserError(
            f"{name} is UTF-8, which --encoding {encoding} would garble. "
            "Convert the files to one encoding."
        )
    decoder = codecs.getincrementaldecoder(encoding)()
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    bytes_before, lines_before = 0, 0

    def refuse(problem: str, near: int, advise: _Adviser = _advise) -> UserError:
        start = max(near - _GUESS_FROM_BYTES // 2, 0) // 4 * 4
        advice = mend or advise(block[start : start + _GUESS_FROM_BYTES], encoding)
        return UserError(f"{name} is not {encoding} text: {problem}. {advice}")

    while True:
        try:
            text = line_ends.decode(decoder.decode(block, final=not block), final=not block)
        except UnicodeDecodeError as error:
            at = error.start - (len(error.object) - len(block))
            line = lines_before + error.object.count(b"\n", 0, error.start) + 1
            problem = f"byte {bytes_before + at:,}, on line {line:,}, does not decode"
            raise refuse(problem, at) from None
        except UnicodeError as error:
            raise refuse(str(error), 0) from None
        # UTF-16 and UTF-32 without a mark are often valid UTF-8, with NULs between the letters.
        if (at := text.find("\0")) >= 0:
            line = lines_before + text.count("\n", 0, at) + 1
            raise refuse(f"line {line:,} holds a NUL character", at, _advise_on_nul)
        if text := text if bytes_before else text.removeprefix("\ufeff"):
            yield text
        if not block:
            return
        bytes_before, lines_before = bytes_before + len(block), lines_before + text.count("\n")
        block = next(blocks, b"")


def _is_plainly_utf8(start: bytes) -> bool:
    """Text in an older encoding all but never forms valid UTF-8 sequences throughout."""
    try:
        return not codecs.getincrementaldecoder("utf-8")().decode(start).isascii()
    except UnicodeDecodeError:
        return False


def _advise_on_nul(sample: bytes, tried: str) -> str:
    """Only UTF-16 and UTF-32 explain a NUL."""
    advice = _advise(sample, tried)
    if looks_wide(sample) or "--encoding utf" in advice:
        return advice
    return "Remove it, leave the file out, or keep its bytes with --tokenizer byte."


def _advise(sample: bytes, tried: str) -> str:
    import charset_normalizer

    matches = charset_normalizer.from_bytes(sample)
    if not matches or codecs.lookup(matches[0].encoding).name == codecs.lookup(tried).name:
        return "Name its encoding with --encoding, or mend it there."
    # Western code pages decode each other's bytes, and this one is by far the most common.
    western = any("cp1252" in match.could_be_from_charset for match in matches)
    guess = "cp1252" if western and not matches[0].multi_byte_usage else matches[0].encoding
    return f"Try --encoding {guess.replace('_', '-')}, and check that this guess is right."
