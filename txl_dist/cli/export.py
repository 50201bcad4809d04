"""Write a small folder with a model's weights, config and vocabulary."""

import argparse

from txl_dist import console, files
from txl_dist.cli.arguments import add_out, add_trust_code, whole_number
from txl_dist.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models",
        nargs="+",
        metavar="MODEL",
        help="a run folder, a checkpoint or an export; the weights of several are averaged",
    )
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--best", action="store_true", help="a run's best checkpoint")
    which.add_argument(
        "--average", type=whole_number(1), metavar="N", help="a run's N newest checkpoints"
    )
    parser.add_argument(
        "--format", choices=["txl", "hf"], default="txl", help="hf is for transformers"
    )
    add_trust_code(parser)
    add_out(parser)


def run(args: argparse.Namespace) -> None:
    from txl_dist.checkpoint.store import CheckpointStore, open_model

    if args.format == "hf":
        from txl_dist.hf.export import export
    else:
        from txl_dist.checkpoint.export import export

    paths = args.models
    if args.average:
        paths = []
        for folder in args.models:
            found = CheckpointStore(files.user_path(folder)).not_diverged()
            if len(found) < args.average:
                raise UserError(
                    f"{folder} has {len(found)} checkpoint(s), not {args.average}. "
                    "checkpoint.keep decides how many a run keeps."
                )
            paths += found[: args.average]
    models = [open_model(path, best=args.best) for path in paths]
    for model in models:
        model.import_layer(args.trust_code)
    export(models, args.out, args.overwrite)
    console.result(f"{args.out}: from {', '.join(str(model.folder) for model in models)}")
