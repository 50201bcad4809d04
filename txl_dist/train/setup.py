"""Everything that is decided, and can be refused, before training starts."""

import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from txl_dist import files
from txl_dist.attention.choose import choose_attention, training_shape
from txl_dist.checkpoint.format import WEIGHTS, SavedModel
from txl_dist.checkpoint.store import open_model
from txl_dist.cluster.background import in_background, wait_for_read
from txl_dist.cluster.group import Group, capacity_of
from txl_dist.config import Config, build_config, plugins
from txl_dist.console import log
from txl_dist.data.corpus import Corpus
from txl_dist.data.frequency import frequency_ranks
from txl_dist.data.lanes import even_passes, lanes_of_rank, micro_batches
from txl_dist.data.locate import absolute, open_data
from txl_dist.data.mixture import parts_of
from txl_dist.errors import UserError, one_line
from txl_dist.inference.capacity import check_fits
from txl_dist.inference.language_model import inference_attention
from txl_dist.model import TransformerXL
from txl_dist.model.counts import count_parameters
from txl_dist.model.ops import DTYPES, resolve_precision
from txl_dist.planning.memory import Placement, check_possible, largest_micro_batch, most_lanes
from txl_dist.train.checkpointing import compatibility
from txl_dist.train.checkpointing.resume import Resume, find_resume
from txl_dist.train.checkpointing.state import TrainState
from txl_dist.train.divergence import LossHistory, LossMonitor
from txl_dist.train.engines import create_engine
from txl_dist.train.engines.base import EngineSetup
from txl_dist.train.engines.deepspeed_config import deepspeed_config
from txl_dist.train.loader import LaneLoader, Loader
from txl_dist.train.optim.build import OptimizerBuilder
from txl_dist.train.optim.schedule import points_past_the_end, steps_in_update
from txl_dist.train.step import TrainStep
from txl_dist.train.task import Task


@dataclass(frozen=True)
class Components:
    """The parts of training that a user can replace. None is the default one."""

    task: Callable[[Config], Task] | None = None
    loader: Callable[..., Loader] | None = None
    optimizer: OptimizerBuilder | None = None
    deepspeed_extras: dict[str, Any] = field(default_factory=dict)
    trust_code: bool = False  # that the model at `run.init_from` names

    def __post_init__(self) -> None:
        if isinstance(self.task, Task) or isinstance(self.loader, Loader):
            raise UserError("task= and loader= take classes, and not instances.")

    def names(self) -> dict[str, str]:
        """The names of the replaced parts. A run can be resumed only with the same ones."""
        parts = {"task": self.task, "loader": self.loader, "optimizer": self.optimizer}
        functions = {key: getattr(part, "func", part) for key, part in parts.items() if part}
        return {key: getattr(f, "__name__", type(f).__name__) for key, f in functions.items()}


