"""The config of a start of training: the run's own, if it has begun, with what the user changes.

A key counts as changed if the command gives it, or if a file of the user's gives it another value
than at the run's last start. A preset changes nothing in a run that has begun.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from txl_dist import files
from txl_dist.config.load import (
    ACT_ONCE,
    BUDGETS,
    Layers,
    build_config,
    laid_over,
    parse_overrides,
    read_keys,
    read_layers,
    values_set_in,
)
from txl_dist.config.record import (
    DEEPSPEED_CONFIG,
    RUN_CONFIG,
    Origin,
    RunRecord,
    checkpoint_folders,
    is_run_folder,
)
from txl_dist.config.schema import Config
from txl_dist.errors import UserError
from txl_dist.urls import hide, is_url, without_credentials


class Request(NamedTuple):
    """What a start of training is asked to do."""

    config: Config
    origin: Origin
    deepspeed_config: dict[str, Any]
    kept: tuple[str, ...] = ()  # the keys in which the run differs from the preset or file
    command: tuple[str, ...] = ()  # for the record


def request_run(
    source: str | Path | Config | None,
    overrides: Iterable[str],
    deepspeed_config: dict[str, Any] | None = None,
    trust_code: bool = False,
) -> Request:
    """Resolves the arguments of `txl train`. Without `deepspeed_config`, a run keeps its own."""
    changes = parse_overrides(overrides)
    layers = _layers_of(source) if isinstance(source, Config) else read_layers(source, changes)
    asked = laid_over(layers.values, changes)
    folder = files.output_path(build_config({"run.dir": asked["run.dir"]}).run.dir)
    own_keys = layers.keys_from("file")
    if not (layers.run_folder and layers.run_folder.resolve() == folder.resolve()):
        own_keys |= layers.keys_from("stored")  # another run's config is a file like any other
    own = {key: _public(layers.values[key]) for key in own_keys}
    has_begun = is_run_folder(folder) and bool(checkpoint_folders(folder))
    if deepspeed_config is None:
        deepspeed_config = _stored_deepspeed_config(folder if has_begun else layers.run_folder)
    if not has_begun:
        is_unknown = layers.run_folder or isinstance(source, Config)
        origin = Origin(preset=None if is_unknown else layers.preset or "", values=own)
        return Request(layers.checked(asked, changes, trust_code), origin, deepspeed_config)

    earlier = RunRecord.read(folder).origin
    if source is not None and layers.preset and earlier.preset not in (None, layers.preset):
        began = f"the preset {earlier.preset}" if earlier.preset else "a config without a preset"
        raise UserError(
            f"{folder} began from {began}, and not from {layers.preset}. To resume it, run "
            f"`txl train {folder}`. For a new run, choose another run.dir."
        )
    inherited = _stored_values(folder)
    edited = {
        key: value
        for key, value in layers.values.items()
        if key in ACT_ONCE or (key in own and (key, own[key]) not in earlier.values.items())
    }
    if earlier == Origin():  # an earlier release's run: no edit is certain enough to delete for
        edited.pop("checkpoint.keep", None)
    for key in ("data.path", "data.mix"):
        if _has_moved(key, inherited.get(key), layers.values.get(key)):
            edited[key] = layers.values[key]
    if edited.get("data.mix"):  # a stored config may have both
        edited.pop("data.path", None)
    values = laid_over(laid_over(inherited, edited), changes) | {"run.dir": asked["run.dir"]}
    # Code that only the folder names is not the user's word.
    not_asked = {key: "stored" for key in values if values[key] != asked.get(key)}
    layers = layers._replace(kinds=layers.kinds | not_asked, path=folder)
    config = layers.checked(values, changes, trust_code)
    origin = Origin(preset=earlier.preset, values=earlier.values | own)
    kept = () if source is None else _differences(config, asked)
    return Request(config, origin, deepspeed_config, kept)


def read_deepspeed_config(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(settings, dict):
        raise UserError(f"{path} must hold one JSON object of DeepSpeed settings.")
    return settings


def _stored_deepspeed_config(run_folder: Path | None) -> dict[str, Any]:
    if run_folder and (path := run_folder / DEEPSPEED_CONFIG).is_file():
        return read_deepspeed_config(path)
    return {}


def _layers_of(config: Config) -> Layers:
    """A `Config` counts as a file that holds the keys which were set in it."""
    values = values_set_in(config) | {"run.dir": config.run.dir}
    return Layers(values, dict.fromkeys(values, "file"), Path())


def _stored_values(folder: Path) -> dict[str, Any]:
    configs = (own / RUN_CONFIG for own in (folder, *checkpoint_folders(folder)))
    stored = next((read_keys(path) for path in configs if path.is_file()), {})
    return {key: value for key, value in stored.items() if key not in ACT_ONCE}


def _has_moved(key: str, stored: Any, named: Any) -> bool:
    """Whether corpora that relative paths name have moved along with the working directory."""
    if not (stored and named):
        return False
    old, new = (build_config({key: value}).data.paths for value in (stored, named))
    is_gone = any(path.startswith("/") and not Path(path).exists() for path in old)
    return is_gone and all(is_url(path) or Path(path).exists() for path in new)


def _differences(config: Config, asked: dict[str, Any]) -> tuple[str, ...]:
    """As `key=value`, where a new run from the same command would have another value."""
    try:
        fresh = build_config(asked).flat()
    except UserError:  # it goes only with the keys that the run has
        return ()
    completed = ["data.path", "data.mix", "model.vocab_size"]  # each start writes them out in full
    if fresh["train.tokens"] or fresh["train.epochs"]:  # which the run has stored as steps
        completed += BUDGETS
    now = config.flat().items()
    return tuple(f"{k}={v}" for k, v in now if v != fresh[k] and k not in completed)


def _public(value: Any) -> Any:
    if isinstance(value, dict):
        return {_public(key): item for key, item in value.items()}
    if isinstance(value, str):
        hide(value)
        return without_credentials(value)
    return value
