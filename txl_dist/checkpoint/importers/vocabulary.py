"""Finds a foreign checkpoint's vocabulary."""

import string
from pathlib import Path
from typing import Any

from txl_dist.checkpoint.importers.inert_pickle import Bag, read_pickle
from txl_dist.checkpoint.importers.recognise import Foreign
from txl_dist.console import log
from txl_dist.data.prepare.vocabulary import read_word_list
from txl_dist.data.tokenizers import Tokenizer
from txl_dist.data.tokenizers.basic import ByteTokenizer, WordTokenizer
from txl_dist.errors import UserError

_BESIDE_THE_WEIGHTS = ("vocab.pkl", "vocab.bin", "vocab.txt", "cache.pt")
ENWIK8_SYMBOLS = 204


def find_tokenizer(foreign: Foreign, named: Path | None, size: int) -> Tokenizer:
    beside = (foreign.path.with_name(name) for name in _BESIDE_THE_WEIGHTS)
    path = named or (None if foreign.vocabulary else next(filter(Path.is_file, beside), None))
    if path and path.suffix in (".pkl", ".bin", ".pt"):
        symbols, lowercase = _from_object(read_pickle(path), path)
    elif path:
        symbols = read_word_list(path)
        lowercase = False
    elif foreign.vocabulary:
        symbols, lowercase = _from_object(foreign.vocabulary, foreign.path)
    else:
        log.warning("No vocabulary was found (see --vocab), so each token is spelt as its id.")
        return WordTokenizer.from_symbols([str(token) for token in range(size)])
    if len(symbols) != size:
        raise UserError(
            f"{path or foreign.path} lists {len(symbols):,} tokens, but the model has {size:,}. "
            "Name the right file with --vocab."
        )
    return _as_bytes(symbols) or WordTokenizer.from_symbols(symbols, lowercase)


def _from_object(content: Any, path: Path) -> tuple[list[str], bool]:
    """From a `Vocab`, a `Corpus` that holds one, or the attributes of Hugging Face's tokenizer."""
    for _ in range(2):
        content = vars(content) if isinstance(content, Bag) else content
        if not isinstance(content, dict):
            break
        if isinstance(content.get("idx2sym"), list):
            return list(map(str, content["idx2sym"])), bool(content.get("lower_case"))
        content = content.get("vocab")
    raise UserError(f"{path} holds no vocabulary. Give --vocab a file with one token a line.")


def _as_bytes(symbols: list[str]) -> ByteTokenizer | None:
    """The original spells enwik8's bytes as decimal words, and text8's space as `_`."""
    if set(symbols) == {"_", *string.ascii_lowercase}:
        return ByteTokenizer([ord(symbol.replace("_", " ")) for symbol in symbols])
    if len(symbols) == ENWIK8_SYMBOLS and set(symbols) <= set(map(str, range(256))) - {"10"}:
        return ByteTokenizer(list(map(int, symbols)), dropped=b"\n")
    return None
