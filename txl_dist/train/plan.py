"""Everything that is decided, and can be refused, before training starts."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from txl_dist import console, files
from txl_dist.checkpoint.format import SavedModel
from txl_dist.checkpoint.store import CheckpointStore, open_model
from txl_dist.cluster.group import Group
from txl_dist.config import Config, build_config
from txl_dist.data.corpus import Corpus
from txl_dist.data.lanes import Lanes, derive_seed, lanes_of_rank, micro_batches
from txl_dist.data.locate import absolute, open_corpus
from txl_dist.errors import UserError
from txl_dist.model.counts import count_parameters
from txl_dist.model.precision import resolve_precision
from txl_dist.planning.memory import Placement, capacity_of, largest_micro_batch
from txl_dist.train import compatibility
from txl_dist.train.engines.base import EngineSetup
from txl_dist.train.engines.deepspeed_config import deepspeed_config
from txl_dist.train.fast_paths import should_compile, should_use_cuda_graphs, training_attention
from txl_dist.train.schedule import steps_in_update


@dataclass(frozen=True)
class RunPlan:
    config: Config
    corpus: Corpus
    lanes: Lanes
    micro_batches: list[range]  # this rank's lanes
    setup: EngineSetup
    attention: str  # never "auto"
    eval_attention: str
    resumed: SavedModel | None  # the checkpoint that this start continues
    initial: SavedModel | None  # or the model whose weights a new run starts from

    @property
    def folder(self) -> Path:
        return run_folder(self.config)

    @property
    def first_step(self) -> int:
        """The steps done before this start."""
        return self.resumed.training["step"] if self.resumed else 0

    @property
    def last_step(self) -> int:
        train = self.config.train
        return self.update_of(min(train.steps, train.stop_at or train.steps))[-1]

    def update_of(self, step: int) -> range:
        return steps_in_update(self.config.optim, step, self.config.train.steps)

    def is_between_updates(self, steps_done: int) -> bool:
        """Whether no gradients are waiting for a later step's update."""
        return steps_done in (self.first_step, self.update_of(steps_done)[-1])

    @property
    def dropout_by_lane(self) -> bool:
        return _dropout_by_lane(self.resumed)

    def describe(self, ranks: int) -> str:
        train, engine, setup = self.config.train, self.config.engine, self.setup
        return (
            f"Model: {count_parameters(self.config):,} parameters\n"
            f"Data:  {self.lanes.tokens:,} {self.corpus.tokenizer.kind} tokens in "
            f"{self.corpus.location}\n"
            f"Batch: {train.batch_size} lanes of {train.tgt_len} tokens = {ranks} rank(s) x "
            f"{setup.micro_batches} micro-batch(es) x {setup.micro_batch_size} lane(s)\n"
            f"Run:   {self.folder}, {train.steps:,} steps on {setup.device.type} with "
            f"{engine.name}, ZeRO {engine.zero_stage}, {setup.precision}, "
            f"{self.attention} attention{', compiled' * setup.compile}"
            f"{', CUDA graphs' * setup.cuda_graphs}"
        )


def run_folder(config: Config) -> Path:
    return files.user_path(config.run.dir)


def plan_run(config: Config, group: Group, deepspeed_extras: dict[str, Any]) -> RunPlan:
    """Writes nothing to the run folder. Every rank gets the same errors."""
    with group.together():
        own_lanes = lanes_of_rank(config.train.batch_size, group.rank, group.size)
        corpus = open_corpus(config.data)
        corpus.expect_readers(len(own_lanes) * group.ranks_on_host)

    resumed = CheckpointStore(run_folder(config)).newest_sound(group)
    initial = None
    if config.run.init_from and not resumed:
        initial = open_model(config.run.init_from, group)
    with group.together():
        if initial:
            compatibility.check_vocabulary(initial, config, corpus)
        config = _completed(config, corpus, resumed or initial)
    own_view = (corpus.fingerprint, config.model, config.compress, config.train, config.optim)
    if len(set(group.gather(own_view))) > 1:
        raise UserError("The ranks see different configs or corpora. Give every node the same.")
    capacity = min(group.gather(capacity_of(group.device, group.ranks_on_host)))
    compiled = should_compile(config, group)

    with group.together():
        if resumed:
            compatibility.check_resume(resumed, config, corpus)
        if initial:
            compatibility.check_shape(initial, config)
        lanes = _lanes(config, corpus, resumed)
        setup = _engine_setup(config, group, capacity, resumed, deepspeed_extras, compiled)
        batches = micro_batches(own_lanes, setup.micro_batch_size)
        deepspeed_config(setup, group.size, count_parameters(config))  # refuses conflicts
    precision, previous = setup.precision, resumed.training["attention"] if resumed else None
    attention = training_attention(config, group, precision, setup.micro_batch_size, previous)
    same_type = resolve_precision(config.eval.precision, group.device) == precision
    eval_attention = attention if same_type else "auto"
    return RunPlan(
        config, corpus, lanes, batches, setup, attention, eval_attention, resumed, initial
    )


