"""What a CUDA graph needs of a step, as far as a CPU can show it. tests/cuda captures real ones."""

from unittest import mock

import pytest
import torch

from tests.support.ranks import train
from tests.support.samples import assert_same_run, logged, saved_weights, tiny_run
from txl_dist.checkpoint.store import open_model
from txl_dist.cluster.group import Group
from txl_dist.config import load_config
from txl_dist.errors import UserError
from txl_dist.train import place, replay, step
from txl_dist.train.place import should_use_cuda_graphs
from txl_dist.train.replay import Replay, StepResult
from txl_dist.train.resolve import Components

AS_ON_A_GPU = ["model.attention=sdpa", "train.micro_batch_size=2", "train.batch_size=4"]


def with_fixed_shapes():
    """A step as a graph wants it, with padded tails and its rate in a tensor, never captured."""
    step.TAIL_HEADROOM = 1
    place.should_use_cuda_graphs = lambda *_: True
    Replay.__call__ = lambda self: self._step()


def test_tails_grow_on_all_ranks_at_once_and_a_resume_is_exact(words, tmp_path):
    rows = []
    for name, stop in [("straight", 12), ("stopped", 1), ("stopped", 7), ("stopped", 12)]:
        arguments = tiny_run(words, tmp_path / name, *AS_ON_A_GPU, f"train.stop_at={stop}")
        train(2, arguments, with_fixed_shapes).ok()
        rows.append(open_model(tmp_path / name).training["tail_rows"])
    assert rows[1] != rows[0] == rows[3]
    assert_same_run(tmp_path / "stopped", tmp_path / "straight")

    train(1, tiny_run(words, tmp_path / "plain", *AS_ON_A_GPU)).ok()
    fixed, plain = tmp_path / "straight", tmp_path / "plain"
    assert logged(fixed) == pytest.approx(logged(plain), abs=1e-4)
    torch.testing.assert_close(saved_weights(fixed), saved_weights(plain), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("update", "loss", "is_kept"), [(1.0, 2.0, True), (0.0, 2.0, False), (1.0, 2.1, False)]
)
def test_the_first_replay_must_repeat_the_step(update, loss, is_kept, monkeypatch, capsys):
    weight = torch.zeros(3)

    def take_step(update=1.0, loss=2.0):
        weight.add_(update)
        return StepResult([{"loss": torch.tensor(loss)}], torch.tensor(0.5))

    graph = mock.Mock(warm_up=take_step, replay=lambda: take_step(update, loss))
    monkeypatch.setattr(replay, "CudaGraph", lambda _: graph)
    engine = mock.Mock(local_state=lambda: [weight], setup=mock.Mock(device="cpu"))
    engine.peers.size = 1
    replayed = Replay(take_step, engine, Group(), [])
    assert [replayed().losses[0]["loss"] for _ in range(2)] == [2.0, 2.0]
    assert weight.tolist() == [2.0] * 3  # the comparison has left no trace
    assert ("plain step's result" not in capsys.readouterr().err) == is_kept
    assert (not graph.release.called) == is_kept


@pytest.mark.parametrize(
    ("device", "options", "obstacle"),
    [
        ("cpu", {}, "a CPU"),
        ("cuda", {"components": Components(deepspeed_extras={"monitor": 1})}, "--deepspeed_config"),
        ("cuda", {"components": Components(optimizer=print)}, "optimizer of your own"),
    ],
)
def test_what_rules_graphs_out_is_named(device, options, obstacle, capsys):
    assert should_use_cuda_graphs(load_config("demo"), torch.device("cuda"))
    assert not should_use_cuda_graphs(load_config("demo"), torch.device(device), **options)
    assert (obstacle in capsys.readouterr().err) == (device == "cuda")
    insisting = load_config("demo", ["engine.cuda_graphs=true"])
    with pytest.raises(UserError, match=obstacle):
        should_use_cuda_graphs(insisting, torch.device(device), **options)


@pytest.mark.parametrize(
    "engine", ["zero_stage=3", "offload=optimizer", "name=fairscale", "fast_update=false"]
)
def test_engines_that_read_from_the_device_take_plain_steps(engine):
    config = load_config("demo", [f"engine.{engine}"])
    assert not should_use_cuda_graphs(config, torch.device("cuda"))
    with pytest.raises(UserError, match=r"engine\.cuda_graphs=true needs"):
        load_config("demo", [f"engine.{engine}", "engine.cuda_graphs=true"])
