"""Reads pretrained models of the Llama kind, and other code's checkpoints of Transformer-XL."""

from collections.abc import Iterable
from pathlib import Path

from txl_dist.checkpoint.export import write_model
from txl_dist.checkpoint.format import MODEL
from txl_dist.checkpoint.importers import hub, pretrained
from txl_dist.checkpoint.importers.recognise import recognise
from txl_dist.checkpoint.importers.translate import translate
from txl_dist.checkpoint.importers.vocabulary import find_tokenizer
from txl_dist.config import Config
from txl_dist.errors import UserError


def import_model(
    path: Path,
    out: Path,
    vocab: Path | None = None,
    overrides: Iterable[str] = (),
    overwrite: bool = False,
) -> tuple[str, Config]:
    """Writes an exported model whose default evaluation gives the source's own scores.

    Returns whose checkpoint it was, and the config.
    """
    MODEL.check_free(out, overwrite)
    path = hub.download(str(path)) if hub.is_hub_name(path) else path
    folder = path.parent if path.name in ("config.json", "model.safetensors") else path
    if folder.is_dir() and pretrained.is_pretrained(folder):
        if vocab:
            raise UserError(f"--vocab does not apply to {folder}, which has its own tokenizer.")
        config, subwords, tensors = pretrained.read_model(folder, list(overrides))
        write_model(out, config, subwords, tensors, overwrite)
        return f"a {config.model.family} model of transformers", config
    foreign = recognise(path)
    config, weights = translate(foreign, list(overrides))
    assert config.model.vocab_size is not None
    tokenizer = find_tokenizer(foreign, vocab, config.model.vocab_size)
    write_model(out, config, tokenizer, weights.items(), overwrite)
    return foreign.source, config
