"""Any optimizer's state for one parameter, as named tensors that need no pickle."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from txl_dist.errors import UserError

ParamGroup = dict[str, Any]
DECLARATION = "elementwise_state"  # an elementwise group's key, with the names of its state


def changed_settings(group: ParamGroup, first: ParamGroup) -> ParamGroup:
    """What an optimizer has itself stored in a group that began as `first`."""
    ours = ("params", "lr", "capturable")
    return {k: v for k, v in group.items() if k not in ours and v is not first.get(k, first)}


def flatten_state(name: str, state: Any) -> dict[str, Tensor]:
    """`NAME/0`, `NAME/1`, ... are its tensors, and `NAME/json` the bytes of all the rest."""
    tensors: dict[str, Tensor] = {}

    def describe(value: Any) -> Any:
        if isinstance(value, Tensor):
            key = f"{name}/{len(tensors)}"
            tensors[key] = value
            return {"tensor": key}
        if isinstance(value, dict):
            return {"dict": [[describe(key), describe(item)] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            return {"list" if isinstance(value, list) else "tuple": list(map(describe, value))}
        if value is None or isinstance(value, int | float | str):
            return value
        raise UserError(
            f"The optimizer's state holds a {type(value).__name__}, which a checkpoint cannot "
            "store. Use tensors, numbers and text, in any lists, tuples and dicts."
        )

    text = json.dumps(describe(state)).encode()
    return tensors | {f"{name}/json": torch.tensor(list(text), dtype=torch.uint8)}


def unflatten_state(name: str, tensors: Mapping[str, Tensor], device: torch.device) -> Any:
    def rebuild(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        ((kind, content),) = value.items()
        if kind == "tensor":
            return tensors[content].to(device, copy=True)
        if kind == "dict":
            return {rebuild(key): rebuild(item) for key, item in content}
        return (list if kind == "list" else tuple)(map(rebuild, content))

    return rebuild(json.loads(tensors[f"{name}/json"].numpy().tobytes()))
