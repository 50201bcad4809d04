"""Tells what a file holds, from its name and its first bytes."""

import codecs
import re
from pathlib import PurePosixPath

START_BYTES = 4096
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")

_COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_SOUND_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff", ".au", ".m4a")
_TEXT_SUFFIXES = ("", ".txt", ".text", ".md", ".csv", ".tsv", ".json", *JSON_LINES_SUFFIXES)
# Zips by their first bytes, but their members are no one's text.
_PACKAGE_SUFFIXES = (".docx", ".xlsx", ".pptx", ".odt", ".ods", ".odp", ".npz", ".pt", ".pth")

_SOUND = re.compile(rb"(?s)(RIFF|RF64)....WAVE|fLaC[\0\x80]|OggS\0|ID3[\2-\4]|FORM....AIF")
_BINARY = re.compile(rb"%PDF-\d|\xff\xd8\xff|\x89PNG|GIF8[79]a|\x93NUMPY|\xd0\xcf\x11\xe0")
_CONTROL = re.compile(rb"[\0-\x06\x0e-\x1a\x1c-\x1f]")
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


def suffix(name: str) -> str:
    """The last extension that is not a compressor's."""
    suffixes = [s for s in PurePosixPath(name.lower()).suffixes if s not in _COMPRESSED_SUFFIXES]
    return suffixes[-1] if suffixes else ""


def is_sound(name: str, start: bytes) -> bool:
    return suffix(name) in _SOUND_SUFFIXES or bool(_SOUND.match(start))


def is_array(name: str, start: bytes) -> bool:
    return suffix(name) == ".npy" or start.startswith(b"\x93NUMPY")


def is_headerless_array(name: str) -> bool:
    return suffix(name) in (".bin", ".npy", ".dat", ".ids", ".tok")


def is_table(name: str, start: bytes, has_fields: bool) -> bool:
    """Whether it is CSV or TSV. So is any file of which a field is asked, unless it is JSON."""
    if suffix(name) in (".csv", ".tsv"):
        return True
    return has_fields and not is_json(name, start) and not opening(start).startswith((b"{", b"["))


def is_parquet(name: str, start: bytes) -> bool:
    return suffix(name) == ".parquet" or start.startswith(b"PAR1\x15")


def is_package(name: str, start: bytes) -> bool:
    return suffix(name) in _PACKAGE_SUFFIXES and start.startswith(b"PK\3\4")


def is_known_binary(start: bytes) -> bool:
    return bool(_SOUND.match(start) or _BINARY.match(start))


def looks_binary(name: str, start: bytes, encoding: str | None) -> bool:
    """Whether it has more control characters than any text."""
    is_wide = encoding and b"\0" in "a".encode(encoding) and may_be_text(name)
    if is_wide or start.startswith(_WIDE_MARKS):
        return False
    return len(_CONTROL.findall(start)) > max(len(start) / 50, 1)


def may_be_text(name: str) -> bool:
    """Whether the name suggests text, which must not be skipped for being in another encoding."""
    return suffix(name) in _TEXT_SUFFIXES


def opening(start: bytes) -> bytes:
    """The first ASCII characters, in any encoding and past any byte-order mark."""
    return start.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xfe\xff \t\r\n")


def is_json(name: str, start: bytes) -> bool:
    """Whether it holds records. Under another extension, it must also show their usual field."""
    if suffix(name) in (".json", *JSON_LINES_SUFFIXES):
        return True
    return opens_as_json(start) and (not suffix(name) or b'"text"' in opening(start))


def opens_as_json(start: bytes) -> bool:
    return re.match(rb'(\[\s*)?\{\s*"[^"\n]*"\s*:', opening(start)) is not None
