"""Training. `trainer` has the loop; docs/extending.md shows how to change its parts."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from txl_dist.config import Config
    from txl_dist.train.loader import Loader
    from txl_dist.train.optim.build import OptimizerBuilder
    from txl_dist.train.run import TrainResult
    from txl_dist.train.task import Task


def train(
    config: "str | Path | Config | None" = None,
    *overrides: str,
    task: "Callable[[Config], Task] | None" = None,
    loader: "Callable[..., Loader] | None" = None,
    optimizer: "OptimizerBuilder | None" = None,
    deepspeed_config: dict[str, Any] | None = None,
    trust_code: bool = False,
) -> "TrainResult":
    """Trains or resumes a run, as `txl train CONFIG key=value ...` does. Call it on every rank.

    `config` is a preset's name, a YAML file or a `Config`. `task` and `loader` are subclasses of
    `Task` and `Loader`, and `optimizer(model, config.optim)` returns a torch optimizer.
    `trust_code` lets a stored config or model name a layer or an optimizer to import.
    The result has the run's `folder`, `step` and `valid_loss`, and whether it `finished`.
    """
    from txl_dist.train.run import train_from_python  # imports torch

    return train_from_python(
        config, overrides, deepspeed_config,
        task=task, loader=loader, optimizer=optimizer, trust_code=trust_code,
    )  # fmt: skip
