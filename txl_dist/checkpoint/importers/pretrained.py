"""Reads a Llama, Mistral, Qwen2 or Qwen3 model of transformers, one tensor at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from txl_dist.checkpoint import llama
from txl_dist.checkpoint.importers.inert_pickle import StoredTensor, read_pickle
from txl_dist.config import Config, build_config
from txl_dist.config.load import parse_overrides
from txl_dist.config.model import LLAMA_LAYER
from txl_dist.data.tokenizers import SubwordTokenizer
from txl_dist.data.tokenizers.pretrained import read_settings
from txl_dist.errors import UserError, needing_extra, one_line
from txl_dist.model.counts import parameter_shapes

SINK_LEN = 4
LONGEST_VIEW = 2048  # by default; a quarter of it is the segment
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)

Stored = dict[str, Callable[[], Tensor]]  # reads each of a model's tensors


def is_pretrained(folder: Path) -> bool:
    """Whether it holds a model of transformers other than its Transformer-XL."""
    return read_settings(folder / "config.json").get("model_type") not in (None, "transfo-xl")


def read_model(
    folder: Path, overrides: Sequence[str]
) -> tuple[Config, SubwordTokenizer, Iterator[tuple[str, Tensor]]]:
    """The config, the tokenizer and, as they are asked for, the weights in fp32."""
    values = config_values(folder / "config.json")
    stored = _stored_tensors(folder)
    if values["model.tie_weight"] and {llama.HEAD, llama.EMBEDDING} <= stored.keys():
        values["model.tie_weight"] = torch.equal(stored[llama.HEAD](), stored[llama.EMBEDDING]())
        if values["model.tie_weight"]:
            del stored[llama.HEAD]
    config = build_config(values | parse_overrides(overrides))
    if config.shape() != build_config(values).shape():
        raise UserError(
            f"{folder} states its own shape, which no key can change. "
            "Compressive memory is added in training, by run.init_from."
        )
    if not (folder / "tokenizer.json").is_file():
        raise UserError(
            f"{folder} has no tokenizer.json. Save the model's tokenizer there with transformers."
        )
    tokenizer = SubwordTokenizer.from_folder(folder, config.model.vocab_size)

    shapes = parameter_shapes(config)
    expected = llama.their_shapes(shapes)
    found = {name for name in stored if not name.endswith("rotary_emb.inv_freq")}
    if odd := sorted(found ^ expected.keys()):
        problem = "has the unknown weight" if odd[0] in found else "lacks the weight"
        raise UserError(f"{folder} {problem} {odd[0]}, so it is not as its config.json says.")

    def read(name: str) -> Tensor:
        tensor = stored[name]()
        if list(tensor.shape) != expected[name] or tensor.dtype not in _FLOATS:
            raise UserError(
                f"{name} in {folder} is {list(tensor.shape)} of {tensor.dtype}, but its "
                f"config.json calls for {expected[name]} of fp32, bf16 or fp16."
            )
        return tensor.float()

    def joined(name: str) -> Tensor:
        first, *others = map(read, llama.their_names(name))
        return torch.cat([first, *others]) if others else first

    return config, tokenizer, ((name, joined(name)) for name in shapes)


def config_values(path: Path, name: str | None = None) -> dict[str, Any]:
    """Our keys for a `config.json`. Any architecture or setting that we lack is refused."""
    stated = read_settings(path)
    name = name or str(path.parent)
    family = stated.get("model_type")
    if not isinstance(family, str) or family not in llama.FAMILIES:
        raise UserError(
            f"{name} has the model_type {family}. Those supported are {', '.join(llama.FAMILIES)}."
        )
    with needing_extra("hf"):
        from transformers import AutoConfig
    try:  # for the family's defaults, and for settings in their older spellings
        theirs = AutoConfig.for_model(**stated).to_dict()
    except Exception as error:
        raise UserError(f"transformers refuses {path} ({one_line(error)}).") from None
    rope = theirs["rope_parameters"]
    supported = {
        "architectures": [llama.FAMILIES[family]],
        "hidden_act": "silu",
        "partial_rotary_factor": 1,
        "rope_type": "llama3" if rope["rope_type"] == "llama3" else "default",
        "is_causal": True,
    }
    supported |= dict.fromkeys(("auto_map", "quantization_config", "rope_interleaved"))
    supported |= dict.fromkeys(("attention_bias", "mlp_bias", "use_sliding_window"), False)
    for key, value in (theirs | rope).items():
        if key in supported and value != supported[key] and (value or supported[key] is True):
            raise UserError(f"{name} has {key}={value}, which is not supported.")

    theirs["head_dim"] = theirs.get("head_dim") or (
        theirs["hidden_size"] // theirs["num_attention_heads"]
    )
    model = {ours: theirs[key] for ours, key in llama.SETTINGS.items()} | LLAMA_LAYER
    model |= {
        "family": family,
        "dropout": 0,
        "sink_len": SINK_LEN,
        "rope_theta": rope["rope_theta"],
    }
    if rope["rope_type"] == "llama3":
        model["rope_scaling"] = [rope[key] for key in llama.ROPE_SCALING]
    if family == "mistral":
        model["sliding_window"] = theirs["sliding_window"]
    view = min(LONGEST_VIEW, model["context_len"], model.get("sliding_window") or LONGEST_VIEW)
    tgt_len = max(view // 4, 1)
    # A model with a sliding window has it in full.
    mem_len = view if view == model.get("sliding_window") else max(view - tgt_len - SINK_LEN, 0)
    lengths = {"train.tgt_len": tgt_len, "train.mem_len": mem_len, "train.within_documents": True}
    return {f"model.{key}": value for key, value in model.items()} | lengths


def _stored_tensors(folder: Path) -> Stored:
    for name in _WEIGHT_FILES:
        index = read_settings(folder / f"{name}.index.json").get("weight_map")
        parts = sorted(set(map(str, index.values()))) if isinstance(index, Mapping) else []
        if parts := [name] if (folder / name).is_file() else parts:
            each = (_tensors_in(folder, part) for part in parts)
            return {key: read for own in each for key, read in own.items()}
    raise UserError(f"{folder} has neither {' nor '.join(_WEIGHT_FILES)}, whole or in shards.")


def _tensors_in(folder: Path, name: str) -> Stored:
    path = folder / name
    if Path(name).name != name or not path.is_file():
        raise UserError(f"{folder} lacks {name}, which its index names. Download it again.")
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                return {key: partial(_read_tensor, path, key) for key in file.keys()}  # noqa: SIM118
        pickled = read_pickle(path).items()
        return {key: value.load for key, value in pickled if isinstance(value, StoredTensor)}
    except (SafetensorError, ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise UserError(f"{path} is damaged, or is not a checkpoint: {error}.") from None


def _read_tensor(path: Path, name: str) -> Tensor:
    with safe_open(path, "pt") as file:  # anew each time, or all that was read would stay mapped
        return file.get_tensor(name)
