"""The search for kernel configurations. Without a GPU, made-up times and spills stand in."""

import json
import math
import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.support.ranks import on_ranks
from txl_dist import files
from txl_dist.attention import choose
from txl_dist.attention.choose import AttentionShape, choose_attention, tune_kernel
from txl_dist.attention.fused import configs, search
from txl_dist.attention.fused.configs import KernelConfig, Shape, Variant
from txl_dist.attention.fused.launch import sample_launches
from txl_dist.attention.fused.resources import Resources, resources
from txl_dist.cluster.group import Group, join
from txl_dist.cluster.rank_info import get_rank_info

TRIAL = AttentionShape(1, 2, 20, 50, 16, torch.float16, dropout=0.2, training=True)
VARIANT = Variant(16, torch.float16, dropout=True, training=True)
KERNELS = ("forward", "backward_queries", "backward_keys")
FASTEST = (KernelConfig(32, 2, 1), KernelConfig(32, 4, 2), KernelConfig(32, 2, 2))


class FakeGpu:
    """Every launch takes 10 s and fits, except as `seconds` and `needs` say."""

    def __init__(self, patch):
        self.name = "H100"
        self.seconds = dict.fromkeys(zip(KERNELS, FASTEST, strict=True), 1)
        self.needs = {}
        self.timed = []
        patch(choose, "kernel_applies", lambda *_: True)
        patch(choose, "check_kernel", lambda *_: 0.0)
        patch(search, "_gpu_name", lambda _: self.name)
        patch(search, "_gpu_limits", lambda _: (90, 1000))
        patch(search, "resources", self._resources)
        patch(search, "_seconds", self._seconds)

    def _resources(self, launch, capability):
        needs = self.needs.get(self._identify(launch), Resources(1000, 255, 0))
        if isinstance(needs, Exception):
            raise needs
        return needs

    def _seconds(self, launch):
        self.timed.append(self._identify(launch))
        return self.seconds.get(self.timed[-1], 10)

    @staticmethod
    def _identify(launch):
        numbers = (launch.constants[name] for name in ("N", "num_warps", "num_stages"))
        return launch.kernel.fn.__name__, KernelConfig(*numbers)

    def searches(self, trial=TRIAL):
        self.timed.clear()
        tune_kernel(trial, Group())
        return bool(self.timed)


