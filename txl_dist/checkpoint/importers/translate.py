"""Works out a foreign checkpoint's config, and renames its tensors."""

from itertools import accumulate, count, takewhile
from typing import Any

import torch
from torch import Tensor

from txl_dist.checkpoint.importers.original import from_original
from txl_dist.checkpoint.importers.recognise import HUGGING_FACE, NVIDIA, Foreign
from txl_dist.config import Config, ModelConfig, build_config, override
from txl_dist.config.load import parse_overrides
from txl_dist.console import log
from txl_dist.errors import UserError
from txl_dist.model.counts import parameter_shapes

# Settings whose other values give a model that this project does not have.
_SUPPORTED: dict[str, tuple[float, ...]] = {
    "attn_type": (0, 2),
    "ext_len": (0,),
    "layer_norm_epsilon": (1e-5,),
    "sample_softmax": (-1, 0),
}


def translate(foreign: Foreign, overrides: list[str]) -> tuple[Config, dict[str, Tensor]]:
    for name, allowed in _SUPPORTED.items():
        if (value := foreign.settings.get(name, allowed[0])) not in allowed:
            raise UserError(f"{foreign.path} has {name}={value}, which txl_dist does not support.")
    if not foreign.settings and "model.pre_lnorm" not in parse_overrides(overrides):
        log.warning(
            f"{foreign.path} holds only tensors. Assuming post-norm layers and the default "
            "lengths; say otherwise with model.pre_lnorm=true, train.mem_len=N and the like."
        )
    state = {name: tensor.float() for name, tensor in foreign.state.items()}
    try:
        config = override(build_config(_shape(state, foreign) | _window(foreign)), overrides)
        if len(state.get("crit.cluster_bias", ())) != len(config.model.cutoffs):
            raise UserError(
                f"{foreign.path} has {len(state.get('crit.cluster_bias', ()))} tail clusters, and "
                "does not say where they start. Add model.cutoffs=[...]."
            )
        config = override(config, _find_ties(state, config.model))
        if foreign.source == HUGGING_FACE and config.model.cutoffs:  # its tails are in order
            for name in ("crit.cluster_weight", "crit.cluster_bias"):
                state[name] = state[name].flip(0)
        weights = from_original(state, config.model)
    except KeyError as error:
        raise UserError(f"{foreign.path} lacks the tensor {error}.") from None
    except (TypeError, ValueError, IndexError, RuntimeError, ZeroDivisionError) as error:
        raise UserError(f"{foreign.path} does not fit together: {error}.") from None
    for name, shape in parameter_shapes(config).items():
        if weights[name].shape != shape:
            raise UserError(
                f"{foreign.path} does not fit its settings: {name} would be "
                f"{list(weights[name].shape)} instead of {list(shape)}."
            )
    return config, weights


def _numbered(state: dict[str, Tensor], pattern: str) -> list[Tensor]:
    names = takewhile(state.__contains__, map(pattern.format, count()))
    return [state[name] for name in names]


def _shape(state: dict[str, Tensor], foreign: Foreign) -> dict[str, Any]:
    """The model's config keys, as far as the tensors' shapes tell them."""
    tables = _numbered(state, "word_emb.emb_layers.{}.weight")
    expansions = _numbered(state, "layers.{}.pos_ff.CoreNet.0.weight")
    relative = foreign.settings.get("attn_type", 0) == 0
    untie_r = relative and "r_w_bias" not in state
    if relative:
        n_head, d_head = state["layers.0.dec_attn.r_w_bias" if untie_r else "r_w_bias"].shape
    elif foreign.settings.get("mem_len"):  # the original adds positions to its memory twice over
        raise UserError(
            f"{foreign.path} has absolute positions and memory, which is not supported."
        )
    else:
        n_head = foreign.settings["n_head"]
        d_head = foreign.settings["d_head"]
    *cutoffs, vocab_size = accumulate(map(len, tables))
    shape = {
        "n_layer": len(expansions),
        "d_model": expansions[0].size(1),
        "n_head": n_head,
        "d_head": d_head,
        "d_inner": expansions[0].size(0),
        "d_embed": tables[0].size(1),
        "cutoffs": cutoffs or foreign.settings.get("cutoffs", []),
        "div_val": tables[0].size(1) // tables[1].size(1) if cutoffs else 1,
        "untie_r": untie_r,
        "positions": "relative" if relative else "vaswani",
        "vocab_size": vocab_size,
    }
    stated = ("pre_lnorm", "dropout", "dropatt", *["div_val"] * bool(cutoffs))
    shape |= {name: foreign.settings[name] for name in stated if name in foreign.settings}
    return {f"model.{name}": value for name, value in shape.items()}


def _window(foreign: Foreign) -> dict[str, Any]:
    settings = foreign.settings
    keys = {
        f"train.{name}": settings[name] for name in ("tgt_len", "mem_len") if settings.get(name)
    }
    if settings.get("mem_len") == 0:
        keys["train.mem_len"] = 0
    if (settings.get("clamp_len") or 0) > 0:
        keys["eval.clamp_len"] = settings["clamp_len"]
    keys["eval.same_length"] = bool(settings.get("same_length"))
    if foreign.source == NVIDIA and keys["eval.same_length"]:
        keys["eval.mem_len"] = settings["mem_len"] + 1  # its window is one key wider
    keys["eval.zero_memory"] = foreign.source == HUGGING_FACE
    return keys


def _find_ties(state: dict[str, Tensor], model: ModelConfig) -> list[str]:
    """Fills in the tied tensors that the file leaves out, and tells by value which are tied."""

    def tied(output: str, input_: str) -> bool:
        return torch.equal(state.setdefault(output, state[input_]), state[input_])

    clusters = range(len(model.cluster_ranges))
    own = [i if model.div_val > 1 else 0 for i in clusters]  # with div_val 1 there is one table
    tables = [tied(f"crit.out_layers.{i}.weight", f"word_emb.emb_layers.{i}.weight") for i in own]
    projections = [
        tied(f"crit.out_projs.{i}", f"word_emb.emb_projs.{own[i]}")
        for i in (clusters if model.has_projections else ())
    ]
    return [f"model.tie_weight={all(tables)}", f"model.tie_projs={all(projections[1:])}"]
