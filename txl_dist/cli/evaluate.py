"""Score a model on a split of a corpus."""

import argparse

from txl_dist import console
from txl_dist.cli.arguments import add_local_rank, add_model, print_json, with_eval_overrides
from txl_dist.cli.ranks import ranks
from txl_dist.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--split", choices=["valid", "test"], default="valid")
    parser.add_argument("--data", metavar="DIR", help="a corpus other than the one trained on")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_local_rank(parser)


def run(args: argparse.Namespace) -> None:
    from txl_dist.checkpoint.format import WEIGHTS
    from txl_dist.checkpoint.store import open_model
    from txl_dist.data.locate import open_corpus
    from txl_dist.inference.evaluate import evaluate
    from txl_dist.inference.frozen import frozen_model

    with ranks() as group:
        saved = open_model(args.model, group, best=args.best)
        with group.together():
            config = with_eval_overrides(saved.config, args.overrides)
            corpus = open_corpus(args.data or config.data.path)
            if corpus.tokenizer.fingerprint != saved.tokenizer.fingerprint:
                raise UserError(f"{corpus.folder} and the model have different vocabularies.")
            model = frozen_model(config, saved.tensors(WEIGHTS), group.device)
        score = evaluate(model, corpus.split(args.split), config.resolved_eval(), group)
        assert score is not None
        names = ("tokens", "loss", "bpc", "ppl", "tokens_per_s")
        if args.json:
            print_json({name: getattr(score, name) for name in names})
        else:
            console.result("\n".join(f"{name:<13}{getattr(score, name):,g}" for name in names))
