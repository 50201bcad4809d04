"""Corpora as they are published today: Parquet, zstd and JSON in its several forms."""

import csv
import gzip
import io
import json
import os
import threading
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pytest
from matplotlib.image import imsave
from pyarrow import parquet

from tests.support.samples import documents_of, prose
from txl_dist import Corpus
from txl_dist.data.corpus import SPLITS
from txl_dist.data.sources.archives import zstd

TEXTS = [f"Ça {number}: {prose(3, number)}" for number in range(60)]
RECORDS = [{"url": "x" * 5000, "text": text, "score": 0.5} for text in TEXTS]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


def as_parquet(column, name="text", **options):
    table = pa.table({"id": range(len(column)), name: column})
    parquet.write_table(table, buffer := io.BytesIO(), row_group_size=7, **options)
    return buffer.getvalue()


def as_zstd(*frames):
    return b"".join(pa.compress(frame.encode(), "zstd", asbytes=True) for frame in frames)


def with_long_window(text):
    """As `zstd --long=31` packs a stream, whose length it does not know."""
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    return packer.compress(text.encode()) + packer.flush()


FORMS = {
    "a.parquet": as_parquet(TEXTS),
    "A.PARQUET": as_parquet(pa.array(TEXTS, pa.large_string()), compression="zstd"),
    "categories.pq": as_parquet(pa.array(TEXTS).dictionary_encode()),
    "a.parquet.gz": gzip.compress(as_parquet([text.encode() for text in TEXTS])),
    "a.jsonl.zst": as_zstd(LINES),
    "frames.zstd": as_zstd(LINES[:7000], LINES[7000:]),
    "windows.json": LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "no-extension": LINES.encode("utf-8-sig"),
    "array.json": json.dumps(RECORDS).encode(),
    "indented.json": json.dumps(RECORDS, indent=2, ensure_ascii=False).encode("utf-8-sig"),
    "long-window.jsonl.zst": with_long_window(LINES),
    "strings.json": json.dumps(TEXTS).encode(),
    "jq.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
}


@pytest.fixture
def prepare(txl, tmp_path, monkeypatch):
    """Prepares files given by name and content, and returns the outcome."""
    monkeypatch.chdir(tmp_path)

    def run(files, *options):
        for name, content in files.items():
            (tmp_path / name).write_bytes(content if type(content) is bytes else content.encode())
        return txl("prepare", *files, "--out", "out", "--overwrite", *options)

    return run


def text_of(*splits):
    corpus = Corpus("out")
    texts = map(corpus.split, splits or SPLITS)
    return corpus.tokenizer.decode([i for x in texts for i in x.read(0, len(x)).tolist()]).decode()


def all_documents():
    return sorted(chain(*(documents_of(Corpus("out"), split) for split in SPLITS)))


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_texts_from_a_file_and_from_a_pipe(name, prepare):
    prepare({name: FORMS[name]}).ok()
    assert all_documents() == sorted(TEXTS)
    if name != "strings.json":  # only its name tells it from a text that opens with a list
        os.mkfifo("pipe")
        writer = threading.Thread(target=Path("pipe").write_bytes, args=[FORMS[name]])
        writer.start()
        prepare({}, "pipe").ok()
        writer.join()
        assert all_documents() == sorted(TEXTS)


