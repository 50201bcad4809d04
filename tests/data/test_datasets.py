"""The benchmarks. Their hosts are never contacted: a local server or a folder stands in."""

import base64
import gzip
import hashlib
import io
import json
import math
import shutil
import tarfile
import zipfile
from collections import Counter
from dataclasses import replace

import pytest

from tests.support.ranks import train
from tests.support.samples import prose, tiny_run
from txl_dist.data.corpus import Corpus
from txl_dist.data.datasets import catalog, obtain
from txl_dist.data.download import Checksum

ACCEPT = "--accept-non-canonical"
TEXT = prose().encode()


def sizes(folder):
    return [len(Corpus(folder).split(name)) for name in ("train", "valid", "test")]


def archive(content, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as packed:
        packed.writestr("../../enwik8", content)
    return buffer.getvalue()


@pytest.fixture
def enwik8(site, monkeypatch, txl, tmp_path):
    """Makes a small text the canonical enwik8, serves it, and gives the command to prepare it."""
    packed = site.files["enwik8.zip"] = archive(TEXT)
    source = catalog.Download(
        f"{site.url}/enwik8.zip", Checksum("sha256", hashlib.sha256(packed).hexdigest()), 10**6
    )
    text = catalog.Part(("enwik8",), Checksum("md5", hashlib.md5(TEXT).hexdigest()))
    small = replace(catalog.CATALOG["enwik8"], parts={"text": text}, downloads=(source,))
    monkeypatch.setitem(catalog.CATALOG, "enwik8", small)
    return lambda *more: txl("prepare", "enwik8", "--out", tmp_path / "a/out", "--overwrite", *more)


@pytest.mark.parametrize(
    "faults",
    [[], ["cut"] * 6, ["busy", "busy"], ["corrupt"], ["cut", "no ranges"], ["cut", "corrupt"]],
)
def test_a_download_outlasts_cut_and_corrupt_replies(faults, enwik8, site, tmp_path):
    site.faults["enwik8.zip"].extend(faults)
    assert "not the canonical" not in enwik8().ok().out
    assert len(site.requests) == len(faults) + ("no ranges" not in faults)
    if faults[:1] == ["cut"]:
        assert site.requests[1][1] == f"bytes={len(site.files['enwik8.zip']) // 2}-"
    site.requests.clear()
    enwik8().ok()
    assert site.requests == [] and [path.name for path in (tmp_path / "a").iterdir()] == ["out"]


def test_a_failed_download_is_explained_and_the_next_goes_on(enwik8, site):
    site.faults["enwik8.zip"].extend(["cut", *["busy"] * 6])
    enwik8().refused("enwik8.zip", "--from", status=1)
    enwik8().ok()
    assert site.requests[-1][1] is not None


def test_a_mirror_may_pack_it_differently_but_not_change_it(enwik8, site, tmp_path):
    site.files["other/enwik8.zip"] = archive(TEXT, zipfile.ZIP_DEFLATED)
    enwik8("--mirror", f"{site.url}/other").ok()
    assert Corpus(tmp_path / "a/out").dataset["canonical"]
    site.files["other/enwik8.zip"] = archive(TEXT + b"!")
    enwik8("--mirror", f"{site.url}/other").refused("not the canonical enwik8", ACCEPT)
    enwik8("--mirror", f"{site.url}/absent").refused("404")


def test_both_protocols_and_their_labels(enwik8, txl, tmp_path):
    (tmp_path / "copy").write_bytes(TEXT[:20_000])
    out, copy = tmp_path / "a/out", ["--from", tmp_path / "copy", ACCEPT]
    enwik8(*copy, "--protocol", "all-bytes").ok()
    assert sizes(out) == [18_000, 1000, 1000] and len(Corpus(out).tokenizer) == 13
    enwik8(*copy).ok()
    parts = (TEXT[:18_000], TEXT[18_000:19_000], TEXT[19_000:20_000])
    assert sizes(out) == [len(part) - part.count(b"\n") for part in parts]
    assert len(Corpus(out).tokenizer) == 12

    trained = train(1, tiny_run(out, tmp_path / "run", "model.cutoffs=[]", "eval.every=99")).ok()
    assert "(paper protocol, not the canonical enwik8)" in trained.out
    report = json.loads(txl("eval", tmp_path / "run", "--json").ok().out)
    assert (report["protocol"], report["canonical"]) == ("paper", False)


def test_the_folders_that_getdata_leaves(enwik8, site, txl, tmp_path):
    for folder, text in [("penn", " a b \n"), ("pennchar", "x"), ("wikitext-2", "c\n\n")]:
        (tmp_path / "data" / folder).mkdir(parents=True)
        for split in ("train", "valid", "test"):
            (tmp_path / "data" / folder / f"{split}.txt").write_text(text * 2)
    for name, word in [("ptb", "a"), ("wikitext-2", "c")]:
        txl("prepare", name, "--from", tmp_path / "data", ACCEPT, "--out", tmp_path / name).ok()
        assert sizes(tmp_path / name) == [6, 6, 6]
        assert word in Corpus(tmp_path / name).tokenizer.symbols
    (tmp_path / "data/enwik8").mkdir()
    (tmp_path / "data/enwik8/enwik8.zip").write_bytes(site.files["enwik8.zip"])
    enwik8("--from", tmp_path / "data").ok()
    assert site.requests == []
    txl("prepare", "lm1b", "--from", tmp_path / "data", "--out", tmp_path / "x").refused("news.en")


def test_sentences_are_shuffled_and_packed_with_one_boundary(txl, tmp_path):
    sentences = [line for line in prose(200).splitlines() if line]
    (copy := tmp_path / "copy").mkdir()
    (copy / "1b_word_vocab.txt").write_text(
        "<S> 9\n<UNK> 8\n" + "".join(f"w{i} 1\n" for i in range(200))
    )
    (copy / "news.en-00000-of-00100").write_text("not part of the training set\n")
    (copy / "news.en-00001-of-00100").write_text("\n".join(sentences[:90]))
    (copy / "news.en-00099-of-00100").write_text("\n".join(sentences[90:]) + "\n")
    (copy / "news.en.heldout-00000-of-00050").write_text("w1 odd\nw2\n")
    (copy / "news.en.heldout-00001-of-00050").write_text("w3\n")
    packed = shutil.make_archive(str(tmp_path / "lm1b"), "gztar", copy)
    txl(
        "prepare", "lm1b", "--from", packed, "--shuffles", 2, ACCEPT, "--out", tmp_path / "out"
    ).ok()

    corpus = Corpus(tmp_path / "out")
    spelt = {
        name: corpus.tokenizer.decode(split.read(0, len(split)).tolist()).decode()
        for name, split in ((name, corpus.split(name)) for name in ("train", "valid", "test"))
    }
    assert (spelt["valid"], spelt["test"]) == ("\nw3\n", "\nw1 <UNK>\nw2\n")
    empty, *lines = spelt["train"].splitlines()
    first, second = lines[: len(sentences)], lines[len(sentences) :]
    assert empty == "" and Counter(first) == Counter(second) == Counter(sentences)
    assert sentences != first != second


def test_pg19_by_its_listing_and_per_word(site, txl, tmp_path):
    names = ["train/1.txt", "train/2.txt", "validation/3.txt", "test/4.txt", "../escape.txt"]
    items = []
    for seed, name in enumerate(names):
        book = site.files[f"deepmind-gutenberg/{name}"] = prose(99, seed).encode()
        md5 = base64.b64encode(hashlib.md5(book).digest()).decode()
        items.append({"name": name, "size": str(len(book)), "md5Hash": md5})
    listing = "storage/v1/b/deepmind-gutenberg/o"
    site.files[listing] = json.dumps({"items": items[:2], "nextPageToken": "p2"}).encode()
    site.files[listing + "?pageToken=p2"] = json.dumps({"items": items[2:]}).encode()
    site.faults["deepmind-gutenberg/test/4.txt"].extend(["corrupt", "cut"])

    arguments = ["prepare", "pg19", "--mirror", site.url, "--out", tmp_path / "out"]
    txl(*arguments).refused("2 train books instead of 28,602")
    txl(*arguments, ACCEPT).ok()
    assert not any("escape" in path for path, _ in site.requests)
    train(1, tiny_run(tmp_path / "out", tmp_path / "run", "train.steps=1")).ok()
    report = json.loads(txl("eval", tmp_path / "run", "--split", "test", "--json").ok().out)
    words = len(prose(99, 3).split())
    assert report["word_ppl"] == pytest.approx(math.exp(report["loss"] * report["tokens"] / words))


@pytest.mark.parametrize("damage", ["cut between members", "wrong checksum"])
def test_a_damaged_archive_is_refused_even_where_any_copy_is_accepted(damage, txl, tmp_path):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
        for name in ("test/1.txt", "validation/2.txt", "train/3.txt", "train/4.txt"):
            member, last_member_at = tarfile.TarInfo(name), buffer.tell()
            member.size = len(TEXT)
            tar.addfile(member, io.BytesIO(TEXT))
    packed, whole = tmp_path / "pg19.tar", gzip.compress(buffer.getvalue())
    damaged = {
        "cut between members": buffer.getvalue()[:last_member_at],
        "wrong checksum": whole[:-8] + bytes(4) + whole[-4:],
    }
    arguments = ["prepare", "pg19", "--from", packed, ACCEPT, "--out", tmp_path / "out"]
    packed.write_bytes(damaged[damage])
    txl(*arguments).refused(packed, "cannot be read")
    packed.write_bytes(whole)
    txl(*arguments).ok()


def test_options_that_do_not_apply(txl, tmp_path):
    out = ["--out", tmp_path / "out"]
    txl("prepare", "ptb", "--from", tmp_path, "--tokenizer", "bpe", *out).refused("--tokenizer")
    txl("prepare", "ptb", "--from", tmp_path, "--protocol", "paper", *out).refused("only to enwik8")
    txl("prepare", "wikitext103", *out).refused("Did you mean 'wikitext-103'")


def test_real_wikitext_counts(corpora, txl, tmp_path):
    (tmp_path / "wiki.train.tokens").write_text("a stand-in\n")
    copies = [corpora / "wikitext-2", tmp_path / "wiki.train.tokens"]
    found = obtain.find_copy(catalog.CATALOG["wikitext-2"], copies, tmp_path)
    assert found.flaws == ["wiki.train.tokens has another checksum"]
    txl(
        "prepare", "wikitext-2", *(f"--from={c}" for c in copies), ACCEPT, "--out", tmp_path / "out"
    ).ok()
    assert sizes(tmp_path / "out")[1:] == [217_646, 245_569]


def test_real_one_billion_word_count(corpora, txl, tmp_path):
    real = corpora / "lm1b"
    shutil.copy(real / "1b_word_vocab.head.txt", tmp_path / "1b_word_vocab.txt")
    shutil.copy(real / "news.en.heldout-00002-of-00050", tmp_path / "news.en-00001-of-00100")
    arguments = ["prepare", "lm1b", "--from", real, "--from", tmp_path, "--out", tmp_path / "out"]
    assert "heldout" not in txl(*arguments).refused("1 of the 99 train files").err
    txl(*arguments, ACCEPT).ok()
    assert sizes(tmp_path / "out")[2] - 1 == 159_658


def test_real_enwik8_loses_its_newlines_under_the_papers_protocol(corpora, txl, tmp_path):
    for protocol in ("paper", "all-bytes"):
        copy = ["--from", corpora / "enwik8/enwik8.prefix", ACCEPT, "--protocol", protocol]
        txl("prepare", "enwik8", *copy, "--out", tmp_path / protocol).ok()
    assert sum(sizes(tmp_path / "all-bytes")) == 4_154_399
    assert sum(sizes(tmp_path / "paper")) == 4_154_399 - 46_678


def test_shakespeare_is_split_as_in_nanogpt_and_goes_where_its_preset_looks(
    txl, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "copy.txt").write_bytes(TEXT)
    txl("prepare", "shakespeare", "--from", "copy.txt").refused("canonical")
    txl("prepare", "shakespeare", "--from", "copy.txt", ACCEPT).ok()
    corpus, cut = Corpus("data/shakespeare"), int(0.9 * len(TEXT))
    splits = map(corpus.split, corpus.manifest["splits"])
    texts = [corpus.tokenizer.decode(own.read(0, len(own)).tolist()) for own in splits]
    assert texts == [TEXT[:cut], TEXT[cut:]] and corpus.tokenizer.symbols == sorted({*TEXT})
    txl("train", "shakespeare", "--dry-run").ok()
    txl("prepare", "copy.txt").refused("--out")


def test_the_real_shakespeare(corpora, txl, tmp_path):
    txl("prepare", "shakespeare", "--from", corpora / "shakespeare", "--out", tmp_path).ok()
    corpus = Corpus(tmp_path)
    assert (len(corpus.tokenizer), len(corpus.split("train"))) == (65, 1_003_854)
    assert len(corpus.split("valid")) == 111_540 and corpus.dataset["canonical"]
