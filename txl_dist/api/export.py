"""`txl export` and `txl import`: models for other people, and from other code."""

from pathlib import Path
from typing import Literal

from pydantic import PositiveInt

from txl_dist import files
from txl_dist.api.arguments import checked_arguments
from txl_dist.checkpoint import export as own_format
from txl_dist.checkpoint import importers
from txl_dist.checkpoint.store import CheckpointStore, open_model
from txl_dist.config import Config
from txl_dist.errors import UserError


@checked_arguments
def export(
    *models: str | Path,
    out: str | Path,
    best: bool = False,
    average: PositiveInt | None = None,
    format: Literal["txl", "hf"] = "txl",
    trust_code: bool = False,
    overwrite: bool = False,
) -> list[Path]:
    """Writes a small folder with a model's weights, config and vocabulary, as `txl export` does.

    Args:
        *models: Run folders, checkpoints or exports. The weights of several are averaged.
        out: The new folder.
        best: Takes a run's best checkpoint instead of its newest.
        average: Takes this many of a run's newest checkpoints.
        format: "hf" is for transformers.
        trust_code: Imports the layer that a model trained with `model.layer` names.
        overwrite: Replaces an earlier export in `out`.

    Returns:
        The folders that the weights came from.

    Example:
        >>> export("runs/demo", out="exported")
    """
    if not models or (best and average):
        raise UserError("Give a model, and at most one of best and average.")
    write = own_format.export
    if format == "hf":
        from txl_dist.hf.export import export as write  # it needs the extra

    paths = [own for run in models for own in _newest(run, average)] if average else models
    opened = [open_model(path, best=best) for path in paths]
    for model in opened:
        model.import_layer(trust_code)
    write(opened, files.output_path(out), overwrite)
    return [model.folder for model in opened]


def _newest(run: str | Path, count: int) -> list[Path]:
    found = CheckpointStore(files.user_path(run)).not_diverged()
    if len(found) < count:
        raise UserError(
            f"{run} has {len(found)} checkpoint(s), not {count}. "
            "checkpoint.keep decides how many a run keeps."
        )
    return found[:count]


@checked_arguments
def import_model(
    path: str | Path,
    *overrides: str,
    out: str | Path,
    vocab: str | Path | None = None,
    overwrite: bool = False,
) -> tuple[str, Config]:
    """Converts a pretrained model, as `txl import` does.

    It takes the Llama, Mistral, Qwen2 and Qwen3 models of transformers, and the Transformer-XL
    checkpoints of the original code, NVIDIA's and Hugging Face's.

    Args:
        path: A name on the Hugging Face Hub, a folder or a file. No code in it is run.
        *overrides: Keys that a bare state dict cannot tell, as "model.pre_lnorm=true".
        out: The new folder, which `load` opens.
        vocab: One token a line in id order, or the source's `vocab.pkl` or `cache.pt`.
        overwrite: Replaces an earlier model in `out`.

    Returns:
        Whose checkpoint it was, and the model's config.

    Example:
        >>> import_model("model.pt", out="imported", vocab="vocab.txt")  # doctest: +SKIP
    """
    words = None if vocab is None else files.user_path(vocab)
    return importers.import_model(
        files.user_path(path), files.output_path(out), words, overrides, overwrite
    )
