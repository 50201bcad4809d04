import pytest
import torch

from txl_dist.config import OptimConfig
from txl_dist.train.optim.schedule import learning_rate


def rates(steps, **settings):
    return [learning_rate(OptimConfig(lr=1, **settings), n, steps) for n in range(1, steps + 1)]


def test_cosine_after_the_warm_up_is_torchs():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    annealing, expected = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10, 0.1), []
    for _ in range(10):
        expected += annealing.get_last_lr()
        optimizer.step()
        annealing.step()
    assert rates(12, warmup_steps=2, min_lr=0.1) == pytest.approx([0.5, 1, *expected])


def test_the_other_schedules():
    assert rates(4, warmup_steps=2, schedule="constant") == [0.5, 1, 1, 1]
    assert rates(16, warmup_steps=4, schedule="inv_sqrt")[3::12] == [1, 0.5]
    assert rates(2, warmup_steps=4) == [0.25, 0.5]
