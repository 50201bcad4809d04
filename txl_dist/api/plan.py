"""`txl plan`: a run's size, memory, time and cost, before it starts."""

import math
from pathlib import Path
from typing import Any

import torch

from txl_dist import files
from txl_dist.api.arguments import checked_arguments
from txl_dist.checkpoint.compatibility import with_shape_of
from txl_dist.checkpoint.store import open_model
from txl_dist.cluster.group import capacity_of
from txl_dist.config import Config, build_config, load_config
from txl_dist.data.corpus import CORPUS, Corpus
from txl_dist.data.locate import BUILTIN, open_data
from txl_dist.errors import UserError
from txl_dist.planning import report
from txl_dist.planning.budget import in_steps, overfitting_warnings, passes_by_corpus
from txl_dist.planning.cards import cpu_hardware, hardware_of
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
        network: Each node's link to the others in Gbit/s; by default 3,200, or 10 with `cpu`.
        gpu_memory: Each GPU's memory in GiB, in place of the card's.
        tflops: The TFLOP/s that a GPU sustains, in place of the card's.
        bandwidth: Each GPU's link within its node in GB/s, in place of the card's.
        price: The price of one GPU for one hour, to estimate the cost.
        cpu: Plans for ranks on CPUs, which share as much memory as this machine has.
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
    complete, corpus = as_it_would_train(asked, trust_code)
    precision: str = complete.engine.precision
    if precision == "auto":
        precision = "fp32" if cpu else "bf16"
    if cpu and gpu:
        raise UserError("--gpu and --cpu both name the hardware. Give one.")
    place = Placement(gpus, precision, not cpu, math.ceil(gpus / gpus_per_node))
    if cpu:
        card = cpu_hardware(capacity_of(torch.device("cpu"), place.ranks_per_node))
    else:
        card = hardware_of(gpu)
    hardware = Hardware(
        tflops or card.tflops,
        bandwidth or card.bandwidth,
        gpu_memory * 2**30 if gpu_memory else card.capacity,
        network or card.network,
    )
    return with_passes(
        report.plan(complete, place, hardware, gpus_per_node, price), complete, corpus
    )


def with_passes(found: dict[str, Any], config: Config, corpus: Corpus | None) -> dict[str, Any]:
    """A plan with its passes over each corpus, and a warning if they are too many."""
    warnings = found["warnings"] + overfitting_warnings(config, corpus)
    return found | {"passes": passes_by_corpus(config, corpus), "warnings": warnings}


def as_it_would_train(config: Config, trust_code: bool) -> tuple[Config, Corpus | None]:
    """The config with its steps, its shape and its vocabulary; and the corpus, if it is here."""
    paths = config.data.paths
    is_here = paths == [BUILTIN] or any(CORPUS.holds(files.user_path(path)) for path in paths)
    has_size = config.model.vocab_size or config.run.init_from
    corpus = None
    if is_here or not has_size or config.train.epochs:
        try:
            corpus = open_data(config.data, config.train.batch_size)
        except UserError as error:
            keys = "train.tokens" if config.train.epochs else "model.vocab_size"
            raise UserError(f"{error} Or, to plan without data, set {keys}.") from None
    if config.run.init_from:
        initial = open_model(config.run.init_from)
        if "layer" not in config.model.model_fields_set:
            initial.import_layer(trust_code)
        config = build_config(with_shape_of(initial, config))
    elif corpus:
        config = build_config(config.flat() | {"model.vocab_size": len(corpus.tokenizer)})
    return in_steps(config, corpus), corpus
