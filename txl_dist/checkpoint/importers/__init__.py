"""Reads the checkpoints of the original code, NVIDIA's and Hugging Face's."""

from collections.abc import Iterable
from pathlib import Path

from txl_dist.checkpoint.export import write_model
from txl_dist.checkpoint.importers.recognise import recognise
from txl_dist.checkpoint.importers.translate import translate
from txl_dist.checkpoint.importers.vocabulary import find_tokenizer
from txl_dist.config import Config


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
    foreign = recognise(path)
    config, weights = translate(foreign, list(overrides))
    assert config.model.vocab_size is not None
    tokenizer = find_tokenizer(foreign, vocab, config.model.vocab_size)
    write_model(out, config, tokenizer, weights.items(), overwrite)
    return foreign.source, config
