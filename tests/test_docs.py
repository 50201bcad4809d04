import doctest
import json
import math
import os
import re
import shlex
import shutil

import pytest
import torch
from pyarrow import parquet
from transformers import AutoModelForCausalLM

import txl_dist
from tests.support.pretrained import save_pretrained, their_losses
from tests.support.ranks import command, on_ranks, train
from tests.support.samples import ROOT
from txl_dist.cli import main
from txl_dist.config import load_config
from txl_dist.config.load import FIELDS, presets
from txl_dist.config.reference import with_current_tables
from txl_dist.model.counts import count_parameters

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_every_key_is_documented_from_the_schema():
    page = (ROOT / "docs/config.md").read_text()
    assert all(field.description for field in FIELDS.values())
    assert page == with_current_tables(page), "run `make docs`"


def run_examples(folder, examples):
    os.chdir(folder)
    for example in examples:
        exec(example, {})


def run_docstrings(folder):
    os.chdir(folder)
    names = {name: getattr(txl_dist, name) for name in txl_dist.__all__}
    for name in names.keys() - {"TxlError"}:
        examples = doctest.DocTestParser().get_examples(names[name].__doc__)
        assert examples, f"{name} has no example"
        known = names | {"torch": torch}
        exec("".join(own.source for own in examples if doctest.SKIP not in own.options), known)


def test_the_examples_run(txl, letters, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "README.md", tmp_path)
    txl("prepare", "README.md", "--out", "data/readme").ok()
    train(1, ["train.steps=2", f"data.path={letters}", f"run.dir={tmp_path}/runs/demo"]).ok()
    pages = ("python.md", "extending.md", "agents.md")
    examples = [block for page in pages for block in blocks(page, "python")]
    assert len(examples) == 5
    on_ranks(1, run_examples, tmp_path, examples).ok()
    on_ranks(1, run_docstrings, tmp_path).ok()
    (tmp_path / "example.yaml").write_text(*blocks("config.md", "yaml"))
    assert load_config("example.yaml").optim.lr == 1e-4


def changed(page, changes):
    text = (ROOT / "docs" / page).read_text()
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, new)
    return text


def follow_page(folder, page, changes):
    """Runs a page's blocks in order, with no network, and with `changes` that make it quick."""
    os.chdir(folder)
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(folder / "hf")}
    for language, block in re.findall(r"```(\w+)\n(.*?)```", changed(page, changes), re.DOTALL):
        if language == "python":
            exec(block, {})
        elif language == "yaml":
            (folder / "tasks").mkdir()
            (folder / "tasks/unseen.yaml").write_text(block)
        else:
            for line in block.replace("\\\n", "").splitlines():
                assert main(shlex.split(line)[1:]) == 0, line


def test_the_page_from_parquet_to_an_lm_eval_score(tmp_path):
    on_ranks(1, follow_page, tmp_path, "workflow.md", {"steps=200": "steps=2"}).ok()
    (results,) = (tmp_path / "results").rglob("results*.json")
    score = json.loads(results.read_text())["results"]["unseen"]["bits_per_byte,none"]
    texts = parquet.read_table(tmp_path / "unseen.parquet")["text"].to_pylist()
    model = txl_dist.load(tmp_path / "runs/mix")
    bits = sum(model.score(f"<|endoftext|>{text}").nats for text in texts) / math.log(2)
    assert score == pytest.approx(bits / len("".join(texts).encode()), abs=1e-5)


def test_the_page_from_import_to_export(tmp_path):
    source = save_pretrained(tmp_path / "source", max_position_embeddings=512)
    changes = {"HuggingFaceTB/SmolLM2-135M-Instruct": "source", "train.epochs=1": "train.steps=3"}
    on_ranks(1, follow_page, tmp_path, "pretrained.md", changes).ok()
    ids = torch.randint(300, (50,))
    tuned = their_losses(AutoModelForCausalLM.from_pretrained(tmp_path / "smol-tuned"), ids)
    ours = txl_dist.load(tmp_path / "runs/chats").score(ids.numpy()).loss
    assert ours == pytest.approx(tuned.mean().item(), abs=1e-5)
    assert not torch.allclose(tuned, their_losses(source, ids), atol=1e-3)


@pytest.mark.slow
def test_the_page_from_a_sweep_to_its_table_and_plots(letters, tmp_path):
    quick = {"train.tokens=200000": f"train.tokens=4000 data.path={letters}", "every=40": "every=2"}
    script = "".join(re.findall(r"```bash\n(.*?)```", changed("study.md", quick), re.DOTALL))
    command("bash", "-ec", script, cwd=tmp_path).ok()
    written = {path.name for path in (tmp_path / "results").iterdir()}
    pairs = {
        f"{name}.{kind}"
        for name in ("by_mem_len", "by_position", "recall")
        for kind in ("csv", "png")
    }
    assert written == pairs | {"table.csv", "loss_by_tokens.png", "loss_by_time.png"}
    _, *rows = (tmp_path / "results/table.csv").read_text().splitlines()
    assert [row.split(",")[:2] for row in rows] == [["0", "2"], ["64", "2"]]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_keys_exist(page):
    text = page.read_text()
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", text):
        headings = re.findall(r"(?m)^#+ (.*)", (page.parent / (target or page.name)).read_text())
        assert anchor in {re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings}
    sections = "|".join({key.partition(".")[0] for key in FIELDS})
    mentioned = set(re.findall(rf"[` ]((?:{sections})\.[a-z_0-9]+)[=`]", text))
    files = {
        "train.py",
        "eval.py",
        "model.pt",
        "model.safetensors",
        "eval.key",
        "model.encode",
        "model.logits",
    }
    assert mentioned - files <= FIELDS.keys()


def test_the_table_of_presets_is_whole_and_right():
    table = re.findall(
        r"\| `(\w+)` \| (\d+)M \| ([\d,]+) \|", (ROOT / "docs/recipes.md").read_text()
    )
    recipes = {name for name in presets() if "demo" not in name} - {"finetune"}
    assert {name for name, _, _ in table} == recipes
    for name, millions, lanes in table:
        config = load_config(name)
        assert (millions, lanes) == (
            f"{count_parameters(config) / 1e6:.0f}",
            f"{config.train.batch_size:,}",
        )
