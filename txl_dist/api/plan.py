"""`txl plan`: a run's size, memory, time and cost, before it starts."""

import math
from pathlib import Path
from typing import Any

from txl_dist import files
from txl_dist.api.arguments import checked_arguments
from txl_dist.checkpoint.compatibility import with_shape_of
from txl_dist.checkpoint.store import open_model
from txl_dist.config import Config, build_config, load_config, override
from txl_dist.data.corpus import CORPUS
from txl_dist.data.locate import BUILTIN, open_data
from txl_dist.errors import UserError
from txl_dist.planning import report
from txl_dist.planning.cards import hardware_of
from txl_dist.planning.memory import Placement
from txl_dist.planning.traffic import Hardware


@checked_arguments
def plan(
    config: str | Path | None = None,
    *overrides: str,
    gpus: int = 1,
    gpu: str | None = None,
    gpus_per_node: int = 8,
    network: float | None = None,
    gpu_memory: float | None = None,
    tflops: float | None = None,
    bandwidth: float | None = None,
    price: float | None = None,
    cpu: bool = False,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Estimates a run's memory, time and cost, as `txl plan` does. It needs no data and no GPU.

    Args:
        config: A preset's name, a YAML file or a run folder.
        *overrides: Keys to set, as "train.batch_size=64".
        gpus: The number of ranks.
        gpu: A card's name, as "a100". By default the figures are about an H100's.
        gpus_per_node: The ranks on each node.
        network: Each node's link to the others in Gbit/s; by default 3,200.
        gpu_memory: Each GPU's memory in GiB, in place of the card's.
        tflops: The rate that a GPU sustains, likewise.
        bandwidth: Each GPU's link within its node in GB/s, likewise.
        price: Of a GPU-hour, to estimate the cost.
        cpu: Plans for CPU ranks instead.
        trust_code: Imports the layer that a stored model or run names.

    Returns:
        What `txl plan --json` prints.

    Example:
        >>> plan("enwik8_24l", gpus=32)["hours"]
    """
    asked = load_config(config, overrides, trust_code)
    sizes = {
        "gpus": gpus,
        "gpus-per-node": gpus_per_node,
        "network": network,
        "gpu-memory": gpu_memory,
        "tflops": tflops,
        "bandwidth": bandwidth,
        "price": price,
    }
    for name, value in sizes.items():
        if value is not None and not 1e-6 <= value <= 1e9:
            raise UserError(f"--{name} must be from 1e-6 to 1e9, not {value}.")
    complete = as_it_would_train(asked, trust_code)
    precision: str = complete.engine.precision
    if precision == "auto":
        precision = "fp32" if cpu else "bf16"
    card = hardware_of(gpu)
    hardware = Hardware(
        tflops or card.tflops,
        bandwidth or card.bandwidth,
        gpu_memory * 2**30 if gpu_memory else card.capacity,
        network or card.network,
    )
    place = Placement(gpus, precision, not cpu, math.ceil(gpus / gpus_per_node))
    return report.plan(complete, place, hardware, gpus_per_node, price)


def as_it_would_train(config: Config, trust_code: bool) -> Config:
    """The config with `run.init_from`'s shape, and the data's vocabulary if the data is here."""
    if config.run.init_from:
        initial = open_model(config.run.init_from)
        if "layer" not in config.model.model_fields_set:
            initial.import_layer(trust_code)
        return build_config(with_shape_of(initial, config))
    is_here = any(CORPUS.holds(files.user_path(path)) for path in config.data.paths)
    if config.model.vocab_size and not is_here:
        return config
    try:
        is_builtin = config.data.paths == [BUILTIN]
        size = 256 if is_builtin else len(open_data(config.data, config.train.batch_size).tokenizer)
    except UserError as error:
        raise UserError(f"{error} Or, to plan without data, set model.vocab_size.") from None
    return override(config, [f"model.vocab_size={size}"])
