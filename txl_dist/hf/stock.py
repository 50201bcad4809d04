"""Writes a Llama, Mistral, Qwen2 or Qwen3 model that transformers opens without txl_dist."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from torch import Tensor
from transformers import AutoConfig, GenerationConfig

from txl_dist.checkpoint import llama
from txl_dist.checkpoint.export import finite_copy
from txl_dist.checkpoint.format import SavedModel, in_parts, save_readable
from txl_dist.config import Config
from txl_dist.console import log
from txl_dist.data.tokenizers.pretrained import read_settings
from txl_dist.hf.tokenizer import convert_as_it_came


def write_stock(folder: Path, saved: SavedModel, weights: Iterable[tuple[str, Tensor]]) -> None:
    own = saved.config
    assert own.model.family
    tokenizer = convert_as_it_came(saved.tokenizer)
    special = {
        f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id") for kind in ("bos", "eos")
    }
    settings = llama.their_settings(own.model) | special | {"dtype": "float32"}
    settings["max_position_embeddings"] = own.model.context_len or _trained_view(own)
    architectures = [llama.FAMILIES[own.model.family]]
    AutoConfig.for_model(own.model.family, architectures=architectures, **settings).save_pretrained(
        folder
    )
    stop = list(saved.tokenizer.conventions.stop_ids) or tokenizer.eos_token_id
    generation = special | {"eos_token_id": stop, "pad_token_id": tokenizer.pad_token_id}
    GenerationConfig(**generation).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    _add_earlier_spellings(folder)
    _write_shards(folder, _renamed(weights))
    log.info(_left_behind(own))


def _add_earlier_spellings(folder: Path) -> None:
    """Readers from before transformers 5 would take their default rotary positions in silence."""
    config = read_settings(folder / "config.json")
    rope = dict(config["rope_parameters"])
    config["rope_theta"] = rope.pop("rope_theta")
    config["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    tokenizer = read_settings(folder / "tokenizer_config.json")
    tokenizer["tokenizer_class"] = "PreTrainedTokenizerFast"
    for name, settings in (("config", config), ("tokenizer_config", tokenizer)):
        (folder / f"{name}.json").write_text(json.dumps(settings, indent=2) + "\n")


def _trained_view(config: Config) -> int:
    memory = config.model.sink_len + config.compress.cmem_len + config.train.mem_len
    return memory + config.train.tgt_len


def _renamed(weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    for name, weight in weights:
        if not name.startswith("compressors."):
            names = llama.their_names(name)
            yield from map(finite_copy, names, weight.chunk(len(names)))


def _write_shards(folder: Path, weights: Iterable[tuple[str, Tensor]]) -> None:
    """In the files of a sharded model, or as `model.safetensors` if one file holds them all."""
    number_of: dict[str, int] = {}
    size = count = 0
    for count, part in enumerate(in_parts(weights), start=1):
        save_readable(part, folder / str(count), {"format": "pt"})
        number_of |= dict.fromkeys(part, count)
        size += sum(weight.nbytes for weight in part.values())
    names = {n: f"model-{n:05d}-of-{count:05d}.safetensors" for n in range(1, count + 1)}
    for number, name in names.items():
        (folder / str(number)).rename(folder / (name if count > 1 else "model.safetensors"))
    if count > 1:
        places = {weight: names[number] for weight, number in number_of.items()}
        index = {"metadata": {"total_size": size}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1))


def _left_behind(config: Config) -> str:
    parts = ["the memory"] + ["its attention sinks"] * bool(config.model.sink_len)
    parts += ["the compressive memory with its compressors"] * bool(config.compress.cmem_len)
    return (
        f"The export leaves out {' and '.join(parts)}. In transformers the model attends to the "
        "whole text instead, so its scores differ on texts that are longer than the memory."
    )
