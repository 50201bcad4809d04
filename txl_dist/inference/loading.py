"""Opens a stored model for inference, with the attention and the precision that suit the device."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from txl_dist.attention.choose import choose_attention, head_width
from txl_dist.attention.fused.configs import AttentionShape
from txl_dist.checkpoint.format import SavedModel
from txl_dist.checkpoint.store import open_model
from txl_dist.cluster.group import Group
from txl_dist.config import Config, build_config
from txl_dist.errors import UserError, one_line
from txl_dist.inference.capacity import check_fits
from txl_dist.inference.language_model import LanguageModel, as_eval_keys
from txl_dist.inference.streams import CHUNK
from txl_dist.model import TransformerXL
from txl_dist.model.ops import DTYPES, resolve_precision


def load(
    path: str | Path,
    device: str | torch.device | None = None,
    *,
    trainable: bool = False,
    best: bool = False,
    trust_code: bool = False,
    **eval_keys: Any,
) -> LanguageModel:
    """Opens a run folder, a checkpoint or an export.

    Args:
        path: The folder.
        device: By default, a GPU if there is one.
        trainable: Gives the model in fp32 and in training mode, with gradients on.
        best: Takes a run's checkpoint with the lowest validation loss, not its newest.
        trust_code: Imports the layer that a model trained with `model.layer` names.
        **eval_keys: Keys of the `eval` section.

    Example:
        >>> model = load("runs/demo", mem_len=128)
    """
    try:
        group = Group(device=None if device is None else torch.empty(0, device=device).device)
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"The device {device} cannot be used ({one_line(error)}).") from None
    changes = as_eval_keys({"precision": "fp32"} | eval_keys if trainable else eval_keys)
    loaded = from_saved(open_model(path, best=best), changes, group, trust_code)
    loaded.model.train(trainable).requires_grad_(trainable)
    return loaded


def from_saved(
    saved: SavedModel, changes: Mapping[str, Any], group: Group, trust_code: bool = False
) -> LanguageModel:
    """Builds the model on all ranks, with the attention that suits this machine."""
    config = build_config(saved.config.flat() | {"model.attention": "auto", **changes})
    with group.sync_errors():
        check_fits(config.model, config.resolved_eval(), group.device)
        saved.import_layer(trust_code)
    attention = inference_attention(config, group)
    with group.sync_errors():
        model = frozen_model(config, saved.weights(), group.device, attention, saved.token_ranks())
    return LanguageModel(
        model, saved.tokenizer, config, saved.corpus_fingerprint, str(saved.folder)
    )


def inference_attention(config: Config, group: Group) -> str:
    """The attention implementation for inference. Call it on all ranks."""
    requested = config.model.requested_attention
    return choose_attention(inference_shape(config, group.device), group, requested)


def inference_shape(config: Config, device: torch.device) -> AttentionShape:
    model = config.model
    tgt_len, mem_len = config.resolved_eval().lengths
    learns = config.eval.dynamic
    queries = tgt_len if learns else CHUNK
    sizes = (1, model.n_head, queries, mem_len + queries, head_width(model))
    return AttentionShape(*sizes, _dtype(config, device), training=learns)


def frozen_model(
    config: Config,
    weights: Mapping[str, Tensor],
    device: torch.device,
    attention: str,
    token_ranks: Tensor | None = None,
) -> TransformerXL:
    with device:
        model = TransformerXL(
            config.model.using(attention), config.compress, weights=weights, token_ranks=token_ranks
        )
    return model.to(_dtype(config, device)).eval().requires_grad_(False)


def _dtype(config: Config, device: torch.device) -> torch.dtype:
    return DTYPES[resolve_precision(config.eval.precision, device)]
