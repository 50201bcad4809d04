"""Folders written by earlier format versions. They must open for good, so never rewrite them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.ranks import train
from tests.support.samples import logged, tiny_run
from txl_dist import Corpus, files
from txl_dist.checkpoint.format import MODEL
from txl_dist.checkpoint.store import open_model
from txl_dist.data.corpus import CORPUS
from txl_dist.data.lanes import derive_seed
from txl_dist.hf.export import HF_MODEL
from txl_dist.model.regularisers import DropoutSeeds
from txl_dist.train.step import TrainStep

HERE = Path(__file__).parent


@pytest.fixture(params=sorted(path.name for path in HERE.glob("v*")))
def frozen(request):
    return HERE / request.param, json.loads((HERE / request.param / "expected.json").read_text())


def test_the_current_versions_have_examples():
    found = {
        tuple(json.loads(path.read_text())[key] for key in ("format", "version"))
        for path in HERE.glob("v*/*/manifest.json")
    }
    assert {(kind.name, kind.version) for kind in (CORPUS, MODEL, HF_MODEL)} <= found


def test_each_kind_of_corpus_opens(frozen):
    folder, expected = frozen
    for kind, known in expected["corpora"].items():
        corpus = Corpus(folder / f"corpus-{kind}")
        assert [len(corpus.split(name)) for name in ("train", "valid", "test")] == known["tokens"]
        assert corpus.split("train").read(0, 24).tolist() == known["ids"]
        if "text" in known:
            assert corpus.tokenizer.encode(known["text"].encode()).tolist() == known["ids"]
        else:
            assert corpus.tokenizer.settings() == known["vocabulary"]


@pytest.mark.parametrize("model", ["checkpoint", "export"])
def test_a_model_gives_its_recorded_score(model, frozen, txl):
    folder, expected = frozen
    report = json.loads(
        txl("eval", folder / model, "--data", folder / "corpus-word", "--json").ok().out
    )
    assert report["loss"] == pytest.approx(expected["valid_loss"]["6"], abs=1e-5)


@pytest.mark.parametrize("version", ["v2", "v3"])
def test_a_model_for_transformers_gives_its_recorded_score(version, tmp_path):
    folder = HERE / version / "hf"
    if not folder.exists():  # it is packed, or the code that it brings would be linted as ours
        shutil.unpack_archive(folder.with_suffix(".zip"), folder := tmp_path)
    expected = json.loads((HERE / version / "expected.json").read_text())
    known = expected["corpora"]["word"]
    assert AutoTokenizer.from_pretrained(folder)(known["text"]).input_ids == known["ids"]
    text = Corpus(HERE / version / "corpus-word").split("valid")
    ids = torch.from_numpy(text.read(0, len(text)))[None]
    loss = AutoModelForCausalLM.from_pretrained(folder)(ids, labels=ids).loss
    assert loss.item() == pytest.approx(expected["valid_loss"]["6"], abs=1e-5)


def test_an_imported_model_and_a_corpus_of_chats_give_their_recorded_score(txl):
    folder = HERE / "v3"
    expected = json.loads((folder / "expected.json").read_text())["chat"]
    scored = txl("eval", folder / "imported", "--data", folder / "corpus-chat", "--json")
    report = json.loads(scored.ok().out)
    assert (report["tokens"], report["loss"]) == pytest.approx(
        (expected["tokens"], expected["loss"])
    )
    tokenizer = AutoTokenizer.from_pretrained(folder / "hf-stock")
    ids = tokenizer.apply_chat_template(expected["messages"], return_tensors="pt")["input_ids"]
    loss = AutoModelForCausalLM.from_pretrained(folder / "hf-stock")(ids, labels=ids).loss
    assert loss.item() == pytest.approx(expected["stock_loss"], abs=1e-5)


def draw_dropout_as_version_1_did():
    """Its curve was recorded with masks from torch's generator, seeded for each micro-batch."""
    load, losses, now = TrainStep._load, TrainStep._losses, {}

    def noting_the_step(self, step, batch):
        now["step"] = step
        load(self, step, batch)

    def seeded(self, lanes, model):
        torch.manual_seed(derive_seed("dropout", self._config.run.seed, now["step"], lanes.start))
        return losses(self, lanes, model)

    TrainStep._load, TrainStep._losses, DropoutSeeds.of = noting_the_step, seeded, lambda *_: None


