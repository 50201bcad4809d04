"""From a preset or YAML file, and `key=value` overrides, to a checked `Config`."""

import difflib
import re
from collections.abc import Container, Iterable, Mapping
from fractions import Fraction
from pathlib import Path
from types import NoneType
from typing import Any, NamedTuple, get_args, get_origin

import yaml
from pydantic import ValidationError

from txl_dist import files
from txl_dist.config.plugins import refuse_untrusted
from txl_dist.config.record import CHECKPOINTS, RUN_CONFIG, is_run_folder
from txl_dist.config.schema import Config
from txl_dist.errors import UserError, did_you_mean
from txl_dist.urls import hide, is_url

DEFAULT_PRESET = "demo"
# Keys that apply to one start of a run, and that no later one inherits.
ACT_ONCE = ("train.stop_at", "run.resume_from", "run.skip_steps", "log.profile_at")
BUDGETS = ["train.steps", "train.tokens", "train.epochs"]
# A key that is set unsets an inherited one that would replace it.
_REPLACED_BY = {
    "data.path": ["data.mix"],
    "checkpoint.every_minutes": ["checkpoint.every_s"],
    "optim.decay_share": ["optim.decay_steps"],
    "optim.min_lr_ratio": ["optim.min_lr"],
    **dict.fromkeys(BUDGETS, BUDGETS),
}

# Each key's field in the schema, by dotted name.
FIELDS = {
    f"{section_name}.{key}": field
    for section_name, section in Config()
    for key, field in type(section).model_fields.items()
}


def presets() -> dict[str, Path]:
    in_wheel = Path(__file__).parent / "presets"
    folder = in_wheel if in_wheel.is_dir() else Path(__file__).parents[2] / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


class Layers(NamedTuple):
    """The values of a preset or a file, over those that it extends."""

    values: dict[str, Any]
    kinds: dict[str, str]  # where each is from: a "preset", a user's "file", or "stored" by a run
    path: Path
    preset: str | None = None  # the first that is named
    run_folder: Path | None = None  # if a run's own config is among them

    def keys_from(self, kind: str) -> set[str]:
        return {key for key in self.values if self.kinds[key] == kind}

    def checked(self, values: dict[str, Any], changes: Container[str], trust_code: bool) -> Config:
        """The config of `values`. Code that only a stored config names needs `trust_code`."""
        config = build_config(values)
        named = config.own_code().items()
        stored = {k: v for k, v in named if self.kinds.get(k) == "stored" and k not in changes}
        if not trust_code:
            refuse_untrusted(self.path, stored)
        return config


def load_config(
    source: str | Path | None = None, overrides: Iterable[str] = (), trust_code: bool = False
) -> Config:
    """The config of a preset, YAML file or run folder, with `overrides` like "train.steps=100".

    One that a run or a model has stored may name code only with `trust_code`.
    """
    changes = parse_overrides(overrides)
    layers = read_layers(source, changes)
    return layers.checked(laid_over(layers.values, changes), changes, trust_code)


def read_layers(source: str | Path | None, changes: Container[str]) -> Layers:
    layers = _read_with_parents(str(source or DEFAULT_PRESET), Path())
    values = {"run.dir": f"runs/{layers.path.stem}"} | layers.values
    if source is None and "run.init_from" in changes:  # the model named there has its own shape
        values = {key: value for key, value in values.items() if not key.startswith("model.")}
    return layers._replace(values=values, kinds={"run.dir": "preset"} | layers.kinds)


