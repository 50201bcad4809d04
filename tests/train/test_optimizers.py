"""Muon and other optimizers that need whole parameters, and code that a config names."""

import json
import sys
from functools import partial

import pytest
import torch

from tests.support import faults
from tests.support.ranks import train
from tests.support.samples import ROOT, assert_same_run, logged, saved_weights, tiny_model, tiny_run
from txl_dist import Corpus, LaneLoader, Layer, Task, TransformerXL, TxlError, load
from txl_dist.checkpoint.store import open_model
from txl_dist.config import OptimConfig, load_config
from txl_dist.config.schedule import learning_rate
from txl_dist.train.optim.build import build_optimizer
from txl_dist.train.optim.muon import Muon, orthogonalise
from txl_dist.train.optim.state import flatten_state, unflatten_state

MODERN = "model.pre_lnorm=true model.final_norm=true model.activation=squared_relu"
MODERN += " model.zero_init=true model.tie_weight=false model.qk_norm=true"
MUON = f"optim.name=muon optim.adam_lr_ratio=2 optim.weight_decay=0.1 optim.schedule=wsd {MODERN}"
OWN = "model.layer=research:SwiGLU optim.name=research:adafactor"
NO_DROPOUT = ["model.dropout=0", "model.dropatt=0", "train.micro_batch_size=8"]
# Ranks and engine for each two steps of one run.
MOVES = [
    (3, "engine.zero_stage=0"),
    (2, "engine.zero_stage=3"),
    (3, "engine.name=fairscale engine.zero_stage=2"),
    (3, "engine.name=deepspeed engine.offload=optimizer"),
    (1, "engine.offload=none"),
    (3, "engine.zero_stage=1"),
]


def find_examples():
    sys.path.append(str(ROOT / "examples"))


