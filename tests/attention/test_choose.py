"""The choice of attention, and the kernel's trial. tests/cuda has those that need a device."""

import os
import pickle

import pytest
import torch

from tests.support.ranks import on_ranks
from txl_dist.attention import choose, triton_attention
from txl_dist.attention.choose import choose_attention, training_shape
from txl_dist.attention.fused import check, configs, trial
from txl_dist.attention.fused.configs import AttentionShape
from txl_dist.attention.fused.trial import Verdict, run_trial, try_kernel
from txl_dist.cluster.group import Group, join
from txl_dist.cluster.rank_info import get_rank_info
from txl_dist.cluster.stop import STOP
from txl_dist.config import load_config
from txl_dist.errors import RunError, StoppedError, UserError

pytestmark = pytest.mark.kernel
CPU = torch.device("cpu")
TRAINING = AttentionShape(1, 2, 20, 50, 16, torch.float16, dropout=0.2, training=True)
INFERENCE = TRAINING._replace(dropout=0.0, training=False)


@pytest.fixture(autouse=True)
def interpreted(monkeypatch, tmp_path):
    monkeypatch.setattr(trial, "CANDIDATES", ())  # the interpreter has no warps or stages
    monkeypatch.setattr(configs, "tuned", {})
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(choose, "kernel_applies", lambda *_: True)


def test_a_kernel_that_passes_is_chosen_and_its_trial_cached(as_on_a_gpu, capsys, tmp_path):
    state = torch.get_rng_state()
    assert choose_attention(TRAINING, Group()) == "triton"
    assert capsys.readouterr().err.count("Tuning") == 1
    assert [config.tile for config in configs.tuned.pop(TRAINING.variant)] == [32] * 4
    assert choose_attention(TRAINING, Group()) == "triton"
    assert capsys.readouterr().err == "" and configs.tuned[TRAINING.variant][0].tile == 32
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("damage", ["", "[[[64, 4", "{}", "[[], null, false]", "[[[1]], 0, 0]"])
def test_a_damaged_cache_and_a_failure_are_not_remembered(damage, monkeypatch):
    path = trial._cache_file(TRAINING, CPU, ())
    path.parent.mkdir(parents=True)
    path.write_text(damage)
    monkeypatch.setattr(trial, "_in_subprocess", lambda _: Verdict(failure="ran"))
    assert run_trial(TRAINING, CPU).failure == "ran" and path.read_text() == damage


@pytest.fixture
def trials(monkeypatch):
    """The candidates of each trial that was started. Those with the candidate (8, 9) fail."""
    started = []

    def run(request):
        shape, _, candidates = pickle.loads(request)
        started.append(candidates)
        passed = Verdict(configs.default_configs(shape.variant))
        return Verdict(failure="it crashed") if (8, 9) in candidates else passed

    monkeypatch.setattr(trial, "_in_subprocess", run)
    return started


def test_a_bad_candidate_leaves_the_defaults(trials, monkeypatch):
    monkeypatch.setattr(trial, "CANDIDATES", [(4, 1), (8, 9)])
    assert [run_trial(TRAINING, CPU).failure for _ in range(2)] == [None, None]
    assert trials == [[(4, 1), (8, 9)], ()]


def test_a_deterministic_run_times_nothing(trials, monkeypatch):
    monkeypatch.setattr(trial, "CANDIDATES", [(4, 1)])
    run_trial(TRAINING, CPU)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    run_trial(TRAINING, CPU)
    assert trials == [[(4, 1)], ()]


def test_the_cache_goes_by_shape_and_versions_and_need_not_be_writable(
    trials, monkeypatch, tmp_path
):
    for shape in (TRAINING, TRAINING, TRAINING._replace(width=32)):
        run_trial(shape, CPU)
    for library in ("torch", "triton"):
        monkeypatch.setattr(f"{library}.__version__", "99")
        run_trial(TRAINING, CPU)
    assert len(trials) == 4
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert run_trial(TRAINING, CPU).failure is None and len(trials) == 5