def laid_over(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """Both sets of values, in which each of `later` takes effect."""
    given = {key for key, value in later.items() if _from_text(value, str | None) is not None}
    if {"data.path", "data.mix"} <= given:
        raise UserError("data.mix replaces data.path. Give one or the other.")
    if len(budgets := sorted(given.intersection(BUDGETS))) > 1:
        raise UserError(f"{' and '.join(budgets)} each say how long the run is. Give one.")
    unset = {other for key in given for other in _REPLACED_BY.get(key, ())}
    return {key: value for key, value in earlier.items() if key not in unset} | dict(later)


def override(config: Config, overrides: Iterable[str]) -> Config:
    return build_config(laid_over(values_set_in(config), parse_overrides(overrides)))


def values_set_in(config: Config) -> dict[str, Any]:
    """By dotted key, the values that were given and are not merely the defaults."""
    given = {f"{name}.{key}" for name, section in config for key in section.model_fields_set}
    return {key: value for key, value in config.flat().items() if key in given}


def build_config(values: Mapping[str, Any]) -> Config:
    """A config from values by dotted key. A value may be text, as the user typed it."""
    tree: dict[str, dict[str, Any]] = {}
    for key, value in values.items():
        for text in value if isinstance(value, dict | list) else [value]:
            hide(str(text))
        if key not in FIELDS:
            raise UserError(f"There is no config key '{key}'. {_suggest_key(key)}")
        section, name = key.split(".")
        tree.setdefault(section, {})[name] = _from_text(value, FIELDS[key].annotation)
    if isinstance(mix := tree.get("data", {}).get("mix"), str):
        tree["data"]["mix"] = _parse_mix(mix)
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        raise UserError(_explain(error, values)) from None


def to_yaml(config: Config) -> str:
    """The config as a file holds it, without credentials."""
    return yaml.safe_dump(config.public().model_dump(mode="json"), sort_keys=False)


def read_keys(path: Path) -> dict[str, Any]:
    """One YAML file's values by dotted key."""
    values: dict[str, Any] = {}
    for name, content in read_yaml(path).items():
        if isinstance(content, dict):
            values |= {f"{name}.{key}": value for key, value in content.items()}
        elif name not in Config.model_fields:
            values[name] = content
        elif content is not None:
            raise UserError(f"{path}: '{name}:' needs indented 'key: value' lines under it.")
    return values


def _locate(source: str, folder: Path) -> Path:
    known = presets()
    if source in known:
        return known[source]
    path = folder / files.user_path(source)
    if path.is_file() or ((path / RUN_CONFIG).is_file() and is_run_folder(path)):
        return path
    if path.is_dir():
        raise UserError(
            f"{path} is not a run folder. To train on a prepared corpus, give data.path={source}; "
            f"to start from a checkpoint or an exported model, run.init_from={source}."
        )
    if path.suffix or "/" in source:
        raise UserError(f"There is no config file or run folder {path}.")
    raise UserError(f"There is no preset '{source}'. {did_you_mean(source, known)}")


def _read_with_parents(source: str, within: Path, children: tuple[Path, ...] = ()) -> Layers:
    path = _locate(source, within)
    if path.resolve() in children:
        raise UserError(f"{path} extends itself, directly or through other files.")
    file = path / RUN_CONFIG if path.is_dir() else path
    values = read_keys(file)
    folder = file.parent
    if folder.absolute().parent.name == CHECKPOINTS:
        folder = folder.absolute().parents[1]
    run_folder = folder if file.name == RUN_CONFIG and is_run_folder(folder) else None
    preset = next((name for name, own in presets().items() if own.samefile(path)), None)
    kind = "preset" if preset else "file"
    if run_folder or (file.name == RUN_CONFIG and file.with_name(files.MANIFEST).exists()):
        kind = "stored"
        values = {key: value for key, value in values.items() if key not in ACT_ONCE}
    if run_folder:  # its config names the place where it began, but it may since have been moved
        values["run.dir"] = str(run_folder)
    if "extends" not in values:
        laid_over({}, {key: values[key] for key in values.keys() & BUDGETS})  # refuses two of them
        return Layers(values, dict.fromkeys(values, kind), path, preset, run_folder)
    parent = _read_with_parents(
        str(values.pop("extends") or ""), file.parent, (*children, path.resolve())
    )
    if "data.mix" in values:  # which replaces any data.path beside it, as in a stored config
        values.pop("data.path", None)
    merged = laid_over(parent.values, values)
    kinds = parent.kinds | dict.fromkeys(merged if kind == "stored" else values, kind)
    return Layers(merged, kinds, path, preset or parent.preset, run_folder or parent.run_folder)


def parse_overrides(overrides: Iterable[str]) -> dict[str, str]:
    values = {}
    for text in overrides:
        hide(text)
        key, equals, value = text.partition("=")
        if not equals:
            raise UserError(f"'{text}' is not an override. Write key=value, as in train.steps=100.")
        values[key] = value
    return values


def _from_text(value: Any, annotation: Any) -> Any:
    """The spellings that pydantic does not convert: quotes, no value, a list, and 4e5."""
    if not isinstance(value, str):
        return value
    takes_text = _holds_text(annotation)
    if not takes_text and (quoted := re.fullmatch(r"""(["'])(.*)\1""", value)):
        value = quoted[2]
    if NoneType in get_args(annotation) and value.lower() in ("null", "none"):
        return None
    if get_origin(annotation) is tuple:
        return [as_whole_number(item) for item in re.findall(r"""[^][\s,'"]+""", value)]
    return value if takes_text else as_whole_number(value)


def _holds_text(annotation: Any) -> bool:
    return annotation is str or any(map(_holds_text, get_args(annotation)))


def as_whole_number(text: str) -> int | str:
    """The number that `4e5` or `400,000` stands for. Any other text stays as it is."""
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3}){2,}|[1-9]\d{0,2},000", text):
        return int(text.replace(",", ""))
    if re.fullmatch(r"\d+\.?\d*[eE]\+?\d\d?", text) and Fraction(text).denominator == 1:
        return int(Fraction(text))
    return text


