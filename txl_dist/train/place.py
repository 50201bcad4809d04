"""The second step of set-up: how a run uses the ranks and devices that this start has."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from txl_dist import files
from txl_dist.attention.choose import choose_attention, training_shape
from txl_dist.checkpoint import compatibility
from txl_dist.checkpoint.format import SavedModel
from txl_dist.cluster.group import Group, capacity_of
from txl_dist.config import Config
from txl_dist.console import log
from txl_dist.data.lanes import even_passes, lanes_of_rank, micro_batches
from txl_dist.data.mixture import parts_of
from txl_dist.errors import UserError, one_line
from txl_dist.inference.capacity import check_fits
from txl_dist.inference.loading import inference_attention
from txl_dist.model.counts import count_parameters
from txl_dist.model.ops import DTYPES, resolve_precision
from txl_dist.planning.budget import in_words, passes_over
from txl_dist.planning.memory import (
    Placement,
    check_possible,
    largest_micro_batch,
    most_lanes,
    replica_count,
)
from txl_dist.train.engines.base import EngineSetup
from txl_dist.train.engines.deepspeed_config import deepspeed_config, describe_update
from txl_dist.train.loader import LaneLoader, Loader
from txl_dist.train.resolve import Components, ResolvedRun


@dataclass(frozen=True)
class PlacedRun:
    """This rank's share of the batch, and the fast paths that compute it."""

    loader: Loader
    micro_batches: list[range]  # this rank's lanes
    engine: EngineSetup
    attention: str  # never "auto"
    eval_attention: str


def place_run(run: ResolvedRun, group: Group) -> PlacedRun:
    """Chooses the precision, then the attention, then the micro-batch. Call it on all ranks."""
    config, resumed = run.config, run.resume.saved
    replicas = replica_count(config, _nodes(config, group))
    lanes = lanes_of_rank(config.train.batch_size, group.rank, group.world_size, replicas)
    capacity = min(group.gather(capacity_of(group.device, group.local_world_size)))
    compiled = should_compile(config, group)
    with group.sync_errors():
        loader = _loader(run, lanes)
        precision = resolve_precision(config.engine.precision, group.device)
        on_gpu = group.device.type == "cuda"
        place = Placement(group.world_size, precision, on_gpu, len(group.ranks_by_node))
        check_possible(config, place, capacity)
        if config.eval.every:
            check_fits(config.model, config.resolved_eval(), group.device)

    previous = resumed.training["attention"] if resumed else None
    attention = training_attention(config, group, precision, most_lanes(config, place), previous)

    with group.sync_errors():
        sized = config.model_copy(update={"model": config.model.using(attention)})
        at_most = _micro_batch_size(sized, place, capacity, resumed)
        passes, size = even_passes(config.train.batch_size, group.world_size, at_most)
        engine = EngineSetup(
            config.engine,
            config.optim,
            group.device,
            precision,
            micro_batch_size=size,
            micro_batches=passes,
            batch_size=config.train.batch_size,
            deepspeed_extras=run.components.deepspeed_extras,
            compile=compiled,
            replicas=replicas,
            layer_norms=config.log.layer_norms,
            cuda_graphs=should_use_cuda_graphs(config, group.device, run.components),
            saved_state=resumed.optimizer_layout() if resumed else None,
        )
        deepspeed_config(engine, group.world_size, count_parameters(config))  # refuses conflicts
    eval_attention = _validation_attention(config, group, precision, attention)
    placed = PlacedRun(loader, micro_batches(lanes, passes), engine, attention, eval_attention)
    log.info("\n".join(_summary(run, placed, group.world_size)))
    return placed


def _nodes(config: Config, group: Group) -> int:
    """The number of nodes. Where each is to be a replica, they must hold equal blocks of ranks."""
    nodes = group.ranks_by_node
    size = group.world_size // len(nodes)
    blocks = [list(range(first, first + size)) for first in range(0, group.world_size, size)]
    if config.train.replicas == "nodes" and nodes != blocks:
        raise UserError(
            f"train.replicas=nodes needs as many consecutive ranks on each node, but they have "
            f"{nodes}. Start the ranks that way, or give a number."
        )
    return len(nodes)


def _loader(run: ResolvedRun, lanes: range) -> Loader:
    resume = run.resume
    kind = run.components.loader or LaneLoader
    loader = kind(run.config, run.corpus, lanes, resume.loader_state(run.corpus))
    compatibility.check_loader_state(loader.state(resume.step + resume.text_skipped))
    return loader


