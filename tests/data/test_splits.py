"""Held-out text is never trained on, and stands for the whole corpus."""

import json
import random
from itertools import chain

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.samples import documents_of
from txl_dist import Corpus
from txl_dist.cli import main
from txl_dist.data.corpus import SPLITS
from txl_dist.data.prepare.splits import Role, plan_splits


def document(number, words=12):
    """A text that shares no word with another number's."""
    return " ".join(f"d{number}w{word}" for word in range(words)) + " END\n"


def write(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def splits_of(folder):
    corpus = Corpus(folder)
    return {name: documents_of(corpus, name) for name in corpus.manifest["splits"]}


def words_in(texts):
    """The words that name a document. A cut may fall within the first or the last."""
    return {word for text in texts for word in text.split()[1:-1] if word != "END"}


@pytest.fixture
def prepare(txl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        txl("prepare", *arguments, "--out", "out", "--overwrite").ok()
        return splits_of("out")

    return run


LENGTHS = st.lists(st.integers(5, 30) | st.integers(300, 3000), min_size=1, max_size=40)


@given(lengths=LENGTHS, seed=st.integers(0, 99))
def test_the_splits_depend_only_on_the_documents(lengths, seed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("splits")
    rng = random.Random(seed)
    texts = [document(number, words) for number, words in enumerate(lengths)]
    texts += rng.choices(texts, k=rng.randrange(4))
    write(folder / "all.jsonl", texts)
    for number, text in enumerate(rng.sample(texts, len(texts))):
        (folder / f"{number}.txt").write_text(text)
    found = []
    for sources in (["all.jsonl"], ["*.txt"], [f"{number}.txt" for number in range(len(texts))]):
        paths = [f"{folder}/{source}" for source in sources]
        assert main(["prepare", *paths, f"--out={folder}/out", "--overwrite"]) == 0
        found.append({name: sorted(own) for name, own in splits_of(folder / "out").items()})
    assert found[0] == found[1] == found[2]

    train, *held_out = (words_in(found[0].get(name, [])) for name in SPLITS)
    assert not train & (held_out[0] | held_out[1]) and not held_out[0] & held_out[1]


@given(
    st.lists(st.tuples(st.integers(1, 60), st.sampled_from([0] * 30 + [1, 2])), min_size=1),
    st.randoms(),
)
def test_no_held_out_document_has_a_copy_in_training(documents, rng):
    digests, roles = np.array(documents).T
    lengths = np.array([rng.choice([10, 50, 9000]) for _ in range(61)])[digests]
    has_valid = np.array([rng.random() < 0.2 for _ in documents])
    planned = plan_splits(digests.astype(np.uint64), lengths, roles, has_valid).roles
    held_out = digests[np.isin(planned, (Role.VALID, Role.TEST, Role.CUT))]
    assert not set(held_out) & set(digests[planned == Role.TRAIN])
    assert (planned[roles != Role.TRAIN] == roles[roles != Role.TRAIN]).all()


@pytest.mark.parametrize("tokenizer", ["byte", "char", "bpe"])
def test_whole_documents_are_held_out_from_all_over_the_corpus(tokenizer, prepare, tmp_path):
    texts = [document(number) for number in range(1000)]
    splits = prepare(write(tmp_path / "a.jsonl", texts), "--tokenizer", tokenizer)
    assert sorted(chain(*splits.values())) == sorted(texts)
    for name in ("valid", "test"):
        places = list(map(texts.index, splits[name]))
        assert 45 <= len(places) <= 55 and places == sorted(places)
        assert {place // 200 for place in places} == set(range(5))


def test_subwords_are_not_learnt_from_held_out_text(prepare, tmp_path):
    rng = random.Random(0)
    words = [" " + "".join(rng.choices("abcdefgh", k=12)) for _ in range(60)]
    path = write(tmp_path / "a.jsonl", [word * 9 for word in words])
    splits = prepare(path, "--tokenizer", "bpe")
    for name, texts in splits.items():
        is_one_token = {len(Corpus("out").tokenizer.encode(text[:13])) == 1 for text in texts}
        assert is_one_token == {name == "train"}


def test_a_few_long_documents_each_give_their_end(prepare, tmp_path):
    texts = [document(number, 2000) for number in range(3)]
    splits = prepare(write(tmp_path / "a.jsonl", texts))
    assert ["".join(parts) for parts in zip(*splits.values(), strict=True)] == texts
    assert len(splits["test"][0]) == round(len(texts[0]) * 0.05)


def test_a_file_that_is_named_twice_is_read_once(prepare, tmp_path):
    (tmp_path / "a.txt").write_text(document(0, 2000))
    (tmp_path / "link.txt").symlink_to("a.txt")
    assert prepare("a.txt", "./a.txt", "link.txt") == prepare("a.txt")


@pytest.mark.parametrize("option", ["--valid", "--test"])
def test_copies_of_named_held_out_text_are_left_out(option, prepare, txl, tmp_path):
    texts = [document(number) for number in range(50)]
    resaved = ["\ufeff" + text.replace("\n", "\r\n") for text in texts[:5]]
    write(tmp_path / "all.jsonl", texts + resaved)
    splits = prepare("all.jsonl", option, write(tmp_path / "own.jsonl", texts[:5]))
    assert splits.pop(option[2:]) == texts[:5]
    assert sorted(chain(*splits.values())) == sorted(texts[5:])
    write(tmp_path / "copy.jsonl", texts[:5])
    txl("prepare", "copy.jsonl", option, "own.jsonl", "--out", "x").refused("also validation")
    txl("prepare", "own.jsonl", option, "own.jsonl", "--out", "x").refused("also in --valid")


@pytest.mark.parametrize(
    "names",
    [
        ("train.jsonl", "validation.jsonl", "test.jsonl"),
        ("train/0.jsonl", "dev/0.jsonl", "test/0.jsonl"),
        ("data/train-00000-of-00001.jsonl", "data/val-00000-of-00001.jsonl", "data/test-0.jsonl"),
        ("wiki.TRAIN.jsonl", "wiki.Valid.jsonl", "wiki.test.jsonl"),
        ("trainset/a.jsonl", "devset/a.jsonl", "testset/a.jsonl"),
        ("0000-train.jsonl", "0001-val.jsonl", "0002-test.jsonl"),
        ("train/a.jsonl", "other/valid.jsonl", "heldout/test.jsonl"),
    ],
)
def test_a_data_sets_own_splits_are_kept(names, prepare, tmp_path):
    own = {
        split: [document(100 * n + number) for number in range(30)]
        for n, split in enumerate(SPLITS)
    }
    for name, texts in zip(names, own.values(), strict=True):
        write(tmp_path / "set" / name, texts)
    assert prepare("set") == prepare(*(f"set/{name}" for name in reversed(names))) == own
    assert len(prepare("set", "--resplit")["train"]) > 70
    other = write(tmp_path / "other.jsonl", [document(999)])
    assert prepare("set", "--valid", other) == own | {"valid": [document(999)]}


def test_text_beside_a_data_set_is_validated_too_unless_it_is_slight(prepare, txl, tmp_path):
    train, valid, other = ([document(100 * n + i) for i in range(60)] for n in range(3))
    write(tmp_path / "set/train.jsonl", train)
    write(tmp_path / "set/valid.jsonl", valid)
    (tmp_path / "set/README.md").write_text(document(999))
    assert prepare("set")["valid"] == valid
    splits = prepare("set", write(tmp_path / "other.jsonl", other + train[:30]))
    assert set(valid) < set(splits["valid"]) <= {*valid, *other, document(999)}
    assert "valid.jsonl are held out because" in txl("prepare", "set", "--out", "x").ok().err


def test_short_documents_beside_a_long_one_are_not_cut(prepare, tmp_path):
    short = [document(number, 200) for number in range(5)]
    splits = prepare(write(tmp_path / "a.jsonl", [*short, document(9, 50_000)]))
    assert splits["train"][:5] == short and len(splits["valid"]) == 1


@pytest.mark.parametrize(
    "names", [("a.txt", "test.txt"), ("train.py", "test.py"), ("Train.txt", "Val_Kilmer.txt")]
)
def test_other_names_are_no_splits(names, prepare, tmp_path):
    for number, name in enumerate(names):
        (tmp_path / name).write_text(document(number, 300))
    assert len(prepare(*names)["train"]) == 2


def test_what_went_where_is_printed_by_source(txl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a.jsonl", ["one", "two", "three"])
    write(tmp_path / "[b].jsonl", ["two", "seven"])
    out = txl("prepare", "a.jsonl", "--valid", "[b].jsonl", "--out", "out").ok().out
    rows = [" ".join(line.split()) for line in out.splitlines() if ".jsonl" in line]
    assert rows == [
        "a.jsonl 8 in 2 document(s) 0 in 0 document(s) 1",
        "[b].jsonl 0 in 0 document(s) 8 in 2 document(s) 0",
    ]