@pytest.fixture(autouse=True)
def examples(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")


def test_muon_is_torchs_muon_with_adamw_for_the_rest():
    ours, theirs = tiny_model(), tiny_model()
    theirs.load_state_dict(ours.state_dict())
    start = {name: weight.clone() for name, weight in ours.named_parameters()}
    matrices = {n: p for n, p in theirs.named_parameters() if p.ndim == 2 and "layers." in n}
    others = [p for name, p in theirs.named_parameters() if name not in matrices]
    optimizers = [
        Muon(ours, OptimConfig(lr=0.01, adam_lr_ratio=3, weight_decay=0.1), torch.bfloat16),
        torch.optim.Muon(matrices.values(), 0.01, 0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, 0.03, weight_decay=0.1),
    ]
    for _ in range(3):
        for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
            a.grad = b.grad = torch.randn_like(a)
        for optimizer in optimizers:
            optimizer.step()
    for (name, a), b in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        rounding = 0.05 if name in matrices else 1e-5  # torch's iterations are always in bf16
        assert (a - b).norm() < rounding * (b - start[name]).norm(), name


@pytest.mark.parametrize("shape", [(30, 12), (12, 30)])
def test_orthogonalising_keeps_directions_and_evens_their_sizes(shape):
    matrix = torch.randn(shape) * 1e-6
    u, _, vh = torch.linalg.svd(matrix, full_matrices=False)
    inner = u.T @ orthogonalise(matrix) @ vh.T
    torch.testing.assert_close(inner, inner.diag().diag(), atol=1e-4, rtol=0)
    assert inner.diag().min() > 0.65 and inner.diag().max() < 1.25


def plain_loop(arguments):
    """Losses, gradient norms and final weights, with no engine."""
    config = load_config(None, arguments)
    corpus = Corpus(config.data.path)
    torch.manual_seed(config.run.seed)
    model = TransformerXL(config.model.model_copy(update={"vocab_size": len(corpus.tokenizer)}))
    optimizer = build_optimizer(model, config.optim)
    ratios = [group["lr"] / config.optim.lr for group in optimizer.param_groups]
    loader = LaneLoader(config, corpus, range(8), None)
    memory = model.empty_memory(8, config.train.mem_len)
    losses, norms = {}, {}
    for step in range(1, 13):
        own, memory = Task(config).losses(model, loader.batch(step), memory)
        optimizer.zero_grad()
        own["loss"].backward()
        losses[step] = own["loss"].item()
        norms[step] = torch.nn.utils.clip_grad_norm_(model.parameters(), config.optim.clip).item()
        for group, ratio in zip(optimizer.param_groups, ratios, strict=True):
            group["lr"] = ratio * learning_rate(config.optim, step, 12)
        optimizer.step()
    return losses, norms, dict(model.named_parameters())


@pytest.mark.parametrize("recipe", [MUON, OWN], ids=["muon", "own"])
def test_a_run_moves_over_ranks_and_engines_as_a_plain_loop(recipe, words, tmp_path):
    arguments = tiny_run(words, tmp_path, *recipe.split(), *NO_DROPOUT)
    for number, (ranks, engine) in enumerate(MOVES, start=1):
        train(
            ranks, [*arguments, *engine.split(), f"train.stop_at={2 * number}"], find_examples
        ).ok()
    losses, norms, weights = plain_loop(arguments)
    assert min(norms.values()) > 0.25  # so every step is clipped
    assert logged(tmp_path) == pytest.approx(losses, abs=1e-4)
    assert logged(tmp_path, "optim/grad_norm") == pytest.approx(norms, rel=1e-3)
    torch.testing.assert_close(saved_weights(tmp_path), weights, rtol=0, atol=1e-4)
    writers = {path.name.split("-")[1] for path in open_model(tmp_path).folder.glob("optimizer-*")}
    assert len(writers) == 3  # each owns some of the matrices


@pytest.mark.parametrize(
    "options",
    [
        "compress.cmem_len=4 engine.precision=bf16",
        "engine.precision=bf16 engine.zero_stage=3 optim.spike_threshold=6",
        "engine.precision=fp16 engine.name=fairscale",
    ],
)
def test_muon_skips_a_bad_step_and_restarts_bit_for_bit(options, words, tmp_path):
    for name, stop in [("straight", 5), ("stopped", 2), ("stopped", 3), ("stopped", 5)]:
        settings = [*MUON.split(), *options.split(), f"train.stop_at={stop}"]
        train(2, tiny_run(words, tmp_path / name, *settings), partial(faults.poison, {3})).ok()
    assert_same_run(tmp_path / "stopped", tmp_path / "straight")
    for kind in ("weights", "optimizer"):
        steps = (tmp_path / f"stopped/checkpoints/step-0000000{step}" for step in (2, 3))
        torch.testing.assert_close(*(saved_weights(s, kind) for s in steps), rtol=0, atol=0)
    train(2, tiny_run(words, tmp_path / "stopped", *settings, "optim.name=adam")).refused(
        "was muon"
    )


def test_state_of_any_structure_is_stored_without_pickle():
    state = {"q": [torch.eye(2), None], 3: (1.5, "text", {"tensor": True}), "step": 7}
    back = unflatten_state("w", flatten_state("w", state), torch.device("cpu"))
    assert torch.equal(back["q"].pop(0), state["q"].pop(0)) and back == state
    with pytest.raises(TxlError, match="holds a range"):
        flatten_state("w", {"projector": range(3)})


def test_named_code_is_recorded_and_runs_only_when_trusted(txl, words, tmp_path, monkeypatch):
    run, exported = tmp_path / "run", tmp_path / "exported"
    train(1, tiny_run(words, run, *OWN.split(), "eval.every=12"), find_examples).ok()
    monkeypatch.delitem(sys.modules, "research", raising=False)
    for command in (
        ["eval", run],
        ["generate", run],
        ["attention", run],
        ["recl", run],
        ["export", run, "--out", exported],
        ["plan", run],
        ["plan", f"run.init_from={run}"],
        ["train", run, "--dry-run"],
        ["train", open_model(run).folder / "config.yaml", "--dry-run"],
        [
            "train",
            f"run.init_from={run}",
            f"data.path={words}",
            f"run.dir={tmp_path}/b",
            "--dry-run",
        ],
    ):
        txl(*command).refused("model.layer=research:SwiGLU", "--trust-code")
    with pytest.raises(TxlError, match="trust_code=True"):
        load(run)
    assert "research" not in sys.modules

    txl("export", run, "--out", exported, "--trust-code").ok()
    assert open_model(exported).manifest["code"] == {
        "research:SwiGLU": "1.0",
        "research:adafactor": "1.0",
    }
    monkeypatch.setattr(sys.modules["research"], "__version__", "2.0")
    scored = txl("eval", exported, "--json", "--trust-code").ok()
    assert json.loads(scored.out)["loss"] == pytest.approx(logged(run, "valid/loss")[12])
    assert "version 1.0 of research:SwiGLU, and this is 2.0" in scored.err


@pytest.mark.parametrize(
    ("setting", "mention"),
    [
        ("model.layer=research", "must name a class"),
        ("model.layer=research:Missing", "cannot be imported"),
        ("model.layer=research:adafactor", "not a subclass"),
        ("optim.name=no_such_package:make", "PYTHONPATH"),
        ("optim.name=sgd", "'muon'"),
    ],
)
def test_a_wrong_name_is_explained(setting, mention, txl, words, tmp_path):
    txl("train", *tiny_run(words, tmp_path, setting), "--dry-run").refused(mention)


@pytest.mark.parametrize("content", ["model: {layer: \"'mine:L'\"}", "extends: RUN/base.yaml"])
def test_a_stored_config_cannot_slip_code_past_the_check(content, tmp_path):
    (tmp_path / ".record.json").write_text('{"last_saved": 0}')
    (tmp_path / "base.yaml").write_text("model: {layer: 'mine:L'}")
    (tmp_path / "config.yaml").write_text(content.replace("RUN", str(tmp_path)))
    with pytest.raises(TxlError, match="--trust-code"):
        load_config(tmp_path)
    assert load_config(tmp_path / "base.yaml").model.layer == "mine:L"  # the user's own file


class WithBuffer(Layer):
    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("mean", torch.randn(3))


class WithoutFeedForward(Layer):
    def feed_forward(self, h, seeds):
        return h


@pytest.mark.parametrize(
    ("kind", "mention"), [("WithBuffer", "buffer mean"), ("WithoutFeedForward", "expand.weight")]
)
def test_a_layer_that_would_lose_state_or_hang_is_refused(kind, mention, words, tmp_path):
    settings = [f"model.layer={__name__}:{kind}", "engine.name=fairscale"]
    train(1, tiny_run(words, tmp_path, *settings)).refused(mention)
