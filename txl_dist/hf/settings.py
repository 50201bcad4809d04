"""A model's keys, as the config of an export holds them. `stand_ins` reads them without us."""

from operator import attrgetter
from typing import Any

from txl_dist.config import Config, build_config

_DERIVED = (
    "model.kv_heads",
    "model.cluster_widths",
    "model.has_projections",
    "model.has_absolute_positions",
    "model.normalises_first",
    "compress.is_learnt",
)


def stored_settings(config: Config) -> tuple[dict[str, Any], dict[str, Any]]:
    """By dotted name, the keys that scoring needs, and the properties that follow from them."""
    keys = {k: v for k, v in config.flat().items() if k.startswith(("model.", "compress."))}
    scoring = config.resolved_eval().model_dump(exclude={"every", "sample_tokens", "precision"})
    keys |= {f"eval.{key}": value for key, value in scoring.items()}
    keys |= {"train.tgt_len": config.train.tgt_len, "model.attention": "auto"}
    derived = {name: attrgetter(name)(config) for name in _DERIVED}
    derived["model.cluster_ranges"] = [[own.start, own.stop] for own in config.model.cluster_ranges]
    return keys, derived


def settings_of(values: dict[str, Any], derived: dict[str, Any]) -> Config:
    """The checked config, with defaults for the keys that an earlier export lacks."""
    return build_config(values)
