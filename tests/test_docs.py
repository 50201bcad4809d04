import ast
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
from docs.make_reference import pages
from tests.support.pretrained import save_pretrained, their_losses
from tests.support.ranks import command, on_ranks, train
from tests.support.samples import ROOT, prose
from txl_dist.cli import COMMANDS, load_command, main
from txl_dist.config import load_config
from txl_dist.config.load import FIELDS, presets
from txl_dist.model.counts import count_parameters

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_the_reference_is_that_of_the_code():
    assert all(field.description for field in FIELDS.values())
    assert all(own.help for name in COMMANDS for own in load_command(name)[1]._actions)
    for path, page in pages().items():
        assert path.read_text() == page, "run `make docs`"


def test_troubleshooting_quotes_messages_that_exist():
    trees = (ast.parse(path.read_text()) for path in (ROOT / "txl_dist").rglob("*.py"))
    texts = [
        node.value
        for tree in trees
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    quoted = re.findall(r"(?m)^### `(.*)`$", (ROOT / "docs/troubleshooting.md").read_text())
    assert quoted and [own for own in quoted if not any(own in text for text in texts)] == []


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


def changed(page, changes):
    text = (ROOT / "docs" / page).read_text()
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, new)
    return text


def follow_page(folder, page, changes, yaml_name=None):
    """Runs a page's blocks in order, with no network, and with `changes` that make it quick."""
    os.chdir(folder)
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(folder / "hf")}
    for language, block in re.findall(r"```(\w+)\n(.*?)```", changed(page, changes), re.DOTALL):
        if language == "python":
            exec(block, {})
        elif language == "yaml":
            (folder / yaml_name).parent.mkdir(exist_ok=True)
            (folder / yaml_name).write_text(block)
        elif language == "bash":
            for line in block.replace("\\\n", "").splitlines():
                assert main(shlex.split(line)[1:]) == 0, line


def test_the_tutorial_and_then_the_page_on_sizes(tmp_path):
    (tmp_path / "my-texts").mkdir()
    for seed in range(3):
        (tmp_path / f"my-texts/{seed}.txt").write_text(prose(200, seed))
    quick = {"train.epochs=2": "train.steps=2 eval.sample_tokens=0"}
    assert (
        "Scores by eval.mem_len"
        in on_ranks(1, follow_page, tmp_path, "tutorial.md", quick).ok().out
    )
    assert txl_dist.load(tmp_path / "models/mine").config.optim.name == "muon"
    planned = on_ranks(1, follow_page, tmp_path, "sizing.md", {}, "medium.yaml").ok().out
    assert "8 GPU(s) on 2 node(s)" in planned
    assert load_config(tmp_path / "medium.yaml").optim.lr == 3e-3


@pytest.mark.slow
def test_the_page_from_parquet_to_an_lm_eval_score(tmp_path):
    quick = {"steps=200": "steps=2"}
    on_ranks(1, follow_page, tmp_path, "workflow.md", quick, "tasks/unseen.yaml").ok()
    (results,) = (tmp_path / "results").rglob("results*.json")
    score = json.loads(results.read_text())["results"]["unseen"]["bits_per_byte,none"]
    texts = parquet.read_table(tmp_path / "unseen.parquet")["text"].to_pylist()
    model = txl_dist.load(tmp_path / "runs/mix")
    bits = sum(model.score(f"<|endoftext|>{text}").nats for text in texts) / math.log(2)
    assert score == pytest.approx(bits / len("".join(texts).encode()), abs=1e-5)


def test_the_page_from_import_to_export(tmp_path):
    source = save_pretrained(tmp_path / "source", max_position_embeddings=512)
    changes = {"HuggingFaceTB/SmolLM2-135M-Instruct": "source"}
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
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
        "train.jsonl",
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
