"""Compare how much context a group of models can use: the relative effective context length.

Prints the table, and writes it with two plots. The lengths are relative to the group, so they
mean something only beside each other.
"""

import argparse
import json
from pathlib import Path

from txl_dist import console, files
from txl_dist.cli.arguments import (
    add_model_options,
    add_text,
    open_language_model,
    open_text,
    own_corpora,
    whole_number,
)
from txl_dist.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("words", nargs="+", metavar="MODEL", help="and any eval.key=value, for all")
    add_model_options(parser)
    add_text(parser)
    number = whole_number(1)
    parser.add_argument("--step", type=number, default=100, help="between contexts (default: 100)")
    parser.add_argument("--first", type=number, help="the shortest context (default: one step)")
    parser.add_argument("--longest", type=number, default=1000, help="default: 1000")
    parser.add_argument(
        "--positions", type=number, default=1000, help="tokens scored (default: 1000)"
    )
    parser.add_argument(
        "--out", type=files.output_path, default=Path("recl"), metavar="DIR", help="default: recl"
    )


def run(args: argparse.Namespace) -> None:
    import numpy as np

    from txl_dist.analysis import plots, recl
    from txl_dist.cluster.group import Group

    overrides = [word for word in args.words if word.startswith("eval.") and "=" in word]
    names = [word for word in args.words if word not in overrides]
    contexts = range(args.first or args.step, args.longest + 1, args.step)
    if not names or len(contexts) < 2:
        raise UserError("RECL needs a model, and two contexts or more: raise --longest.")
    models = [open_language_model(name, overrides, Group(), args) for name in names]
    if len({model.tokenizer.fingerprint for model in models}) > 1:
        raise UserError("The models have different vocabularies, so their losses do not compare.")
    text, _ = open_text(args, models[0], names[0])
    for model in models[1:] if args.text is None and not args.data else ():
        if model.config.data.paths == models[0].config.data.paths:
            own_corpora(model)
    targets = recl.choose_targets(text, contexts[-1], args.positions)
    args.out.mkdir(parents=True, exist_ok=True)

    losses = np.empty((len(models), len(contexts), len(targets)))
    with console.progress("contexts", len(models) * sum(contexts)) as bar:
        for i, model in enumerate(models):
            for j, context in enumerate(contexts):
                losses[i, j] = recl.losses_given(model, text, targets, context)
                if not np.isfinite(losses[i, j]).all():  # the group's baseline would be NaN
                    raise UserError(f"The weights of {names[i]} have diverged. Leave it out.")
                bar.advance(context)
    lengths = {r: recl.effective_lengths(losses, contexts, r) for r in recl.FRACTIONS}
    gains = {r: recl.relative_gains(losses, r) for r in recl.FRACTIONS}
    perplexities = np.exp(losses.mean(axis=2))

    summary = {"models": names, "contexts": list(contexts), "positions": len(targets)}
    summary |= {"recl": lengths, "perplexity": perplexities.tolist()}
    (args.out / "recl.json").write_text(json.dumps(summary, indent=1) + "\n")
    (args.out / "gain.png").write_bytes(plots.gain_plot(names, contexts, gains))
    (args.out / "perplexity.png").write_bytes(plots.perplexity_plot(names, contexts, perplexities))
    bounds = {contexts[0]: f"at most {contexts[0]}", None: f"{contexts[-1]} or more"}
    rows = [
        {"model": name, **{f"r = {r}": bounds.get(own[i], own[i]) for r, own in lengths.items()}}
        for i, name in enumerate(names)
    ]
    console.table(f"RECL in tokens; plots are in {args.out}", rows)
