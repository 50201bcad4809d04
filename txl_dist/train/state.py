"""All that a run needs to go on, and its way into and out of a checkpoint."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass

import torch

from txl_dist.checkpoint import format as stored
from txl_dist.checkpoint.store import CheckpointStore
from txl_dist.cluster.group import Group
from txl_dist.files import Seal
from txl_dist.model import TransformerXL
from txl_dist.model.counts import parameter_shapes
from txl_dist.train.average import WeightAverage
from txl_dist.train.engines import create_engine
from txl_dist.train.engines.base import Engine
from txl_dist.train.engines.guard import Counters
from txl_dist.train.plan import RunPlan
from txl_dist.train.schedule import is_averaging
from txl_dist.train.step import TrainStep


@dataclass
class TrainState:
    """The data position, the rate and the dropout masks all follow from `step`."""

    step: int
    engine: Engine
    train_step: TrainStep  # holds the lanes' memory
    average: WeightAverage
    valid_loss: float | None = None  # if this very step has been validated


def load_state(plan: RunPlan, group: Group) -> TrainState:
    config, average = plan.config, WeightAverage()
    torch.manual_seed(config.run.seed)
    weights = plan.initial.weights() if plan.initial else None
    if plan.resumed:
        weights = plan.resumed.tensors(stored.WEIGHTS)
    engine = create_engine(
        TransformerXL(config.model.using(plan.attention), weights, config.compress), plan.setup
    )
    if weights:  # ZeRO took its fp32 masters from weights already rounded to 16 bits
        engine.restore(stored.WEIGHTS, weights)

    mem_len = config.train.mem_len
    if plan.resumed:
        for moment in stored.MOMENTS:
            engine.restore(moment, plan.resumed.tensors(moment))
        engine.restore_counters(Counters(**plan.resumed.training["engine"]))
        if is_averaging(config.optim, plan.first_step):
            count = plan.resumed.training["averaged_steps"]
            average = WeightAverage(plan.resumed.tensors(stored.AVERAGE), count)
        memories = [
            old.resized(mem_len, config.compress.cmem_len)
            for old in plan.resumed.memories(plan.micro_batches)
        ]
    else:
        memories = [engine.model.empty_memory(len(lanes), mem_len) for lanes in plan.micro_batches]
    dtype = next(engine.model.parameters()).dtype
    train_step = TrainStep(
        engine,
        config,
        group,
        plan.micro_batches,
        [memory.to(plan.setup.device, dtype) for memory in memories],
        _saved_tail_rows(plan),
        plan.dropout_by_lane,
    )
    return TrainState(plan.first_step, engine, train_step, average)


def _saved_tail_rows(plan: RunPlan) -> list[int] | None:
    """Other shapes would round differently, so a restart needs the same ones."""
    saved = plan.resumed
    if saved is None or saved.training["micro_batch_size"] != plan.setup.micro_batch_size:
        return None
    same_length = saved.config.train.tgt_len == plan.config.train.tgt_len
    return saved.training.get("tail_rows") if same_length else None


def save_state(state: TrainState, plan: RunPlan, group: Group) -> None:
    """Tensors are gathered one at a time, and each is written by one rank."""
    store, valid_loss = CheckpointStore(plan.folder), state.valid_loss
    writer_of = _share_out(parameter_shapes(plan.config), group.size)
    training = {
        "step": state.step,
        "corpus_fingerprint": plan.corpus.fingerprint,
        "first_lane_offset": plan.lanes.offset(0, state.step),
        "micro_batch_size": plan.setup.micro_batch_size,
        "tail_rows": state.train_step.tail_rows,
        "dropout_by_lane": plan.dropout_by_lane,
        "attention": plan.attention,
        "valid_loss": valid_loss if valid_loss is not None and math.isfinite(valid_loss) else None,
        "valid_settings": plan.config.resolved_eval().scoring(),
        "averaged_steps": state.average.count,
        "engine": asdict(state.engine.counters),
    }
    with store.create(state.step, group) as folder:
        seals: dict[str, Seal] = {}
        for kind in (stored.WEIGHTS, *stored.MOMENTS, stored.AVERAGE, stored.MEMORY):
            writer = stored.TensorWriter(folder, kind, group.rank)
            if kind == stored.MEMORY:
                for lanes, memory in zip(
                    plan.micro_batches, state.train_step.memories, strict=True
                ):
                    stored.write_memory(writer, lanes, memory)
            else:
                is_mean = kind == stored.AVERAGE
                tensors = state.average.weights if is_mean else state.engine.tensors(kind)
                for name, tensor in tensors.items():
                    if writer_of[name] == group.rank:
                        writer.add(name, tensor)
            with group.together():
                seals |= writer.finish()
        seals = {name: seal for own in group.gather(seals) for name, seal in own.items()}
        tokenizer = plan.corpus.tokenizer
        group.on_leader(lambda: stored.describe(folder, plan.config, tokenizer, seals, training))


def _share_out(shapes: Mapping[str, torch.Size], ranks: int) -> dict[str, int]:
    """Gives each tensor, largest first, to the rank that has least."""
    loads, writer_of = [0] * ranks, {}
    for name in sorted(shapes, key=lambda name: -shapes[name].numel()):
        writer_of[name] = loads.index(min(loads))
        loads[writer_of[name]] += shapes[name].numel()
    return writer_of
