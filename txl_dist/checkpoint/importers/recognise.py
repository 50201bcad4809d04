"""Tells whose checkpoint a file is, and takes out its tensors and settings."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from txl_dist.checkpoint.importers.inert_pickle import Bag, StoredTensor, read_pickle
from txl_dist.errors import UserError

ORIGINAL = "the original code"
NVIDIA = "NVIDIA"
HUGGING_FACE = "Hugging Face"
_USUAL_NAMES = (
    "model.safetensors",
    "pytorch_model.bin",
    "model.pt",
    "checkpoint_best.pt",
    "checkpoint_last.pt",
)


@dataclass
class Foreign:
    """Another code base's checkpoint: its tensors, settings and vocabulary."""

    path: Path
    source: str
    state: dict[str, Tensor]  # under the original's names
    settings: dict[str, Any] = field(default_factory=dict)  # likewise
    vocabulary: Any = None


def recognise(path: Path) -> Foreign:
    if path.is_dir():
        found = [path / name for name in _USUAL_NAMES if (path / name).is_file()]
        if not found:
            raise UserError(f"{path} holds none of {', '.join(_USUAL_NAMES)}. Name the file.")
        path = found[0]
    try:
        foreign = _from_safetensors(path) if path.suffix == ".safetensors" else _from_pickle(path)
    except (SafetensorError, ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise UserError(f"{path} is damaged, or is not a checkpoint: {error}.") from None
    foreign.state = {name.removeprefix("module."): t for name, t in foreign.state.items()}
    if any(name.startswith("transformer.") for name in foreign.state):
        foreign.source = HUGGING_FACE
        foreign.settings = _hugging_face_settings(path)
        foreign.state = {name.removeprefix("transformer."): t for name, t in foreign.state.items()}
    if "crit.out_layers_biases.0" in foreign.state:
        foreign.source = NVIDIA
        foreign.state = {_from_nvidia(name): tensor for name, tensor in foreign.state.items()}
    if "word_emb.emb_layers.0.weight" not in foreign.state:
        raise UserError(f"{path} holds no Transformer-XL: it has no word_emb.emb_layers.0.weight.")
    return foreign


def _from_safetensors(path: Path) -> Foreign:
    with safe_open(path, "pt") as file:
        settings = dict(json.loads((file.metadata() or {}).get("config", "{}")))
    state = {name.removeprefix("weight/"): tensor for name, tensor in load_file(path).items()}
    return Foreign(path, ORIGINAL, state, settings)


def _from_pickle(path: Path) -> Foreign:
    content = read_pickle(path)
    if isinstance(content, Bag):
        module = vars(content)["_modules"].get("module", content) if _is_module(content) else None
        if module is None:
            raise ValueError("its object is not a torch module")
        return Foreign(path, ORIGINAL, dict(_parameters(module)), _module_settings(module))
    if "model_state" in content:
        state = _tensors(content["model_state"])
        settings = dict(content.get("model_config", {}))
        return Foreign(path, NVIDIA, state, settings, content.get("vocab"))
    return Foreign(path, ORIGINAL, _tensors(content))


def _is_module(bag: Bag) -> bool:
    return "_modules" in vars(bag)


def _tensors(state: dict[str, Any]) -> dict[str, Tensor]:
    return {name: value.load() for name, value in state.items() if isinstance(value, StoredTensor)}


def _parameters(module: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for name, tensor in _tensors(module._parameters).items():
        yield prefix + name, tensor
    for name, child in module._modules.items():
        if child is not None:
            yield from _parameters(child, f"{prefix}{name}.")


def _module_settings(module: Any) -> dict[str, Any]:
    children = module._modules
    attention = next(iter(children["layers"]._modules.values()))._modules["dec_attn"]
    return vars(module) | {
        "cutoffs": children["word_emb"].cutoffs[:-1],
        "pre_lnorm": attention.pre_lnorm,
        "dropout": attention.dropout,
        "dropatt": attention._modules["dropatt"].p,
    }


def _hugging_face_settings(weights: Path) -> dict[str, Any]:
    path = weights.with_name("config.json")
    if not path.is_file():
        raise UserError(f"{weights} is a Hugging Face checkpoint, and needs its {path}.")
    try:
        stated = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a JSON object: {error}.") from None
    # The library leaves out of the file some values that equal its defaults.
    defaults = {"mem_len": 1600, "clamp_len": 1000, "same_length": True, "pre_lnorm": False}
    return defaults | {"cutoffs": [20000, 40000, 200000]} | stated


def _from_nvidia(name: str) -> str:
    for theirs, original in (
        ("crit.out_layers_biases.", "crit.out_layers.{}.bias"),
        ("crit.out_layers_weights.", "crit.out_layers.{}.weight"),
        ("crit.shared_out_projs.", "word_emb.emb_projs.{}"),
    ):
        if name.startswith(theirs):
            return original.format(name.removeprefix(theirs))
    return name
