"""The kernels through the real compiler and autotuner, under the oldest and the newest Triton."""

import json
import sys
from pathlib import Path

import pytest
import torch

from txl_dist.attention.fused import trial
from txl_dist.attention.fused.configs import AttentionShape

OLDEST = Path(sys.prefix, "oldest-triton")
ENWIK8_24L = AttentionShape(2, 8, 768, 1536, 128, torch.bfloat16, dropout=0.15, training=True)


def test_the_oldest_triton_compiles_and_launches_every_kernel(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(OLDEST)
    monkeypatch.setattr(trial, "CANDIDATES", [(4, 1)])
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    verdict = trial.run_trial(ENWIK8_24L, torch.device("cuda"), use_cache=False)
    assert verdict.configs == ((64, 4, 1),) * 4
    built = [json.loads(path.read_text()) for path in tmp_path.glob("*/[a-z]*.json")]
    assert len({kernel["name"] for kernel in built}) == 4
    assert {kernel["triton_version"] for kernel in built} == {"3.6.0"}


@pytest.mark.parametrize("deepest", [2, 5])
def test_the_autotuner_skips_only_what_exceeds_shared_memory(deepest, monkeypatch):
    """All take the same time here, so the first that can run wins."""
    monkeypatch.setattr(trial, "CANDIDATES", [(4, deepest), (4, 1)])
    shape = ENWIK8_24L._replace(dropout=0.0, training=False)
    (config,) = trial.run_trial(shape, torch.device("cuda"), use_cache=False).configs
    assert config == (64, 4, 2 if deepest == 2 else 1)
