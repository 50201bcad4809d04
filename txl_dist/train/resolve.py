"""The first step of set-up: the corpus, the checkpoint, and the config that suits both."""

from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

from txl_dist.checkpoint import compatibility
from txl_dist.checkpoint.format import SavedModel
from txl_dist.checkpoint.resume import Resume, find_resume
from txl_dist.checkpoint.store import open_model
from txl_dist.cluster.background import in_background, wait_for_read
from txl_dist.cluster.group import Group
from txl_dist.config import Config, build_config, plugins
from txl_dist.config.schedule import StepRange, points_past_the_end, steps_in_update
from txl_dist.console import log
from txl_dist.data.corpus import Corpus
from txl_dist.data.lanes import lanes_of_rank
from txl_dist.data.locate import absolute, open_data
from txl_dist.data.mixture import parts_of
from txl_dist.errors import UserError, needing_extra
from txl_dist.planning.budget import in_steps, overfitting_warnings
from txl_dist.train.loader import Loader
from txl_dist.train.optim.build import OptimizerBuilder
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
class ResolvedRun:
    """What one start of a run will train. None of it depends on the hardware."""

    config: Config
    components: Components
    corpus: Corpus
    resume: Resume
    initial: SavedModel | None  # the model whose weights a new run starts from

    @property
    def steps(self) -> StepRange:
        train, optim = self.config.train, self.config.optim
        asked = min(train.steps, train.stop_at or train.steps)
        last = steps_in_update(optim, asked, train.steps)[-1]
        return StepRange(self.resume.step, last, train.steps, optim)


def resolve_run(config: Config, components: Components, group: Group) -> ResolvedRun:
    """Call it on all ranks. It writes nothing to the run folder."""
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
        has_budget = config.train.tokens or config.train.epochs
        if has_budget and resumed and resumed.config.train.tgt_len != config.train.tgt_len:
            raise UserError(
                "train.tokens and train.epochs need steps of one size, but train.tgt_len was "
                f"{resumed.config.train.tgt_len}. Undo that, or give train.steps."
            )
        config = in_steps(_completed(config, corpus, source), corpus)
        _check_settings(config, components)
        for warning in overfitting_warnings(config, corpus):
            log.warning(warning)
    own_view = (corpus.fingerprint, config.model, config.compress, config.train, config.optim)
    if len(set(group.gather(own_view))) > 1:
        raise UserError("The ranks see different configs or corpora. Give every node the same.")

    with group.sync_errors():
        if resumed:
            names = components.names()
            compatibility.check_resume(resumed, config, corpus, names, resume.is_branch_point)
        if initial:
            compatibility.check_shape(initial, config)
    return ResolvedRun(config, components, corpus, resume, initial)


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
    for tracker in config.log.trackers:
        with needing_extra(tracker):
            if find_spec(tracker) is None:  # importing it here would take every rank seconds
                raise ModuleNotFoundError(f"log.trackers needs {tracker}")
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
