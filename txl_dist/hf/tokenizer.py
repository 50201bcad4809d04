"""txl_dist's tokenizers as those of transformers, with the same ids."""

import json

from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers
from tokenizers import Tokenizer as Backend
from transformers import PreTrainedTokenizerFast

from txl_dist.data.tokenizers import (
    ByteTokenizer,
    CharTokenizer,
    SubwordTokenizer,
    Tokenizer,
    WordTokenizer,
)
from txl_dist.data.tokenizers.bpe import BYTE_OF
from txl_dist.errors import UserError

PAD = "<|txl_pad|>"  # an id after the vocabulary, since each of those may occur in a text


def convert(tokenizer: Tokenizer) -> PreTrainedTokenizerFast:
    backend = _backend(tokenizer)
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token=PAD,
        eos_token=tokenizer.separator if tokenizer.separator in added else None,
        padding_side="left",
        model_input_names=["input_ids", "attention_mask"],
        clean_up_tokenization_spaces=False,
    )


def convert_as_it_came(tokenizer: Tokenizer) -> PreTrainedTokenizerFast:
    """For a stock model: with its own special tokens and chat template, and no id beyond them."""
    if isinstance(tokenizer, SubwordTokenizer):
        backend = Backend.from_str(json.dumps(tokenizer.settings()["definition"]))
    else:
        backend = _backend(tokenizer)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_input_names=["input_ids", "attention_mask"],
        clean_up_tokenization_spaces=False,
        **tokenizer.conventions.model_dump(exclude={"stop_ids"}, exclude_none=True),
    )


def _backend(tokenizer: Tokenizer) -> Backend:
    if isinstance(tokenizer, SubwordTokenizer):
        definition = tokenizer.settings()["definition"] | {"post_processor": None}
        return Backend.from_str(json.dumps(definition))
    if isinstance(tokenizer, ByteTokenizer):
        spelling = {byte: symbol for symbol, byte in BYTE_OF.items()}
        backend = Backend(models.BPE({spelling[b]: i for i, b in enumerate(tokenizer.symbols)}, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = decoders.ByteLevel()
        return backend
    if isinstance(tokenizer, CharTokenizer):
        ids = {symbol: i for i, symbol in enumerate(tokenizer.symbols)}
        backend = Backend(models.BPE(ids, [], unk_token=tokenizer.UNKNOWN))
        backend.decoder = decoders.Fuse()
        if tokenizer.composes:
            backend.normalizer = normalizers.NFC()
        return backend
    if isinstance(tokenizer, WordTokenizer):
        return _words(tokenizer)
    raise UserError(f"--format hf is for models of text, and this one is of {tokenizer.content}.")


def _words(tokenizer: WordTokenizer) -> Backend:
    backend = Backend(models.WordLevel(tokenizer.ids, tokenizer.unk))
    separators = Regex(r"[\x1c-\x1f]")  # whitespace only to Python
    steps: list[normalizers.Normalizer] = [normalizers.Replace(separators, " ")]
    steps += [normalizers.NFC()] if tokenizer.composes else []
    steps += [normalizers.Lowercase()] if tokenizer.lowercase else []
    steps += [normalizers.Replace("\n", f" {tokenizer.eos} ")] if tokenizer.eos else []
    backend.normalizer = normalizers.Sequence(steps)
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    line_ends = [decoders.Replace(tokenizer.eos, "\n")] if tokenizer.eos else []
    # Before the first word too, since a pipeline decodes a continuation alone and appends it.
    spaces = decoders.Replace(Regex(r"\A"), " ")
    trim = decoders.Replace(Regex(r" ?\n ?"), "\n")
    backend.decoder = decoders.Sequence([*line_ends, spaces, decoders.Fuse(), trim])
    return backend
