"""Exported models: weights, config and vocabulary, with no need of the run or the corpus."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import starmap
from pathlib import Path

from torch import Tensor

from txl_dist.checkpoint.format import (
    MODEL,
    ORDER,
    WEIGHTS,
    SavedModel,
    host_copy,
    order_tensors,
    write_manifest,
    write_tensors,
)
from txl_dist.config import Config
from txl_dist.data.tokenizers import Tokenizer
from txl_dist.errors import UserError


def write_model(
    out: Path,
    config: Config,
    tokenizer: Tokenizer,
    weights: Iterable[tuple[str, Tensor]],
    overwrite: bool = False,
    versions: Mapping[str, str | None] | None = None,
    token_ranks: Tensor | None = None,
    corpus_fingerprint: str | None = None,
) -> None:
    if MODEL.holds(out) and SavedModel.at(out).training:
        raise UserError(f"{out} is a checkpoint, which an export never replaces.")
    if out.resolve().match("checkpoints/step-*"):
        raise UserError(f"A run would take {out} for a checkpoint. Choose another --out.")
    # Training from this config should start a run of its own.
    config = config.model_copy(update={"run": Config().run})
    with MODEL.create(out, overwrite) as folder:
        digests = write_tensors(folder, WEIGHTS, starmap(finite_copy, weights))
        digests |= write_tensors(folder, ORDER, order_tensors(token_ranks).items())
        write_manifest(folder, config, tokenizer, digests, None, versions, corpus_fingerprint)


def finite_copy(name: str, weight: Tensor) -> tuple[str, Tensor]:
    if not weight.isfinite().all():
        raise UserError(
            f"The model's {name} holds an infinity or a NaN, so nothing was written. "
            "Take a checkpoint from before the run diverged."
        )
    return name, host_copy(weight)


def export(models: Sequence[SavedModel], out: Path, overwrite: bool = False) -> None:
    """Writes the mean of the models' weights, with the first one's config."""
    first = models[0]
    weights = mean_weights(models)
    versions = first.manifest["code"]
    more = (versions, first.token_ranks(), first.corpus_fingerprint)
    write_model(out, first.config, first.tokenizer, weights, overwrite, *more)


def mean_weights(models: Sequence[SavedModel]) -> Iterator[tuple[str, Tensor]]:
    def meaning(model: SavedModel) -> tuple[object, ...]:
        ranks = model.token_ranks()
        order = None if ranks is None else ranks.tolist()
        return model.config.shape(), model.tokenizer.fingerprint, order

    first = models[0]
    stored = [model.weights() for model in models]
    for model in models[1:]:
        if meaning(model) != meaning(first):
            raise UserError(f"{model.folder} and {first.folder} differ in shape or vocabulary.")

    def mean(name: str) -> Tensor:
        total = sum((weights[name].double() for weights in stored[1:]), stored[0][name].double())
        return (total / len(stored)).float()

    return ((name, mean(name)) for name in stored[0])