@dataclass(frozen=True)
class RunSetup:
    """What one start of a run has decided."""

    config: Config
    components: Components
    corpus: Corpus
    loader: Loader
    micro_batches: list[range]  # this rank's lanes
    engine: EngineSetup
    attention: str  # never "auto"
    eval_attention: str
    resume: Resume
    initial: SavedModel | None  # the model whose weights a new run starts from

    @property
    def first_step(self) -> int:
        """The steps done before this start."""
        return self.resume.step

    @property
    def last_step(self) -> int:
        train = self.config.train
        asked = min(train.steps, train.stop_at or train.steps)
        return steps_in_update(self.config.optim, asked, train.steps)[-1]

    @property
    def choices(self) -> dict[str, Any]:
        """What a checkpoint records of this start, for the next one."""
        return {
            "attention": self.attention,
            "dropout_by_lane": _dropout_by_lane(self.resume.saved),
            "components": self.components.names(),
            "rewind": self.resume.request,
        }

    def create_state(self, group: Group) -> TrainState:
        config = self.config
        torch.manual_seed(config.run.seed)
        weights = compatibility.starting_weights(self.initial, config) if self.initial else None
        if resumed := self.resume.saved:
            weights = resumed.tensors(WEIGHTS)
        ranks = self._token_ranks(group)
        model = TransformerXL(config.model.using(self.attention), weights, config.compress, ranks)
        engine = create_engine(model, self.engine, self.components.optimizer)
        if weights:  # ZeRO took its fp32 masters from weights already rounded to 16 bits
            engine.load_state(WEIGHTS, weights)
        task = (self.components.task or Task)(config)
        by_lane = _dropout_by_lane(resumed)
        train_step = TrainStep(engine, task, config, group, self.micro_batches, by_lane)
        monitor = LossMonitor(config, LossHistory())
        state = TrainState(engine, train_step, self.loader, monitor, self.resume.text_skipped)
        if resumed:
            with (
                group.sync_errors()
            ):  # after a skip or in a branch, the memory may be of other text
                has_other_text = resumed.corpus_fingerprint != self.corpus.fingerprint
                state.load(resumed, config, with_memory=not (self.resume.skips or has_other_text))
            if has_other_text:  # a harder text is no divergence
                monitor.history = LossHistory()
        return state

    def _token_ranks(self, group: Group) -> torch.Tensor | None:
        if source := self.resume.saved or self.initial:
            return source.token_ranks()
        parts = parts_of(self.corpus, self.config.train.batch_size)

        def count() -> Any:
            counting = in_background(lambda: frequency_ranks(parts, self.config.model.cutoffs))
            return wait_for_read(counting, "the text that orders the vocabulary")

        if not self.config.model.cutoffs or (ranks := group.run_on_rank0(count)) is None:
            return None
        log.info("The ids are not in order of frequency, so model.cutoffs go by their frequency.")
        return torch.from_numpy(ranks)

    def _describe_data(self) -> Iterator[str]:
        lanes = self.config.train.batch_size
        for name, corpus, own in parts_of(self.corpus, lanes):
            share = f", {len(own)} lane(s), {len(own) / lanes:.1%} of the batch" if name else ""
            tokens = f"{len(corpus.split('train')):,} {corpus.tokenizer.kind} tokens"
            yield f"Data:  {tokens} in {corpus.location}{share}\n"

    def summary(self, world_size: int) -> str:
        config = self.config
        engine = self.engine
        is_even = world_size * engine.micro_batches * engine.micro_batch_size == engine.batch_size
        text = (
            f"Model: {count_parameters(config):,} parameters\n"
            f"{''.join(self._describe_data())}"
            f"Batch: {config.train.batch_size} lanes of {config.train.tgt_len} tokens = "
            f"{world_size} rank(s) x {engine.micro_batches} micro-batch(es) x "
            f"{'' if is_even else 'up to '}{engine.micro_batch_size} lane(s)\n"
            f"Run:   {files.user_path(config.run.dir)}, {config.train.steps:,} steps on "
            f"{engine.device.type} with {engine.describe(self.attention)}"
        )
        if resumed := self.resume.saved:
            text += f"\nResuming from step {self.first_step:,} ({resumed.folder})"
        if self.resume.skips:
            text += f"\nPassing over the text of {self.resume.skips:,} steps"
        return text


def set_up_run(config: Config, group: Group, components: Components) -> RunSetup:
    """Checks and decides everything, without writing to the run folder. Call it on all ranks."""
    with group.sync_errors():
        lanes = lanes_of_rank(config.train.batch_size, group.rank, group.world_size)
        opening = in_background(lambda: _checked_corpus(config, group))
        corpus = wait_for_read(opening, f"the corpus on {group.names[group.rank]}")
        for part in parts_of(corpus, config.train.batch_size):
            part.corpus.expect_readers(min(len(lanes) * group.local_world_size, len(part.lanes)))

    resume = find_resume(config, group)
    resumed = resume.saved
    initial = None
    if config.run.init_from and not resumed:
        initial = open_model(config.run.init_from, group)
    with group.sync_errors():
        if initial:
            compatibility.check_vocabulary(initial, config, corpus)
        source = resumed or initial
        inherits_layer = "layer" not in config.model.model_fields_set
        if source and config.run.init_from and inherits_layer:
            source.import_layer(components.trust_code)
        config = _completed(config, corpus, source)
        _check_settings(config, components)
    own_view = (corpus.fingerprint, config.model, config.compress, config.train, config.optim)
    if len(set(group.gather(own_view))) > 1:
        raise UserError("The ranks see different configs or corpora. Give every node the same.")
    capacity = min(group.gather(capacity_of(group.device, group.local_world_size)))
    compiled = should_compile(config, group)

    with group.sync_errors():
        if resumed:
            compatibility.check_resume(
                resumed, config, corpus, components.names(), resume.is_branch_point
            )
        if initial:
            compatibility.check_shape(initial, config)
        loader = (components.loader or LaneLoader)(
            config, corpus, lanes, resume.loader_state(corpus)
        )
        compatibility.check_loader_state(loader.state(resume.step + resume.text_skipped))
        precision = resolve_precision(config.engine.precision, group.device)
        place = Placement(group.world_size, precision, group.device.type == "cuda")
        check_possible(config, place, capacity)
        if config.eval.every:
            check_fits(config.model, config.resolved_eval(), group.device)
    previous = resumed.training["attention"] if resumed else None
    attention = training_attention(config, group, precision, most_lanes(config, place), previous)
    with group.sync_errors():
        # Attention comes first, because its memory decides the size of a micro-batch.
        sized = config.model_copy(update={"model": config.model.using(attention)})
        at_most = _micro_batch_size(sized, place, capacity, resumed)
        engine = _engine_setup(config, group, precision, at_most, resumed, components, compiled)
        batches = micro_batches(lanes, engine.micro_batches)
        deepspeed_config(engine, group.world_size, count_parameters(config))  # refuses conflicts
    eval_attention = _validation_attention(config, group, precision, attention)
    setup = RunSetup(
        config, components, corpus, loader, batches, engine,
        attention, eval_attention, resume, initial,
    )  # fmt: skip
    log.info(setup.summary(group.world_size))
    return setup


