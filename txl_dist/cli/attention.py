"""Draw where a model attends: by head and distance, one head's map, and its score's four terms."""

import argparse
from pathlib import Path

from txl_dist import console, files
from txl_dist.cli.arguments import add_model, add_text, open_language_model, open_text, whole_number
from txl_dist.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_text(parser)
    parser.add_argument("--layer", type=whole_number(0), help="from 0 (default: the last)")
    parser.add_argument("--head", type=whole_number(0), default=0, help="from 0 (default: 0)")
    parser.add_argument(
        "--segments", type=whole_number(1), default=8, help="to average over (default: 8)"
    )
    parser.add_argument(
        "--out",
        type=files.output_path,
        default=Path("attention"),
        metavar="DIR",
        help="default: attention",
    )


def run(args: argparse.Namespace) -> None:
    import numpy as np

    from txl_dist.analysis import plots
    from txl_dist.analysis.attention import head_map, observe, score_terms
    from txl_dist.cluster.group import Group
    from txl_dist.inference.dynamic import refuse_dynamic

    frozen = open_language_model(args.model, args.overrides, Group(), args)
    refuse_dynamic(frozen.config.eval)
    shape = frozen.config.model
    layer = shape.n_layer - 1 if args.layer is None else args.layer
    if layer >= shape.n_layer or args.head >= shape.n_head:
        raise UserError(
            f"--layer goes up to {shape.n_layer - 1}, and --head up to {shape.n_head - 1}."
        )
    text, _ = open_text(args, frozen, args.model)
    args.out.mkdir(parents=True, exist_ok=True)

    seen = observe(frozen.model, frozen.config.resolved_eval(), text, args.segments)
    labels = list(map(frozen.tokenizer.label, seen.last_tokens))
    (args.out / "distance.png").write_bytes(plots.distance_plot(seen))
    (args.out / "head.png").write_bytes(plots.head_plot(seen, layer, args.head, labels))
    (args.out / "terms.png").write_bytes(plots.terms_plot(seen, layer, args.head))
    np.savez_compressed(
        args.out / "attention.npz",
        by_distance=seen.by_distance,
        head=head_map(seen.last[layer], args.head),
        terms=np.stack(list(score_terms(seen.last[layer], args.head))),
        ids=seen.last_tokens,
        labels=labels,
    )
    shares = ", ".join(f"{part} {share:.1%}" for part, share in seen.shares.items())
    console.result(f"Share of attention: {shares}\nImages and their arrays are in {args.out}")
