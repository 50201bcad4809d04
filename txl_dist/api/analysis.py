"""`txl attention` and `txl recl`: where a model attends, and how much context it uses."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import InstanceOf, PositiveInt

from txl_dist import console, files
from txl_dist.analysis import plots
from txl_dist.analysis import recl as measure
from txl_dist.analysis.attention import head_map, observe, score_terms
from txl_dist.api.arguments import checked_arguments
from txl_dist.api.reading import TextChoice
from txl_dist.api.texts import open_text, own_corpora
from txl_dist.errors import UserError
from txl_dist.inference.language_model import LanguageModel
from txl_dist.inference.streams import refuse_dynamic


@checked_arguments
def draw_attention(
    model: InstanceOf[LanguageModel],
    out: str | Path,
    *,
    layer: int | None = None,
    head: int = 0,
    segments: PositiveInt = 8,
    **text: Any,
) -> dict[str, float]:
    """Draws where a model attends, as `txl attention` does.

    Args:
        model: As `load` returns it.
        out: The folder for three images and their arrays.
        layer: The layer whose map is drawn, from 0; by default the last.
        head: The head whose map is drawn, from 0.
        segments: How many segments the means are taken over.
        **text: Which text to read, as for `evaluate`.

    Returns:
        The shares of all attention that go to "compressed", "memory" and "segment".

    Example:
        >>> draw_attention(load("runs/demo"), "attention", layer=0)["memory"]
    """
    refuse_dynamic(model.config.eval)
    shape = model.config.model
    layer = shape.n_layer - 1 if layer is None else layer
    if not (0 <= layer < shape.n_layer and 0 <= head < shape.n_head):
        raise UserError(
            f"--layer goes up to {shape.n_layer - 1}, and --head up to {shape.n_head - 1}."
        )
    tokens, _ = open_text(model, TextChoice(**text))
    (out := files.output_path(out)).mkdir(parents=True, exist_ok=True)

    with model.eval_mode():
        seen = observe(model.model, model.config.resolved_eval(), tokens, segments)
    labels = list(map(model.tokenizer.label, seen.last_tokens))
    (out / "distance.png").write_bytes(plots.distance_plot(seen))
    (out / "head.png").write_bytes(plots.head_plot(seen, layer, head, labels))
    (out / "terms.png").write_bytes(plots.terms_plot(seen, layer, head))
    np.savez_compressed(
        out / "attention.npz",
        by_distance=seen.by_distance,
        head=head_map(seen.last[layer], head),
        terms=np.stack(list(score_terms(seen.last[layer], head))),
        ids=seen.last_tokens,
        labels=labels,
    )
    return seen.shares


@checked_arguments
def recl(
    models: Mapping[str, InstanceOf[LanguageModel]],
    out: str | Path,
    *,
    step: PositiveInt = 100,
    first: PositiveInt | None = None,
    longest: PositiveInt = 1000,
    positions: PositiveInt = 1000,
    **text: Any,
) -> dict[str, Any]:
    """Compares how much context some models can use, as `txl recl` does.

    Args:
        models: By the names that the plots show.
        out: The folder for `recl.json` and two plots.
        step: The tokens between the contexts that are tried.
        first: The shortest context; by default, one step.
        longest: The longest context.
        positions: How many tokens are scored.
        **text: Which text to read, as for `evaluate`.

    Returns:
        The content of `recl.json`. Its "recl" has, for each fraction r, a length for each model.

    Example:
        >>> recl({"demo": load("runs/demo")}, "recl", step=8, longest=16, positions=10)["recl"]
    """
    contexts = range(first or step, longest + 1, step)
    if not models or len(contexts) < 2:
        raise UserError("RECL needs a model, and two contexts or more: raise --longest.")
    names = list(models)
    leader, *others = models.values()
    if any(model.tokenizer.fingerprint != leader.tokenizer.fingerprint for model in others):
        raise UserError("The models have different vocabularies, so their losses do not compare.")
    choice = TextChoice(**text)
    tokens, _ = open_text(leader, choice)
    for model in others if choice.text is None and not choice.data else ():
        if model.config.data.paths == leader.config.data.paths:
            own_corpora(model)  # refuses one that has been prepared anew
    targets = measure.choose_targets(tokens, contexts[-1], positions)
    (out := files.output_path(out)).mkdir(parents=True, exist_ok=True)

    losses = np.empty((len(models), len(contexts), len(targets)))
    with console.progress("contexts", len(models) * sum(contexts)) as bar:
        for i, model in enumerate(models.values()):
            for j, context in enumerate(contexts):
                with model.eval_mode():
                    losses[i, j] = measure.losses_given(model, tokens, targets, context)
                if not np.isfinite(losses[i, j]).all():  # the group's baseline would be NaN
                    raise UserError(f"The weights of {names[i]} have diverged. Leave it out.")
                bar.advance(context)
    lengths = {r: measure.effective_lengths(losses, contexts, r) for r in measure.FRACTIONS}
    gains = {r: measure.relative_gains(losses, r) for r in measure.FRACTIONS}
    perplexities = np.exp(losses.mean(axis=2))

    summary = {"models": names, "contexts": list(contexts), "positions": len(targets)}
    summary |= {"recl": lengths, "perplexity": perplexities.tolist()}
    (out / "recl.json").write_text(json.dumps(summary, indent=1) + "\n")
    (out / "gain.png").write_bytes(plots.gain_plot(names, contexts, gains))
    (out / "perplexity.png").write_bytes(plots.perplexity_plot(names, contexts, perplexities))
    return summary