def _check_settings(config: Config, components: Components) -> None:
    if config.eval.dynamic:
        raise UserError("eval.dynamic is for `txl eval`. Validation in training never learns.")
    if components.deepspeed_extras and config.engine.name != "deepspeed":
        raise UserError(
            f"--deepspeed_config conflicts with engine.name={config.engine.name}. To drop the one "
            "that a run has stored, give a file that holds {}."
        )
    if components.optimizer and config.optim.name not in ("adam", "adamw"):
        raise UserError(f"optimizer= conflicts with optim.name={config.optim.name}. Give one.")
    for key, name in config.own_code().items():
        plugins.resolve(key, name)
    for point in points_past_the_end(config.optim, config.train.steps):
        log.warning(f"With train.steps={config.train.steps}, {point}")


def _checked_corpus(config: Config, group: Group) -> Corpus:
    """Opens the corpus, and looks now for what would fail later. The ranks share the work."""
    corpus = open_data(config.data, config.train.batch_size)
    len(corpus.tokenizer)  # reads the vocabulary
    for _, part, _ in parts_of(corpus, config.train.batch_size):
        part.check_sizes("train", share=slice(group.rank, None, group.world_size))
        if config.eval.every and "valid" in part.manifest["splits"]:
            part.split("valid").check()
    return corpus


def _completed(config: Config, corpus: Corpus, source: SavedModel | None) -> Config:
    """Adds what the data decides and, in fine-tuning, the model's shape where none is set."""
    values = config.flat()
    if source and config.run.init_from:
        values = compatibility.with_shape_of(source, config)
    declared = config.model.vocab_size
    actual = len(corpus.tokenizer)
    if declared not in (None, actual):
        log.warning(f"model.vocab_size is {declared:,}, but the data has {actual:,}: using that.")
    parts = parts_of(corpus, config.train.batch_size)
    lacking = [part.corpus for part in parts if "valid" not in part.corpus.manifest["splits"]]
    if lacking and config.eval.every:
        if len(lacking) < len(parts):
            lacking[0].split("valid")  # refuses
        log.warning(f"{lacking[0].location} has no valid split, so the run is not validated.")
        values["eval.every"] = 0
    mix = config.data.mix and {absolute(path): weight for path, weight in config.data.mix.items()}
    if mix and len(mix) < len(config.data.paths):
        raise UserError("data.mix names one corpus twice.")
    path = None if mix else absolute(config.data.paths[0])
    return build_config(values | {"model.vocab_size": actual, "data.path": path, "data.mix": mix})


def _dropout_by_lane(resumed: SavedModel | None) -> bool:
    """False for a run that began with masks from torch's generator, so that it keeps its curve."""
    if resumed is None or not resumed.config.model.has_dropout:
        return True
    return resumed.training.get("dropout_by_lane", False)


def _engine_setup(
    config: Config,
    group: Group,
    precision: str,
    most_lanes_in_a_pass: int,
    resumed: SavedModel | None,
    components: Components,
    compiled: bool,
) -> EngineSetup:
    passes, size = even_passes(config.train.batch_size, group.world_size, most_lanes_in_a_pass)
    return EngineSetup(
        config.engine,
        config.optim,
        group.device,
        precision,
        micro_batch_size=size,
        micro_batches=passes,
        batch_size=config.train.batch_size,
        deepspeed_extras=components.deepspeed_extras,
        compile=compiled,
        layer_norms=config.log.layer_norms,
        cuda_graphs=should_use_cuda_graphs(
            config, group.device, components, _dropout_by_lane(resumed)
        ),
    )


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
    # The same size rounds in the same way, and masks from torch's generator depend on it.
    saved = resumed.training if resumed else {}
    same_ranks = saved.get("world_size", place.world_size) == place.world_size
    if saved and (same_ranks or not _dropout_by_lane(resumed)):
        return min(saved["micro_batch_size"], largest)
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
    dropout_by_lane: bool = True,
) -> bool:
    engine = config.engine
    if engine.cuda_graphs is False or not engine.can_use_cuda_graphs:
        return False
    given = components or Components()
    obstacles = {
        "a CPU": device.type != "cuda",
        "--deepspeed_config, whose timers a replay would skip": given.deepspeed_extras,
        "an optimizer of your own": given.optimizer or "optim.name" in config.own_code(),
        "this run, whose checkpoint draws dropout from torch's generator": not dropout_by_lane,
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
    requested = config.model.attention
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
