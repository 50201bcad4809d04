"""A given tokenizer keeps its own ids, and a learnt one reads both spellings of an accent alike."""

import json
import unicodedata
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from tests.support.samples import prose
from txl_dist import Corpus
from txl_dist.data.tokenizers import CharTokenizer, SubwordTokenizer, WordTokenizer, base

TEXT = prose(300).replace("w1 ", "é.\n\n  日本 ").replace("w2 ", "<café> ")


def trained(kind):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.decoder = decoders.ByteLevel()
    if kind == "llama 2":  # a space before the text, and merges across words
        steps = [normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")]
        tokenizer.normalizer = normalizers.Sequence(steps)
        tokenizer.decoder = decoders.Sequence(
            [decoders.Replace("\u2581", " "), decoders.Fuse(), decoders.Strip(" ", 1)]
        )
    elif kind == "llama 3":  # punctuation takes the line ends after it
        words = pre_tokenizers.Split(Regex(r" ?\w+| ?[^\s\w]+\n*|\s+"), "isolated")
        in_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, in_bytes])
        tokenizer.decoder = decoders.Sequence([decoders.ByteLevel()])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.train_from_iterator([TEXT], trainers.BpeTrainer(vocab_size=200, show_progress=False))
    tokenizer.add_tokens(["<café>"] * (kind == "llama 3"))
    return tokenizer


@pytest.mark.parametrize("kind", ["llama 2", "llama 3", "prefix space"])
def test_a_long_document_gets_the_tokenizers_own_ids_and_text(kind, monkeypatch):
    monkeypatch.setattr(base, "PIECE_CHARS", 100)
    theirs = trained(kind)
    ours = SubwordTokenizer(json.loads(theirs.to_str()))
    pieces = list(ours.pieces([TEXT.encode()], "a.txt", None))
    ids = np.concatenate(list(map(ours.encode_bytes, pieces))).tolist()
    assert len(pieces) > 20 and ids == theirs.encode(TEXT).ids
    assert ours.decode(ids).decode() == " " * (kind == "prefix space") + TEXT


@pytest.mark.parametrize("kind", ["char", "word", "bpe"])
def test_a_learnt_vocabulary_composes_accents(kind, txl, tmp_path):
    decomposed = unicodedata.normalize("NFD", TEXT)
    for name, text in (("nfc", TEXT), ("nfd", decomposed)):
        (path := tmp_path / f"{name}.txt").write_text(text)
        txl("prepare", path, "--tokenizer", kind, "--out", tmp_path / name).ok()
    corpus = Corpus(tmp_path / "nfd")
    assert corpus.manifest == Corpus(tmp_path / "nfc").manifest
    assert corpus.tokenizer.encode(decomposed).tolist() == corpus.tokenizer.encode(TEXT).tolist()


def test_a_vocabulary_from_before_does_not():
    assert CharTokenizer("é\ufffde\u0301").encode("e\u0301").tolist() == [2, 3]
    assert WordTokenizer(["é", "e\u0301"], None, None).encode("e\u0301").tolist() == [1]


@given(st.text("e\u0301\u0323\u1100\u1161\u11a8 ", max_size=20), st.sets(st.integers(0, 60)))
def test_composing_does_not_depend_on_the_blocks(text, cuts):
    blocks = [text.encode()[a:b] for a, b in pairwise([0, *sorted(cuts), None])]
    pieces = CharTokenizer("\ufffd", composes=True).pieces(blocks, "a.txt", None)
    assert b"".join(pieces).decode() == unicodedata.normalize("NFC", text)
