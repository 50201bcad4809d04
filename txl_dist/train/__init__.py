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

    Args:
        config: A preset's name, a YAML file, a run folder or a `Config`. The default is "demo".
        *overrides: Keys to set, as "train.steps=100".
        task: A subclass of `Task`, which turns a batch into losses.
        loader: A subclass of `Loader`, which gives each step's batch.
        optimizer: A function from the model and `config.optim` to a torch optimizer.
        deepspeed_config: A dict of more DeepSpeed settings. A resumed run remembers it.
        trust_code: Lets a stored config or model name a layer or an optimizer to import.

    Returns:
        The run's `folder`, `step` and `valid_loss`, and whether it `finished` or was stopped.

    Example:
        >>> result = train("demo", "train.steps=100", "run.dir=runs/short")  # doctest: +SKIP
    """
    from txl_dist.train.run import train_from_python  # imports torch

    return train_from_python(
        config, overrides, deepspeed_config,
        task=task, loader=loader, optimizer=optimizer, trust_code=trust_code,
    )  # fmt: skip
