"""Decides whether saved state suits a config and a corpus."""

import json
from collections import ChainMap
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from txl_dist.checkpoint.format import SavedModel
from txl_dist.checkpoint.run_dir import trace_name
from txl_dist.config import Config
from txl_dist.config.schedule import last_held_step, learning_rate, steps_in_update
from txl_dist.console import log
from txl_dist.data.corpus import Corpus
from txl_dist.data.tokenizers.pretrained import Conventions
from txl_dist.errors import UserError
from txl_dist.files import user_path
from txl_dist.model.compression import initial_weights
from txl_dist.model.counts import parameter_shapes

# The trainer's own keys in a manifest's `training`.
TRAINING_KEYS = {"step", "engine", "micro_batch_size", "tail_rows", "averaged_steps", "attention"}
TRAINING_KEYS |= {"components", "corpus_fingerprint"}
TRAINING_KEYS |= {"valid_loss", "valid_settings"}
TRAINING_KEYS |= {"world_size", "text_skipped", "rewind", "loss_history", "replicas"}
# Keys that say where a run is, or how one start of it goes, and not what it trains.
_INCIDENTAL = {"run.dir", "run.timeout_s", "run.resume_from", "run.skip_steps", "train.stop_at"}
_INCIDENTAL |= {
    "run.init_from",
    "run.branch_from",
    "data.path",
    "data.mix",
    "data.cache_dir",
    "data.cache_gib",
}
_INCIDENTAL |= {"log.profile_at", "checkpoint.every_minutes", "checkpoint.every_s"}
_VIEW = {"sink_len", "sliding_window", "context_len"}
_DROPOUT = {"dropout", "dropatt", "dropout_in", "dropout_out", "dropword", "variational_dropout"}


def check_resume(
    saved: SavedModel,
    config: Config,
    corpus: Corpus,
    components: dict[str, str],
    is_branch_point: bool = False,
) -> None:
    """Refuses what would be meaningless or without effect, and reports other changes.

    A branch is a new run, so it may read other text of the same vocabulary.
    """
    fixed = _changes(saved.config.shape(), config.shape())
    of_lanes = {key: config.flat()[key] for key in ("train.batch_size", "model.sink_len")}
    fixed += _changes(saved.config.flat(), of_lanes)
    if is_branch_point:
        if saved.tokenizer.fingerprint != corpus.tokenizer.fingerprint:
            fixed.append("the text has another vocabulary")
    elif saved.corpus_fingerprint != corpus.fingerprint:
        changed = f"the corpus at {config.data.path} is not the one that it was trained on"
        fixed.append(
            "data.mix has other corpora or lanes than before" if config.data.mix else changed
        )
    defaults = dict.fromkeys(("task", "loader", "optimizer"), "the default")
    fixed += _changes(defaults | saved.training["components"], defaults | components)
    optimizers = (saved.config.optim.name, config.optim.name)
    if not set(optimizers) <= {"adam", "adamw"}:  # which have the same state
        fixed += _changes(*({"optim.name": name} for name in optimizers))
    began = saved.config.run.init_from
    named = config.run.init_from
    if named and not (began and user_path(began).resolve() == user_path(named).resolve()):
        fixed.append(f"it started from {began or 'random weights'}, not run.init_from={named}")
    if config.train.steps < (step := saved.training["step"]):
        fixed.append(f"it is past train.steps={config.train.steps}, at step {step}")
    if saved.replicas > 1 and config.train.steps == step < saved.config.train.steps:
        fixed.append(f"train.steps={step} leaves its replicas no step in which to merge")
    fixed += _without_effect(saved.config, config, step, is_branch_point)
    if fixed and is_branch_point:
        raise UserError(
            f"No branch can start from {config.run.branch_from}: {'; '.join(fixed)}. Undo that, or "
            "use run.init_from, which takes only the weights."
        )
    if fixed:
        raise UserError(
            f"{config.run.dir} cannot be resumed: {'; '.join(fixed)}. Undo that, or choose "
            "another run.dir (run.init_from starts a new run from these weights)."
        )
    essential = {key: value for key, value in config.flat().items() if key not in _INCIDENTAL}
    differences = _changes(saved.config.flat(), essential)
    if differences and step == config.train.steps == saved.config.train.steps:
        raise UserError(
            f"{config.run.dir} holds a finished run with another config, so nothing was trained: "
            f"{'; '.join(differences)}. Choose another run.dir, or raise train.steps."
        )
    for change in _changes(saved.config.public().flat(), config.public().flat()):
        log.info(f"Changed since the checkpoint: {change}")
    for key, name in config.own_code().items():
        saved.check_version(key, name)
    if config.train.steps > max(step, saved.config.train.steps):
        _warn_of_a_higher_rate(saved.config, config, step)


