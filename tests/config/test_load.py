import subprocess
import sys

import pytest

from txl_dist.config import load_config, to_yaml
from txl_dist.errors import UserError


def test_a_file_extends_a_preset_and_overrides_win(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: enwik8_24l\noptim:\n  lr: 1e-4\n")
    (tmp_path / "mine.yaml").write_text("extends: base.yaml\nmodel: {n_layer: 3, n_head: 2}\n")
    config = load_config(tmp_path / "mine.yaml", ["model.n_head=4", "model.cutoffs=[20, 100]"])
    model = config.model
    assert (model.n_layer, model.n_head, model.d_model, model.cutoffs) == (3, 4, 1024, (20, 100))
    assert (config.optim.lr, config.run.dir) == (1e-4, "runs/mine")


@pytest.mark.parametrize("text", ["2026_01", "1e3", "no", "${oc.env:HOME}", "a=b c", "null", "ü#"])
def test_text_stays_text_and_survives_the_round_trip(text, tmp_path):
    config = load_config(None, [f"run.dir={text}"])
    (tmp_path / "config.yaml").write_text(to_yaml(config))
    assert config.run.dir == text
    assert load_config(tmp_path / "config.yaml") == config


def test_values_as_people_type_them():
    typed = ["train.steps=4e5", "eval.every=2,000", 'engine.precision="bf16"', "optim.name='muon'"]
    plain = ["train.steps=400000", "eval.every=2000", "engine.precision=bf16", "optim.name=muon"]
    assert load_config("demo", typed) == load_config("demo", plain)


def test_optional_keys_can_be_cleared():
    config = load_config("enwik8_24l", ["eval.clamp_len=none", "eval.mem_len=null"])
    assert (config.eval.clamp_len, config.resolved_eval().mem_len) == (None, 768)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.n_layers=2", "Did you mean 'model.n_layer'"),
        ("modle.d_model=2", "Did you mean 'model.d_model'"),
        ("lr=1", "Did you mean 'optim.lr'"),
        ("model.class=x", "model.class.*docs/reference/config.md lists"),
        ("train.steps=1.25e1", "valid integer"),
        ("run.dir=", "it should have at least 1 character"),
        ("train.steps", "key=value"),
        ("train.steps=ten", "train.steps=ten .* valid integer"),
        ("train.steps=0", "greater than 0"),
        ("model.dropout=1", "less than 1"),
        ("model.d_model=15", "multiple of 2"),
        ("optim.lr=nan", "optim.lr=nan"),
        ("engine.zero_stage=4", "less than or equal to 3"),
        ("engine.precision=fp8", "'bf16'"),
        ("train.micro_batch_size=some", "integer or should be 'auto'"),
        ("model.cutoffs=[9,5]", "must rise"),
        ("model.cutoffs=[x]", "model.cutoffs"),
        ("model.cutoffs=[204]", "beyond the vocabulary"),
        ("eval.mem_len=0", "same_length needs memory"),
        ("engine.offload=all", "zero_stage of at least 3"),
    ],
)
def test_a_bad_override_is_explained(override, message):
    with pytest.raises(UserError, match=message):
        load_config("enwik8_12l", [override])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("model:\n  n_layer: [2\ntrain: {}", "line 3: this is not valid YAML"),
        ("model:\n\tn_layer: 2", "line 2: this is not valid YAML"),
        ("model:\n  n_layer: 2\n  n_layer: 3", "line 3: 'n_layer' appears twice"),
        ("", "sets nothing"),
        ("# model:\n", "sets nothing"),
        ("- a list", "must hold sections"),
        ("model: 3", "needs indented"),
        ("model: &a {n_layer: *a}", "nested deeper"),
        ("extend: demo", "Did you mean 'extends'"),
        ("extends: bad.yaml", "extends itself"),
        ("extends: enwik8_24", "Did you mean 'enwik8_24l'"),
        ("model: {n_layer: !!python/object/apply:os.getpid []}", "model.n_layer"),
    ],
)
def test_a_bad_file_is_explained(content, message, tmp_path):
    (tmp_path / "bad.yaml").write_text(content)
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "bad.yaml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(encoding, tmp_path):
    (tmp_path / "c.yaml").write_text("run:\n  dir: été\n", encoding, newline="\r\n")
    assert load_config(tmp_path / "c.yaml").run.dir == "été"


def test_help_and_config_mistakes_need_no_torch():
    program = (
        "import sys; from txl_dist.cli import main; "
        "assert main(['--help']) == 0 and main(['train', 'dmeo']) == 2; "
        "assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).returncode == 0
