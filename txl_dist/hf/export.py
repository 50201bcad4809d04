"""Writes a folder that transformers opens."""

from collections.abc import Iterable, Sequence
from itertools import starmap
from pathlib import Path

from torch import Tensor
from transformers import GenerationConfig

from txl_dist import files
from txl_dist.checkpoint.export import finite_copy, mean_weights
from txl_dist.checkpoint.format import SavedModel, save_readable
from txl_dist.hf.model import TxlConfig, TxlForCausalLM, check_supported
from txl_dist.hf.settings import stored_settings
from txl_dist.hf.stock import write_stock
from txl_dist.hf.tokenizer import convert

HF_MODEL = files.Format("txl_dist model for transformers", version=2)


def export(models: Sequence[SavedModel], out: Path, overwrite: bool = False) -> None:
    """Writes the mean of the models' weights, with the first one's config."""
    write = write_stock if models[0].config.model.family else _write_own
    with HF_MODEL.create(out, overwrite) as folder:
        write(folder, models[0], mean_weights(models))
        digests = {path.name: files.file_digest(path) for path in sorted(folder.iterdir())}
        HF_MODEL.write(folder, {"files": digests})


def _write_own(folder: Path, first: SavedModel, weights: Iterable[tuple[str, Tensor]]) -> None:
    own = first.config
    check_supported(own)
    tokenizer = convert(first.tokenizer)
    ranks = first.token_ranks()
    special = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = TxlConfig(
        txl=stored_settings(own)[0],
        has_token_ranks=ranks is not None,
        vocab_size=len(first.tokenizer),
        hidden_size=own.model.d_model,
        num_hidden_layers=own.model.n_layer,
        architectures=[TxlForCausalLM.__name__],
        dtype="float32",
    )
    tensors = dict(starmap(finite_copy, weights))
    tensors |= {} if ranks is None else {"embedding.order.ranks": ranks}
    named = {f"model.{name}": tensor for name, tensor in tensors.items()}
    save_readable(named, folder / "model.safetensors", {"format": "pt"})
    config.save_pretrained(folder)
    GenerationConfig(**special).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