def _summary(run: ResolvedRun, placed: PlacedRun, world_size: int) -> Iterator[str]:
    """The run's first lines."""
    config, engine = run.config, placed.engine
    lanes = config.train.batch_size
    yield f"Model: {count_parameters(config):,} parameters"
    for part in parts_of(run.corpus, lanes):
        name, corpus, own = part
        share = f", {len(own)} lane(s), {len(own) / lanes:.1%} of the batch" if name else ""
        tokens = f"{len(corpus.split('train')):,} {corpus.tokenizer.kind} tokens"
        yield f"Data:  {tokens} in {corpus.location}{share}"
        yield f"       The run makes {in_words(passes_over(part, config))} over them"
    is_even = world_size * engine.micro_batches * engine.micro_batch_size == lanes
    yield (
        f"Batch: {lanes} lanes of {config.train.tgt_len} tokens = "
        f"{world_size} rank(s) x {engine.micro_batches} micro-batch(es) x "
        f"{'' if is_even else 'up to '}{engine.micro_batch_size} lane(s)"
    )
    yield (
        f"Run:   {files.user_path(config.run.dir)}, {config.train.steps:,} steps on "
        f"{engine.device.type} with {engine.describe(placed.attention)}"
    )
    yield f"Update: {describe_update(engine)}"
    if engine.replicas > 1:
        yield (
            f"Replicas: {engine.replicas} of {world_size // engine.replicas} rank(s), which "
            f"exchange their changes every {config.train.sync_every:,} steps"
        )
    if resumed := run.resume.saved:
        yield f"Resuming from step {run.resume.step:,} ({resumed.folder})"
        if resumed.replicas not in (1, engine.replicas):
            yield f"It had {resumed.replicas} replicas, and goes on from the mean of their weights"
    if run.resume.skips:
        yield f"Passing over the text of {run.resume.skips:,} steps"


def _micro_batch_size(
    config: Config, place: Placement, capacity: float, resumed: SavedModel | None
) -> int:
    if config.train.micro_batch_size != "auto":
        return config.train.micro_batch_size
    largest = largest_micro_batch(config, place, capacity)
    if largest is None:
        log.warning(
            "Even one lane at a time may not fit in memory. If it does not, raise "
            "engine.zero_stage or set model.activation_checkpointing=true."
        )
        return 1
    # The same size rounds in the same way.
    if resumed and resumed.training["world_size"] in (None, place.world_size):
        return min(resumed.training["micro_batch_size"], largest)
    return largest


def should_compile(config: Config, group: Group) -> bool:
    """Whether the layers are compiled. Call it on all ranks."""
    if not config.wants_compilation(group.device.type == "cuda"):
        return False
    required = config.engine.compile is True
    if required and config.model.attention == "tiled":
        raise UserError("engine.compile=true does not go with model.attention=tiled. Use sdpa.")
    missing = group.first(_missing_to_compile(group.device))
    if missing and required:
        raise UserError(f"engine.compile=true needs {missing}. Install that, or set it to false.")
    if missing:
        log.warning(f"The layers run slower uncompiled. Compiling needs {missing}.")
    return not missing


def should_use_cuda_graphs(
    config: Config,
    device: torch.device,
    components: Components | None = None,
) -> bool:
    engine = config.engine
    if engine.cuda_graphs is False or not engine.can_use_cuda_graphs:
        return False
    given = components or Components()
    obstacles = {
        "a CPU": device.type != "cuda",
        "--deepspeed_config, whose timers a replay would skip": given.deepspeed_extras,
        "an optimizer of your own": given.optimizer or "optim.name" in config.own_code(),
    }
    obstacle = next((name for name, present in obstacles.items() if present), None)
    if obstacle and engine.cuda_graphs is True:
        raise UserError(f"engine.cuda_graphs=true does not go with {obstacle}. Set it to auto.")
    if obstacle and device.type == "cuda":
        log.warning(f"Steps run slower without CUDA graphs, which do not go with {obstacle}.")
    return obstacle is None


def _missing_to_compile(device: torch.device) -> str | None:
    if device.type == "cpu":
        found = any(map(shutil.which, (os.environ.get("CXX", "g++"), "clang++")))
        return None if found else "a C++ compiler"
    try:
        from triton.runtime import driver

        driver.active.get_current_target()  # builds a C module, as every kernel's launcher will
    except Exception as error:
        return f"Triton, with a C compiler and Python's headers ({one_line(error)})"
    return None


def training_attention(
    config: Config, group: Group, precision: str, lanes: int, previous: str | None = None
) -> str:
    """The attention implementation for training. Call it on all ranks."""
    requested = config.model.requested_attention
    if requested == "auto" and config.engine.compile is True and group.device.type == "cpu":
        return "sdpa"  # the tiled one's loops depend on its data
    on_gpu = group.device.type == "cuda"
    if requested == "auto" and previous == "sdpa" and on_gpu and config.run.deterministic:
        return previous  # the kernel would round differently
    return choose_attention(training_shape(config, DTYPES[precision], lanes), group, requested)


def _validation_attention(config: Config, group: Group, precision: str, attention: str) -> str:
    """Training's, if validation has its precision. The kernel has another variant for inference."""
    same_type = resolve_precision(config.eval.precision, group.device) == precision
    if not (config.eval.every and same_type):
        return "auto"
    return inference_attention(config, group) if attention == "triton" else attention