def _parse_mix(text: str) -> dict[str, str]:
    """From `a:3,b:1`, with or without braces, quotes and spaces."""
    pairs = [re.fullmatch(r"(.+)[:=]([^/:=]+)", part) for part in text.strip("{} ,").split(",")]
    mix = {pair[1].strip(" '\""): pair[2].strip() for pair in pairs if pair}
    # The second shows a comma in a password, whose halves must not be taken for two corpora.
    if len(mix) < len(pairs) or (is_url(text) and any("@" in k and not is_url(k) for k in mix)):
        raise UserError(
            f"data.mix={text} must name each corpus once, with its weight, as data/a:3,data/b:1."
            + " In a URL, write a comma as %2C." * is_url(text)
        )
    return mix


def keys_named(name: str) -> list[str]:
    """The keys of any section that have this name, as "lr" gives "optim.lr"."""
    return [key for key in FIELDS if key.endswith(f".{name}")]


def _suggest_key(key: str) -> str:
    same_name = keys_named(key.rpartition(".")[2])
    # By the name alone where the section is right, since the shared part would make any seem close.
    section, dot, _ = key.partition(".")
    prefix = section + dot if section in Config.model_fields else ""
    known = [
        other.removeprefix(prefix) for other in (*FIELDS, "extends") if other.startswith(prefix)
    ]
    close = same_name or [
        prefix + match
        for match in difflib.get_close_matches(key.removeprefix(prefix), known, n=1, cutoff=0.7)
    ]
    if close:
        return "Did you mean " + " or ".join(f"'{other}'" for other in close) + "?"
    return "docs/reference/config.md lists them all."


def _explain(error: ValidationError, values: Mapping[str, Any]) -> str:
    first, *others = error.errors()
    if first["type"] == "value_error":  # one of the schema's own checks
        return str(first["ctx"]["error"])
    # A key that takes several types fails once for each.
    problems = [first, *(other for other in others if other["loc"][:2] == first["loc"][:2])]
    wanted = " or ".join(
        re.sub("^(Input|String) ", "", problem["msg"]).partition(", unable")[0]
        for problem in problems
    )
    key = ".".join(map(str, first["loc"][:2]))
    return f"{key}={values[key]} is not allowed: it {wanted}."


DEEPEST_NESTING = 3  # section, key, list item; the bound also defuses recursive aliases


def read_yaml(path: Path) -> dict[str, Any]:
    """A YAML file with its values as text, so that the schema does every conversion.

    YAML's own typing would make the folder `2026_01` a number and the rate `1e-4` a string.
    """
    try:
        root = yaml.compose(path.read_bytes(), Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line}: this is not valid YAML: {error.problem}.") from None
    except yaml.reader.ReaderError:
        raise UserError(f"{path} is not UTF-8 text. Save it in that encoding.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML: {str(error).splitlines()[0]}.") from None
    if root is None:
        raise UserError(f"{path} sets nothing. For a preset as it is, give the preset's name.")
    content = _to_text(root, path, depth=0)
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold sections such as 'model:' and 'train:'.")
    return content


def _to_text(node: yaml.Node, path: Path, depth: int) -> Any:
    if depth > DEEPEST_NESTING:
        raise UserError(f"{path}, line {node.start_mark.line + 1}: nested deeper than any key.")
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_to_text(item, path, depth + 1) for item in node.value]
    mapping = {}
    for key, value in node.value:
        name = str(key.value)
        if name in mapping:
            raise UserError(
                f"{path}, line {key.start_mark.line + 1}: '{name}' appears twice. Keep one."
            )
        mapping[name] = _to_text(value, path, depth + 1)
    return mapping
