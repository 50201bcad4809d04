"""Tokenizers, which turn text into token ids and back."""

import json
from pathlib import Path

from txl_dist.data.tokenizers.base import VOCAB_FILE, Tokenizer
from txl_dist.data.tokenizers.basic import ByteTokenizer, CharTokenizer, WordTokenizer
from txl_dist.data.tokenizers.bpe import SubwordTokenizer
from txl_dist.data.tokenizers.codes import IdsTokenizer, MulawTokenizer

__all__ = [
    "VOCAB_FILE",
    "ByteTokenizer",
    "CharTokenizer",
    "IdsTokenizer",
    "MulawTokenizer",
    "SubwordTokenizer",
    "Tokenizer",
    "WordTokenizer",
    "load_tokenizer",
]


def load_tokenizer(path: Path) -> Tokenizer:
    settings = json.loads(path.read_bytes())
    kinds: list[type[Tokenizer]] = [ByteTokenizer, CharTokenizer, WordTokenizer, SubwordTokenizer]
    kinds += [IdsTokenizer, MulawTokenizer]
    separator = settings.pop("separator", None)
    tokenizer = {known.kind: known for known in kinds}[settings.pop("kind")](**settings)
    tokenizer.separator = separator or tokenizer.separator
    return tokenizer