def _without_effect(before: Config, config: Config, step: int, is_new_run: bool) -> list[str]:
    """The changes that come too late at this step."""
    keys = [] if is_new_run else ["model.init_std", "model.proj_init_std", "model.zero_init"]
    if config.optim.warmup_steps <= step and not is_new_run:
        keys.append("optim.warmup_from")
    if (config.optim.average_after or step) < step:
        keys.append("optim.average_after")
    has_trace = (user_path(config.run.dir) / trace_name(config.log.profile_at)).exists()
    if (config.log.profile_at or step + 1) <= step and not has_trace:
        keys.append("log.profile_at")
    old, new = before.flat(), config.flat()
    changes = _changes(old, {key: new[key] for key in keys})
    return [f"{change}, which has no effect after step {step}" for change in changes]


def _warn_of_a_higher_rate(before: Config, config: Config, step: int) -> None:
    old = learning_rate(before.optim, step, before.train.steps)
    if learning_rate(config.optim, step, config.train.steps) > 1.1 * old:
        new = learning_rate(config.optim, step + 1, config.train.steps)
        held = last_held_step(before.optim, before.train.steps)
        advice = "With optim.schedule=wsd, a run can be extended without that."
        if held and held > 0:
            saved = steps_in_update(before.optim, held, before.train.steps)[-1]
            advice = f"run.resume_from={saved} would go on from before the decay, and avoid that."
        log.warning(
            f"The longer schedule lifts the learning rate from {old:.2g} to {new:.2g} in one step. "
            + advice
        )


def check_loader_state(state: Mapping[str, Any]) -> None:
    """Refuses now what would otherwise fail the first save, or be lost in it."""
    try:
        json.dumps(state)
    except TypeError as error:
        raise UserError(f"The loader's state must be JSON: {error}.") from None
    if taken := sorted(state.keys() & TRAINING_KEYS):
        raise UserError(f"The loader's state has the key {taken[0]!r}, which is taken. Rename it.")


def check_vocabulary(saved: SavedModel, config: Config, corpus: Corpus) -> None:
    source = config.run.init_from
    own, theirs = saved.tokenizer, corpus.tokenizer
    has_other_conventions = own.conventions not in (Conventions(), theirs.conventions)
    if own.fingerprint != theirs.fingerprint or has_other_conventions:
        what = (
            "vocabularies"
            if own.fingerprint != theirs.fingerprint
            else "special tokens or chat templates"
        )
        raise UserError(
            f"The model at {source} and the corpus at {config.data.paths[0]} have different "
            f"{what}. Prepare the text with: txl prepare ... --vocab {source}"
        )


def with_shape_of(saved: SavedModel, config: Config) -> dict[str, Any]:
    """The config's values, with the saved model's shape and dropout wherever it sets none."""
    values = config.flat()
    theirs = saved.config.flat()
    inherited = {
        "model": {*saved.config.model.shape(), *_DROPOUT, *_VIEW},
        "compress": {*vars(config.compress)},
    }
    if "dropout" in config.model.model_fields_set:  # which these would replace
        inherited["model"] -= {"dropout_in", "dropout_out"}
    for name, keys in inherited.items():
        unset = keys - getattr(config, name).model_fields_set
        values |= {f"{name}.{key}": theirs[f"{name}.{key}"] for key in unset}
    return values


def check_shape(saved: SavedModel, config: Config) -> None:
    """Refuses any change of shape but compressive memory for a model that has none."""
    shape = config.shape()
    if not saved.config.compress.cmem_len:
        del shape["compress"]
    if changes := _changes(saved.config.shape(), shape):
        raise UserError(
            f"The model at {config.run.init_from} has another shape: {'; '.join(changes)}. "
            "Leave those keys as the model has them."
        )


def starting_weights(saved: SavedModel, config: Config) -> Mapping[str, Tensor]:
    """For fine-tuning: the saved weights, and any that compressive memory adds."""
    loaded = saved.weights()
    shapes = {name: shape for name, shape in parameter_shapes(config).items() if name not in loaded}
    new = {name: initial_weights(name, shape) for name, shape in shapes.items()}
    text = f"Loaded all {len(loaded):,} tensors of {saved.folder}. New: "
    if new:
        count = sum(shape.numel() for shape in shapes.values())
        text += (
            f"{len(new):,} under compressors ({count:,} parameters), which start as mean pooling."
        )
    log.info(text if new else text + "none.")
    return ChainMap(new, loaded)  # type: ignore[arg-type]


def _changes(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [f"{key} was {before[key]}, now {now[key]}" for key in now if before[key] != now[key]]