def test_a_trial_that_hangs_fails_and_one_that_is_stopped_raises(monkeypatch):
    monkeypatch.setattr(trial, "TIMEOUT_S", 0.1)
    assert "did not finish" in run_trial(TRAINING, CPU).failure
    monkeypatch.setattr(STOP, "_reason", "SIGTERM")
    with pytest.raises(StoppedError, match="SIGTERM"):
        run_trial(TRAINING, CPU)


def wrong_gradient_of_r(q, k, v, r, *rest):
    return triton_attention(q, k, v, r.detach() + 1.1 * (r - r.detach()), *rest)


def another_mask_in_the_backward_pass(*arguments):
    *others, seeds, memory = arguments
    again = triton_attention(*others, seeds + 1, memory)
    return triton_attention(*arguments).detach() + (again - again.detach())


def wrong_gradient_of_the_memory(*arguments):
    *others, memory = arguments
    return triton_attention(*others, [x.detach() + 1.1 * (x - x.detach()) for x in memory])


def wrong_past_the_clamp(q, k, v, r, *rest):
    return triton_attention(q, k, v, torch.cat([r, r], dim=1)[:, -k.size(2) :], *rest)


@pytest.mark.parametrize(
    ("shape", "broken"),
    [
        (TRAINING, wrong_gradient_of_r),
        (TRAINING, another_mask_in_the_backward_pass),
        (TRAINING, wrong_gradient_of_the_memory),
        (INFERENCE, wrong_past_the_clamp),
        (INFERENCE, lambda *a: triton_attention(*a) * torch.nan),
    ],
)
def test_a_wrong_kernel_fails_its_trial(shape, broken, monkeypatch):
    assert try_kernel(shape, CPU, ()).failure is None
    monkeypatch.setattr(check, "triton_attention", broken)
    verdict = try_kernel(shape, CPU, ())
    assert verdict.is_wrong and "it is off by" in verdict.failure


def test_a_smaller_tile_is_taken_if_shared_memory_is_short(monkeypatch):
    from triton.runtime.errors import OutOfResources

    def needs_much(*arguments):
        if configs.tuned[INFERENCE.variant][0].tile > 32:
            raise OutOfResources(2, 1, "shared memory")
        return triton_attention(*arguments)

    shape = INFERENCE._replace(queries=40)
    assert try_kernel(shape, CPU, ()).configs[0].tile == 64
    monkeypatch.setattr(check, "triton_attention", needs_much)
    assert try_kernel(shape, CPU, ()).configs[0].tile == 32


def test_asking_for_the_kernel_overrides_a_failed_trial_but_not_a_wrong_result(
    as_on_a_gpu, monkeypatch, capsys
):
    monkeypatch.setattr(choose, "run_trial", lambda *_: Verdict(failure="the GPU is busy"))
    assert choose_attention(TRAINING, Group(), "triton") == "triton"
    assert "the GPU is busy" in capsys.readouterr().err
    monkeypatch.setattr(choose, "run_trial", lambda *_: Verdict(failure="off", is_wrong=True))
    with pytest.raises(RunError, match="failed its check"):
        choose_attention(TRAINING, Group(), "triton")


def test_the_shape_decides_where_the_kernel_applies():
    shaw = load_config("demo", ["model.positions=shaw", "model.d_head=256"])
    assert training_shape(shaw, torch.float16).width == 257
    cases = [(torch.float16, 256), (torch.float16, 257), (torch.float32, 64)]
    assert [choose.usual_attention("cuda", *case) for case in cases] == ["triton", "sdpa", "sdpa"]
    with pytest.raises(UserError, match="needs a GPU"):
        choose_attention(TRAINING, Group(), "triton")


def choose_while_rank_1_fails():
    choose.kernel_applies = lambda *_: True
    choose.run_trial = lambda *_: Verdict(failure="on rank 1" * int(os.environ["RANK"]))
    with join(get_rank_info()) as group:
        assert choose_attention(TRAINING, group) == "sdpa"


def test_all_ranks_take_the_same_choice():
    assert on_ranks(2, choose_while_rank_1_fails).ok().err.count("on rank 1") == 1