@pytest.fixture(autouse=True)
def untuned(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    yield
    configs.tuned.clear()


@pytest.fixture
def gpu(monkeypatch):
    return FakeGpu(monkeypatch.setattr)


def cache_files():
    return list((files.cache_folder() / "kernels").glob("*"))


def test_each_kernel_gets_its_fastest_and_other_variants_keep_the_default(gpu):
    state = torch.get_rng_state()
    assert gpu.searches()
    assert configs.configs_for(VARIANT) == FASTEST
    assert len(set(gpu.timed)) == len(gpu.timed) == 3 * len(search.CANDIDATES)
    assert torch.equal(torch.get_rng_state(), state)
    inference = VARIANT._replace(dropout=False, training=False)
    assert configs.configs_for(inference) == configs.default_configs(inference)

    assert gpu.searches(replace(TRIAL, dropout=0.0, training=False))
    assert configs.configs_for(inference) == FASTEST[:1]


def test_the_kernels_share_the_tile_size_whose_total_is_least(gpu):
    gpu.seconds["forward", KernelConfig(64, 8, 3)] = 0.01
    gpu.searches()
    assert configs.configs_for(VARIANT) == FASTEST


@pytest.mark.parametrize(
    "needs", [Resources(1000, 255, 8), Resources(1001, 100, 0), RuntimeError("ptxas failed")]
)
def test_a_candidate_that_spills_is_too_large_or_fails_is_never_run(needs, gpu, capsys):
    second = KernelConfig(32, 4, 1)
    gpu.needs["forward", FASTEST[0]] = needs
    gpu.seconds["forward", second] = 2
    gpu.searches()
    assert ("forward", FASTEST[0]) not in gpu.timed
    assert configs.configs_for(VARIANT) == (second, *FASTEST[1:])
    assert ("ptxas failed" in capsys.readouterr().err) == isinstance(needs, Exception)


def test_if_every_candidate_spills_the_default_stays(gpu, capsys):
    gpu.needs = {("backward_keys", config): Resources(0, 255, 8) for config in search.CANDIDATES}
    gpu.searches()
    assert not configs.tuned and not cache_files()
    assert "Using the default" in capsys.readouterr().err


def test_a_choice_that_computes_wrongly_is_dropped(gpu, monkeypatch, capsys):
    def check(*_):
        if configs.configs_for(VARIANT) == FASTEST:
            raise ArithmeticError("it is off")

    monkeypatch.setattr(choose, "check_kernel", check)
    gpu.searches()
    assert not configs.tuned
    assert "tuned kernel failed its check" in capsys.readouterr().err


def test_deterministic_mode_uses_neither_timings_nor_the_cache(gpu, monkeypatch):
    gpu.searches()
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert not gpu.searches() and not gpu.searches(replace(TRIAL, lanes=2))
    assert configs.configs_for(VARIANT) == configs.default_configs(VARIANT)


def test_without_a_gpu_there_is_no_search(capsys):
    tune_kernel(TRIAL, Group(device=torch.device("cpu")))
    assert not configs.tuned and capsys.readouterr().err == ""


def test_auto_times_the_tuned_kernel_against_sdpa(gpu, monkeypatch):
    def seconds(name, *_):
        return 2 if name == "sdpa" else 1 if configs.configs_for(VARIANT) == FASTEST else 3

    monkeypatch.setattr(choose, "_time", seconds)
    assert choose_attention(TRIAL, Group()) == "triton"


def test_the_cache_spares_a_second_search(gpu, capsys):
    gpu.searches()
    configs.tuned.clear()
    capsys.readouterr()
    assert not gpu.searches()
    assert configs.configs_for(VARIANT) == FASTEST
    assert len(cache_files()) == 1 and capsys.readouterr().err == ""


def test_whatever_could_change_the_choice_is_in_the_key(gpu, monkeypatch, tmp_path):
    gpu.searches()
    changes = {"lanes": 2, "heads": 1, "queries": 21, "keys": 51, "width": 32}
    changes |= {"dtype": torch.bfloat16, "dropout": 0.0, "training": False}
    for name, value in changes.items():
        assert gpu.searches(replace(TRIAL, **{name: value})), name

    edited = tmp_path / "kernels.py"
    edited.write_text(Path(search.kernels.__file__).read_text() + "\n")
    for owner, name, value in [
        (gpu, "name", "A100"),
        (search.triton, "__version__", "99"),
        (search.kernels, "__file__", str(edited)),
        (search, "CANDIDATES", FASTEST),
        (search, "CACHE_VERSION", 99),
    ]:
        monkeypatch.setattr(owner, name, value)
        assert gpu.searches(), name


def with_configs(*chosen):
    fields = [config._asdict() for config in chosen]
    return lambda data: json.dumps(json.loads(data) | {"configs": fields}).encode()


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-20],
        lambda _: b"\xff\xfe\x00",
        lambda _: b"[]",
        lambda data: data.replace(b"H100", b"A100"),
        with_configs(*FASTEST[:2]),
        with_configs(*FASTEST[:2], KernelConfig(64, 4, 1)),
        with_configs(*[KernelConfig(48, 4, 1)] * 3),
    ],
)
def test_a_damaged_file_is_searched_again_and_replaced(damage, gpu):
    gpu.searches()
    [file] = cache_files()
    sound = file.read_bytes()
    file.write_bytes(damage(sound))
    assert gpu.searches()
    assert file.read_bytes() == sound


def test_a_cache_that_cannot_be_written_costs_only_a_warning(gpu, capsys):
    files.cache_folder().write_text("a file where the folder should be")
    gpu.searches()
    assert configs.configs_for(VARIANT) == FASTEST
    assert "could not be cached" in capsys.readouterr().err


def tune_on_ranks_that_differ():
    """Rank 1 has its own cache folder, is slow with one of rank 0's best, and fails on another."""
    gpu = FakeGpu(setattr)
    second = KernelConfig(32, 4, 1)
    gpu.seconds |= {("forward", second): 2, ("backward_keys", second): 2}
    if os.environ["RANK"] == "1":
        os.environ["XDG_CACHE_HOME"] += "/other-host"
        gpu.seconds["forward", FASTEST[0]] = 5
        gpu.needs["backward_keys", FASTEST[2]] = RuntimeError("only on rank 1")
    with join(get_rank_info()) as group:
        for searches in (True, False):
            gpu.timed.clear()
            tune_kernel(TRIAL, group)
            assert bool(gpu.timed) == searches
            assert configs.configs_for(VARIANT) == (second, FASTEST[1], second)


def test_all_ranks_end_with_the_choice_that_suits_the_slowest():
    assert on_ranks(2, tune_on_ranks_that_differ).ok().err.count("only on rank 1") == 1


@pytest.mark.gpu
def test_a_real_search_finds_a_correct_kernel_without_spills(capsys):
    group = Group()
    tune_kernel(
        AttentionShape(2, 8, 150, 300, 64, torch.float16, dropout=0.1, training=True), group
    )
    assert "warning" not in capsys.readouterr().err and len(cache_files()) == 1
    [(variant, chosen)] = configs.tuned.items()
    capability, _ = search._gpu_limits(group.device)
    for index, config in enumerate(chosen):
        launch = sample_launches(variant, Shape(2, 8, 150, 300), config, group.device)[index]
        launched = launch.kernel[(launch.programs,)](*launch.arguments, **launch.constants)
        # What the driver loaded is what was compiled without it.
        assert resources(launch, capability) == (launched.metadata.shared, launched.n_regs, 0)
        assert launched.n_spills == 0 and 0 < search._seconds(launch) < math.inf