def test_a_checkpoint_continues_its_recorded_curve(frozen, tmp_path):
    folder, expected = frozen
    checkpoint = shutil.copytree(folder / "checkpoint", tmp_path / "checkpoints/step-00000006")
    places = [f"data.path={folder / 'corpus-word'}", f"run.dir={tmp_path}"]
    patch = draw_dropout_as_version_1_did if folder.name == "v1" else None
    for stop in (9, "null"):  # the second start is from a checkpoint of today's
        train(1, [str(checkpoint / "config.yaml"), *places, f"train.stop_at={stop}"], patch).ok()
    for tag in ("train", "valid"):
        curve = {str(step): loss for step, loss in logged(tmp_path, f"{tag}/loss").items()}
        assert curve == pytest.approx(expected[f"{tag}_loss"], abs=1e-4)


def test_replicas_with_sinks_continue_their_curve_from_within_an_exchange(tmp_path):
    folder = HERE / "v3"
    checkpoint = shutil.copytree(folder / "replicas", tmp_path / "checkpoints/step-00000005")
    places = [f"data.path={folder / 'corpus-chat'}", f"run.dir={tmp_path}"]
    train(2, [str(checkpoint / "config.yaml"), *places, "train.stop_at=null"]).ok()
    expected = json.loads((folder / "expected.json").read_text())["replicas_train_loss"]
    curve = {str(step): loss for step, loss in logged(tmp_path).items()}
    assert curve == pytest.approx(expected, abs=1e-4)


def test_the_best_checkpoint_may_be_of_any_version(frozen, tmp_path):
    folder, expected = frozen
    checkpoint = shutil.copytree(folder / "checkpoint", tmp_path / "checkpoints/step-00000006")
    places = [f"data.path={folder / 'corpus-word'}", f"run.dir={tmp_path}"]
    worse = ["optim.lr=0.5", "train.divergence_ratio=0", "checkpoint.keep=1"]
    train(1, [str(checkpoint / "config.yaml"), *places, *worse]).ok()
    assert logged(tmp_path, "valid/loss")[12] > expected["valid_loss"]["6"]
    assert open_model(tmp_path, best=True).folder == checkpoint


def test_a_loss_from_the_front_of_the_split_is_taken_again(words, tmp_path):
    own = ["eval.every=3", "eval.valid_tokens=60", "train.stop_at=3"]
    train(1, tiny_run(words, tmp_path, *own)).ok()
    checkpoint = tmp_path / "checkpoints/step-00000003"
    manifest = MODEL.read(checkpoint)
    spread = manifest["training"]["valid_loss"]
    manifest["training"]["valid_loss"] = 0.1
    files.Format(MODEL.name, 2).write(checkpoint, manifest | {"version": 2})
    train(2, [str(tmp_path), "train.stop_at=4"]).ok()
    assert MODEL.read(checkpoint)["training"]["valid_loss"] == pytest.approx(spread, abs=1e-5)


def test_a_newer_version_gets_a_clear_message(frozen, txl, words, tmp_path):
    for name in ("export", "run/checkpoints/step-00000006"):
        newer = shutil.copytree(frozen[0] / "checkpoint", tmp_path / name)
        files.Format(MODEL.name, MODEL.version + 1).write(newer, {"anything": "else"})
    txl("eval", tmp_path / "export").refused("format version", "Upgrade")
    train(1, [f"data.path={words}", f"run.dir={tmp_path}/run"]).refused("Upgrade")
