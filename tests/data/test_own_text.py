"""Text as people save it."""

import bz2
import gzip
import io
import json
import lzma
import os
import signal
import subprocess
import tarfile
import zipfile

import pytest
import tokenizers
import webdataset

from tests.support.ranks import wait_until
from tests.support.samples import documents_of, prose
from txl_dist.data.corpus import Corpus
from txl_dist.data.prepare import parallel, tokenize
from txl_dist.data.sources import archives, records
from txl_dist.data.sources.documents import Sources
from txl_dist.data.tokenizers import base as own_tokenizers
from txl_dist.data.tokenizers.bpe import SubwordTokenizer

TEXT = "Ça va, naïve café?\n\n日本語 の 文\nЖДИ 😀 שלום\n" * 12


def zipped(**members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred(**members):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


FORMS = {
    "bom.txt": TEXT.encode("utf-8-sig"),
    "crlf.txt": TEXT.replace("\n", "\r\n").encode(),
    "cr.txt": TEXT.replace("\n", "\r").encode(),
    "a.txt.gz": gzip.compress(TEXT.encode("utf-8-sig")),
    "a.BZ2": bz2.compress(TEXT.encode()),
    "a.xz": lzma.compress(TEXT.encode()),
    "a.zip": zipped(**{"../../a.txt": TEXT, "__MACOSX/._a.txt": b"\0"}),
    "a.tgz": tarred(**{"/abs/a.txt": TEXT.encode()}),
    "a.jsonl.gz": gzip.compress(
        json.dumps({"id": 1, "text": TEXT}).encode("utf-8-sig") + b"\r\n\n"
    ),
    "pipe: [o]dd *name; $(x) ü\n.txt": TEXT.encode(),
}


@pytest.fixture
def prepare(txl, tmp_path):
    def run(*arguments):
        txl("prepare", *arguments, "--out", tmp_path / "out", "--overwrite").ok()
        return Corpus(tmp_path / "out")

    return run


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def training_text(corpus):
    split = corpus.split("train")
    return corpus.tokenizer.decode(split.read(0, len(split)).tolist()).decode()


@pytest.fixture
def valid(tmp_path_factory):
    """Options with which all of the sources are training text."""
    return ["--valid", write(tmp_path_factory.mktemp("other") / "text", "w1 w1\n")]


@pytest.mark.parametrize("tokenizer", ["char", "word", "bpe"])
def test_every_form_gives_the_clean_files_tokens(tokenizer, prepare, valid, tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "BLOCK_BYTES", 7)  # so that characters and CRLFs are cut in two
    monkeypatch.setattr(own_tokenizers, "PIECE_CHARS", 30)
    clean = write(tmp_path / "clean.txt", TEXT)
    expected = prepare(clean, "--tokenizer", tokenizer, *valid)
    assert training_text(expected) == TEXT
    forms = FORMS | ({"no-last-newline": TEXT.rstrip().encode()} if tokenizer == "word" else {})
    for name, content in forms.items():
        path = write(tmp_path / name, content)
        corpus = prepare(path, "--tokenizer", tokenizer, *valid)
        assert corpus.fingerprint == expected.fingerprint, name
        scored = tokenize.tokenize_sources(Sources([path]), corpus.tokenizer)
        assert corpus.tokenizer.decode(scored.read(0, len(scored)).tolist()).decode() == TEXT
    assert {path.name for path in tmp_path.iterdir()} == {"clean.txt", "out", *forms}


@pytest.mark.parametrize("encoding", ["cp1252", "shift-jis", "utf-16", "utf-16-le", "utf-32"])
def test_another_encoding_is_refused_until_it_is_named(encoding, prepare, txl, tmp_path):
    text = (
        "plain\nある日の暮方の事である。\n" if encoding == "shift-jis" else "plain\nété à Noël\n"
    ) * 40
    path = write(tmp_path / "text", text.encode(encoding))
    other = write(tmp_path / "other", "plain\n".encode(encoding))
    options = [path, "--tokenizer", "char", "--valid", other]
    txl("prepare", *options, "--out", tmp_path / "out").refused(path, "--encoding")
    assert training_text(prepare(*options, "--encoding", encoding)) == text


@pytest.mark.parametrize(
    "name", ["candide-utf-16le", "candide-utf-32be", "candide-windows-1252", "rashomon-shift-jis"]
)
def test_real_files_match_their_twins_once_the_encoding_is_named(
    name, corpora, prepare, txl, tmp_path
):
    book, _, encoding = name.partition("-")
    path, twin = (corpora / "encodings" / f"{n}.txt" for n in (name, f"{book}-utf-8"))
    txl("prepare", path, "--tokenizer", "char", "--out", tmp_path / "out").refused(
        path, "--encoding"
    )
    expected = prepare(twin, "--tokenizer", "char").fingerprint
    assert prepare(path, "--tokenizer", "char", "--encoding", encoding).fingerprint == expected


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8"])
def test_bytes_are_kept_with_a_warning_if_they_are_utf16(encoding, valid, txl, tmp_path):
    path = write(tmp_path / "text", ("some\r\ntext" * 9).encode(encoding))
    outcome = txl("prepare", path, *valid, "--out", tmp_path / "out").ok()
    assert ("UTF-16" in outcome.err) == (encoding != "utf-8")
    split = Corpus(tmp_path / "out").split("train")
    assert bytes(split.read(0, len(split)).tolist()) == path.read_bytes()


def test_folders_globs_and_document_boundaries(prepare, tmp_path):
    for name in ("b.txt", "a/z.txt", "a/empty.txt", "c.md", ".git/config", "valid.txt"):
        write(tmp_path / "in" / name, "" if "empty" in name else f"<{name}>")
    valid = ["--valid", tmp_path / "in/valid.txt"]
    assert documents_of(prepare(tmp_path / "in", *valid)) == ["<a/z.txt>", "<b.txt>", "<c.md>"]
    assert documents_of(prepare(f"{tmp_path}/in/**/*.txt", *valid)) == ["<a/z.txt>", "<b.txt>"]


def test_json_lines_and_webdataset_shards(prepare, valid, tmp_path):
    texts = ["one\u2028two", "three\n", "four"]
    lines = [json.dumps({"body": text}, ensure_ascii=False) for text in texts]
    path = write(tmp_path / "a.jsonl", "\n".join(lines))
    by_field = ["--text-field", "body", "--valid", write(tmp_path / "v.jsonl", '{"body": "vv"}')]
    assert documents_of(prepare(path, *by_field)) == texts
    with (shard := tmp_path / "a.tar").open("wb") as file, webdataset.TarWriter(file) as tar:
        for key, text in enumerate(texts):
            tar.write({"__key__": f"{key:03d}", "txt": text, "json": {"body": text.upper()}})
    assert documents_of(prepare(shard, *valid)) == texts
    assert documents_of(prepare(shard, *by_field))[2] == "FOUR"


@pytest.mark.parametrize(
    ("name", "content", "mention"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', "line 2 has no text in a field 'text'"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "line 2 is not one valid JSON"),
        ("a.jsonl", b'{"text": "\\ud800"}', "line 1"),
        ("a.jsonl", b'{"text": "a stray \\u0000 in it"}', "NUL character"),
        ("b.txt", b"one\na stray \0 in it", "line 2 holds a NUL character"),
        ("b.txt", b"one\ntwo\ncaf\xe9 au lait", "line 3 does not decode"),
        ("a.jsonl", b" " * 5000, "a line of over"),
        ("a.gz", gzip.compress(TEXT.encode())[:-9], "cannot be read"),
        ("a.zip", zipped(a=TEXT)[:-9], "cannot be read"),
        ("a.tgz", tarred(**{"a.jpg": b"x"}), ".jpg"),
        ("a.bz2", bz2.compress(b"a " * 10**5), "expands to over 250 times"),
        (
            "a.gz",
            gzip.compress(gzip.compress(zipped(a=gzip.compress(tarred(**{"a.txt": b"x"}))))),
            "a.gz",
        ),
        ("a.zst", b"\x28\xb5\x2f\xfd and so on", "cannot be read"),
        ("a.txt", b"x" * 5000, "without a word ending"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_sources(name, content, mention, txl, tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED_BYTES", 20_000)
    monkeypatch.setattr(records, "LONGEST_RECORD", 1000)
    monkeypatch.setattr(own_tokenizers, "LONGEST_WORD", 1000 if name == "a.txt" else 10**7)
    path = write(tmp_path / name, content)
    txl("prepare", path, "--tokenizer", "word", "--out", tmp_path / "out").refused(path, mention)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("tokenizer", ["byte", "word", "bpe"])
def test_a_pipe_gives_the_same_as_a_file(tokenizer, prepare, tmp_path):
    path, options = write(tmp_path / "text", prose(200)), ["--tokenizer", tokenizer]
    with subprocess.Popen(["cat", path], stdout=subprocess.PIPE) as cat:
        piped = prepare(f"/dev/fd/{cat.stdout.fileno()}", *options)
    assert piped.fingerprint == prepare(path, *options).fingerprint
    assert {path.name for path in tmp_path.iterdir()} == {"text", "out"}


def test_unknown_tokens_are_reported(words, txl, tmp_path):
    known, new = write(tmp_path / "known", "w1 w2\n"), write(tmp_path / "new", "w1 odd words\n")
    options = ["--valid", new, "--vocab", words / "vocab.json", "--out", tmp_path / "out"]
    *_, train, valid = txl("prepare", known, *options).ok().out.splitlines()
    assert train.endswith("3 tokens") and valid.endswith("4 tokens, 50.0% unknown")


def test_vocabulary_limits(prepare, valid, tmp_path):
    path = write(tmp_path / "text", "a a a a a b b b b c c d e\n")
    options = [path, *valid, "--tokenizer"]
    assert prepare(*options, "word", "--vocab-size", 4).tokenizer.symbols == [
        "a",
        "b",
        "<unk>",
        "<eos>",
    ]
    assert training_text(prepare(*options, "word", "--min-count", 2)).endswith("c <unk> <unk>\n")
    assert prepare(*options, "char", "--vocab-size", 3).tokenizer.symbols == " \ufffda"
    assert (
        len(prepare(write(path, prose()), "--tokenizer", "bpe", "--vocab-size", 270).tokenizer)
        == 270
    )


def test_a_vocabulary_can_be_reused(prepare, valid, words, txl, tmp_path):
    path = write(tmp_path / "text", "w3 new w1\n")
    reused = prepare(path, *valid, "--vocab", words)
    assert reused.tokenizer.fingerprint == Corpus(words).tokenizer.fingerprint
    assert training_text(reused) == "w3 <unk> w1\n"
    listed = write(tmp_path / "list", "\ufeffw1 70\r\n<eos>\r\nw3\t5\r\n<unk>\r\n\r\n")
    corpus = prepare(path, *valid, "--vocab", listed)
    assert corpus.split("train").read(0, 4).tolist() == [2, 3, 0, 1]
    write(listed, "w1\nw3\n<eos>\n")
    txl("prepare", path, "--vocab", listed, "--out", tmp_path / "x").refused("'new'")


def test_a_tokenizer_json_gives_the_librarys_ids(prepare, valid, tmp_path):
    theirs = tokenizers.SentencePieceBPETokenizer()
    theirs.train_from_iterator([TEXT], vocab_size=60, show_progress=False)
    expected = theirs.encode(TEXT).ids
    theirs.enable_truncation(5)
    theirs.save(str(tmp_path / "tokenizer.json"))
    path = write(tmp_path / "text", TEXT)
    corpus = prepare(path, *valid, "--vocab", tmp_path / "tokenizer.json")
    assert isinstance(corpus.tokenizer, SubwordTokenizer)
    assert corpus.split("train").read(0, len(corpus.split("train"))).tolist() == expected
    assert training_text(corpus) == TEXT


@pytest.mark.parametrize("tokenizer", ["word", "bpe"])
def test_workers_give_what_one_process_does(tokenizer, prepare, tmp_path, monkeypatch):
    lines = (json.dumps({"text": line}) for line in prose().splitlines())
    path = write(tmp_path / "a.jsonl", "\n".join(lines))
    alone = prepare(path, "--tokenizer", tokenizer).manifest
    monkeypatch.setattr(tokenize, "BATCH_BYTES", 500)
    monkeypatch.setattr(parallel, "cores", lambda: 2)
    assert prepare(path, "--tokenizer", tokenizer).manifest == alone


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_an_interrupted_preparation_leaves_nothing_that_looks_finished(ending, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with (
        subprocess.Popen(["txl", "prepare", pipe, "--out", tmp_path / "out"]) as process,
        pipe.open("w"),
    ):
        wait_until(lambda: len(list(tmp_path.iterdir())) > 1, "the work to start")
        process.send_signal(ending)
        process.wait()
    left = [path.name for path in tmp_path.iterdir() if path != pipe]
    assert all(name.startswith(".out.partial") for name in left)
    assert bool(left) == (ending == signal.SIGKILL)


def test_overwriting_never_takes_a_users_own_file(prepare, txl, tmp_path):
    path = write(tmp_path / "text", TEXT)
    write(prepare(path).folder / "notes.txt", "mine")
    txl("prepare", path, "--out", tmp_path / "out", "--overwrite").refused("notes.txt")
    manifest = tmp_path / "out/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"damaged": 1}))
    txl("prepare", path, "--out", tmp_path / "out", "--overwrite").refused("notes.txt")


def test_a_tar_that_is_cut_or_damaged_anywhere_is_refused(txl, tmp_path):
    packed = tarred(**{f"{i}.txt": prose(9, i).encode() for i in range(4)})
    plain = gzip.decompress(packed)
    harmed = [
        plain[:2048],
        plain[:2100],
        plain[:2050] + b"?" + plain[2051:],
        packed[:-8] + bytes(8),
    ]
    for content in harmed:
        txl("prepare", write(tmp_path / "a", content), "--out", tmp_path / "out").refused(
            "cannot be read"
        )


def test_an_encoding_is_not_forced_on_a_file_with_another_mark_or_on_bytes(txl, tmp_path):
    options = [
        write(tmp_path / "a", "\ufeffcafé " * 9),
        "--encoding",
        "cp1252",
        "--out",
        tmp_path / "out",
    ]
    txl("prepare", *options, "--tokenizer", "word").refused("byte-order mark", "--encoding")
    txl("prepare", *options).refused("Bytes are kept")


def test_json_lines_under_other_names_and_fields_beside_metadata(prepare, valid, tmp_path):
    c4 = write(tmp_path / "c4.json.gz", gzip.compress(b'{"text":"one"}\n{"text":"two"}'))
    assert documents_of(prepare(c4, *valid)) == ["one", "two"]
    part = write(tmp_path / "part-0", '{"body": "é"}'.encode("cp1252"))
    other = ["--valid", write(tmp_path / "v.jsonl", '{"body": "vv", "caption": "vv"}')]
    corpus = prepare(part, *other, "--text-field", "body", "--encoding", "cp1252")
    assert documents_of(corpus) == ["é"]
    shard = write(tmp_path / "a.tgz", tarred(**{"0.caption": b"one", "0.json": b'{\n"size": 1}'}))
    assert documents_of(prepare(shard, *other, "--text-field", "caption")) == ["one"]


def test_linked_folders_are_followed_once(prepare, tmp_path):
    write(tmp_path / "elsewhere/b.txt", "linked")
    write(tmp_path / "in/a.txt", "own")
    (tmp_path / "in/link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "in/loop").symlink_to(tmp_path / "in")
    assert documents_of(prepare(tmp_path / "in", "--valid", write(tmp_path / "v", "vv"))) == [
        "own",
        "linked",
    ]