BAD = {
    "null.jsonl": (LINES + '{"text": null}\n', "line 61"),
    "number.jsonl": ('{"text": 3}\n' + LINES, "line 1"),
    "cut.jsonl": (LINES + '{"text": "abc', "line 61"),
    "surrogate.jsonl": (LINES + '{"text": "\\ud83d"}', "line 61"),
    "surrogate.json": (json.dumps([*RECORDS, {"text": "x\ud83d\u00e9"}]), "record 61"),
    "surrogate.parquet": (
        as_parquet(pa.array([*map(str.encode, TEXTS), b"\xed\xa0\xbd"]).view(pa.string())),
        "row 61",
    ),
    "null.json": (json.dumps([None, *RECORDS]), "record 1"),
    "null.parquet": (as_parquet([*TEXTS, None]), "row 61"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_record_is_named_or_else_counted(name, prepare):
    content, place = BAD[name]
    prepare({name: content}).refused(name, place, "--skip-bad-records")
    assert "Skipped 1 bad record" in prepare({name: content}, "--skip-bad-records").ok().err
    assert all_documents() == sorted(TEXTS)


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl.zst", "array.json"])
def test_a_file_that_is_cut_short_is_refused_even_when_records_are_skipped(name, prepare):
    prepare({name: FORMS[name][:-20]}, "--skip-bad-records").refused(name)


def test_another_column_must_be_named(prepare):
    files = {"a.parquet": as_parquet(TEXTS, "content")}
    prepare(files).refused("'content'", "--text-field")
    prepare(files, "--text-field", "content").ok()
    assert all_documents() == sorted(TEXTS)


def test_a_wrong_parquet_checksum_is_refused(prepare):
    content = as_parquet(
        TEXTS, compression="none", write_page_checksum=True, write_statistics=False
    )
    prepare({"a.parquet": content}).ok()
    prepare({"a.parquet": content.replace(b"a 33:", b"a 34:")}).refused("damaged")


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.parquet"])
def test_fields_may_be_nested_lists_or_several(name, prepare):
    rows = [
        {
            "doc": {"text": text, "size": 1},
            "lines": ["first", text],
            "chat": [{"say": "hi"}, {"say": text}],
            "a.b": "dot",
        }
        for text in TEXTS
    ]
    parquet.write_table(pa.Table.from_pylist(rows), buffer := io.BytesIO())
    forms = {"a.jsonl": "\n".join(map(json.dumps, rows)), "a.json": json.dumps(rows)}
    files = {name: forms.get(name, buffer.getvalue())}
    for fields, start in [
        ("doc.text", ""),
        ("lines", "first\n"),
        ("chat.say", "hi\n"),
        ("a.b doc.text", "dot\n"),
    ]:
        prepare(files, *(f"--text-field={field}" for field in fields.split())).ok()
        assert all_documents() == sorted(start + text for text in TEXTS)
    prepare(files, "--text-field=chat").refused("nested", "chat.say")
    prepare(files).refused("doc.text")


CELLS = [f'"Ça" {number}, said;\tshe.\nNA' for number in range(60)]


def as_table(delimiter=",", above="", header=("id", "text", "label"), below="", **options):
    writer = csv.writer(buffer := io.StringIO(), delimiter=delimiter, **options)
    writer.writerows([header, *([1, cell, "spam"] if header[1:] else [cell] for cell in CELLS)])
    return above + buffer.getvalue() + below


TABLES = {
    "a.csv": as_table(),
    "excel.CSV": as_table(";", "sep=;\r\n", below=";;\r\n\r\n").encode("utf-8-sig"),
    "titled.csv": as_table(",", "A survey, of text\n\n", ("ID", " Text ", "ID")),
    "long-header.csv": as_table(header=("the\nid", "text", "label")),
    "quoted.tsv": as_table("\t", quoting=csv.QUOTE_ALL),
    "one-column.csv": as_table(";", header=["text"]),
    "a.csv.gz": gzip.compress(as_table("|").encode()),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_gives_its_text_column(name, prepare):
    prepare({name: TABLES[name]}).ok()
    assert all_documents() == sorted(CELLS)


@pytest.mark.parametrize("pair", [['"Go," she said.', "No"], ['"Unclosed', 'it is 5"']])
def test_tab_separated_text_without_quoting_keeps_its_quotes(pair, prepare):
    cells = [f"{cell[0]}{number}{cell[1:]}" for number in range(30) for cell in pair]
    content = "sentence\tlabel\n" + "".join(f"{cell}\t1\n" for cell in cells)
    prepare({"a.txt": content.encode("utf-16")}, "--text-field=sentence", "--encoding=utf-16").ok()
    assert all_documents() == sorted(cells)


def test_a_cell_may_be_longer_than_a_block(prepare):
    cell = "é\n" * 900_000
    prepare({"a.csv": f'text,id\n"{cell}",1\n'}).ok()
    assert text_of() == cell


@pytest.mark.parametrize(
    ("content", "mention"),
    [
        (as_table(header=["id", "body", "label"]), "'body'"),
        (as_table(header=["text", "Text", "label"]), "two columns"),
        (as_table(below='1,"cut sho'), "line 122"),
        (as_table(below='1,"a stray quote,x\n2,"next",x\n'), "line 122"),
        (as_table(below="1,an unquoted, comma,x\n"), "4 cell(s)"),
        ("id,text\n", "0 tokens"),
        ("id,kind,body\n1,image,cat\n2,text,hello\n3,video,dog\n", "'body'"),
        ('id, text\n1, "hello there"\n', "space before"),
    ],
    ids=lambda value: value[-12:],
)
def test_a_table_that_is_damaged_or_ambiguous_is_refused(content, mention, prepare):
    prepare({"a.csv": content}).refused(mention)


def test_raw_keeps_json_as_it_is(prepare):
    prepare({"a.jsonl": LINES}, "--raw").ok()
    assert text_of() == LINES


@pytest.mark.parametrize("tokenizer", ["byte", "char", "bpe"])
def test_a_separator_goes_between_documents(tokenizer, prepare):
    size = ["--vocab-size", 300] * (tokenizer == "bpe")
    prepare({"a.jsonl": LINES}, "--separator", "<|end|>", "--tokenizer", tokenizer, *size).ok()
    assert sorted(chain(*(text_of(split).split("<|end|>") for split in SPLITS))) == sorted(TEXTS)
    assert len(Corpus("out").tokenizer.encode("<|end|>")) == (1 if tokenizer == "bpe" else 7)


def test_every_source_gives_to_validation_and_test(prepare):
    prepare({"a.txt": "a" * 3000, "b.txt": "b" * 1000}).ok()
    assert text_of("valid") == text_of("test") == "a" * 150 + "b" * 50


def test_a_folder_with_a_tokenizer_json_is_a_vocabulary(prepare, tmp_path):
    prepare({"a.jsonl": LINES}, "--tokenizer", "bpe", "--vocab-size", 300).ok()
    learnt = Corpus("out")
    (tmp_path / "hub").mkdir()
    definition = learnt.tokenizer.settings()["definition"]
    (tmp_path / "hub/tokenizer.json").write_text(json.dumps(definition))
    prepare({}, "a.jsonl", "--vocab", "hub").ok()
    assert Corpus("out").manifest["splits"] == learnt.manifest["splits"]


def test_pictures_and_empty_files_are_named_and_never_text(prepare):
    imsave(picture := io.BytesIO(), [[0, 1]], format="png")
    files = {"a.txt": "".join(TEXTS), "b.png": picture.getvalue(), "c.txt": ""}
    warnings = prepare(files).ok().err
    assert "b.png" in warnings and "c.txt" in warnings and text_of() == "".join(TEXTS)
    prepare({"c.txt": ""}).refused("c.txt", "empty")
    prepare({"b.png": picture.getvalue()}).refused("b.png")
    prepare(files | {"b.txt": picture.getvalue()}).refused("b.txt", "binary")


def test_files_that_only_resemble_another_kind(prepare):
    text = prose(99)
    files = {"train.pt": text, "log.txt": '{"level": 1} started\n', "package.json": '{"name": "x"}'}
    warnings = prepare(files).ok().err
    assert "log.txt" in warnings and "package.json" in warnings
    assert sorted(text_of()) == sorted(text + files["log.txt"])
    prepare({"a.bin": bytes(range(100)), "b.bin": bytes(range(1, 101))}).ok()
    assert len(text_of()) == 200