def _completed(config: Config, corpus: Corpus, source: SavedModel | None) -> Config:
    """Adds what the data decides and, in fine-tuning, the model's shape where none is set."""
    assert config.data.path is not None
    values = config.flat()
    if source and config.run.init_from:
        values = compatibility.with_shape_of(source, config)
    declared, actual = config.model.vocab_size, len(corpus.tokenizer)
    if declared not in (None, actual):
        console.warn(f"model.vocab_size is {declared:,}, but the data has {actual:,}: using that.")
    if config.eval.every:
        corpus.split("valid")
    return build_config(
        values | {"model.vocab_size": actual, "data.path": absolute(config.data.path)}
    )


def _lanes(config: Config, corpus: Corpus, resumed: SavedModel | None) -> Lanes:
    train = config.train
    shift = derive_seed("lanes", config.run.seed)
    lanes = Lanes(len(corpus.split("train")), train.batch_size, train.tgt_len, shift)
    if resumed is None:
        return lanes
    # Even with another seed or tgt_len, each lane must go on from where its memory ends.
    offset, step = resumed.training["first_lane_offset"], resumed.training["step"]
    return replace(lanes, shift=offset - step * train.tgt_len)


def _dropout_by_lane(resumed: SavedModel | None) -> bool:
    """A run that began with masks from torch's generator keeps them, and so keeps its curve."""
    if resumed is None or not resumed.config.model.has_dropout:
        return True
    return resumed.training.get("dropout_by_lane", False)


def _engine_setup(
    config: Config,
    group: Group,
    capacity: float,
    resumed: SavedModel | None,
    deepspeed_extras: dict[str, Any],
    compiled: bool,
) -> EngineSetup:
    if deepspeed_extras and config.engine.name != "deepspeed":
        raise UserError(f"--deepspeed_config conflicts with engine.name={config.engine.name}.")
    precision = resolve_precision(config.engine.precision, group.device)
    place = Placement(group.size, precision, group.device.type == "cuda")
    size = _micro_batch_size(config, place, capacity, resumed)
    return EngineSetup(
        config.engine,
        config.optim,
        group.device,
        precision,
        micro_batch_size=size,
        micro_batches=config.train.batch_size // group.size // size,
        deepspeed_extras=deepspeed_extras,
        compile=compiled,
        half_loss=config.train.half_loss,
        cuda_graphs=should_use_cuda_graphs(
            config, group.device, deepspeed_extras, _dropout_by_lane(resumed)
        ),
    )


def _micro_batch_size(
    config: Config, place: Placement, capacity: float, resumed: SavedModel | None
) -> int:
    if config.train.micro_batch_size != "auto":
        return config.train.micro_batch_size
    largest = largest_micro_batch(config, place, capacity)
    if largest is None:
        console.warn(
            "Even one lane at a time may not fit in memory. If it does not, raise "
            "engine.zero_stage or set model.activation_checkpointing=true."
        )
        return 1
    # The same size rounds in the same way, so a resumed run keeps it where it can.
    before = resumed.training["micro_batch_size"] if resumed else largest
    still_works = before <= largest and config.train.batch_size // place.ranks % before == 0
    return before if still_works else largest
