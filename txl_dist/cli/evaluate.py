"""Score a model on a split of a corpus, or on any text.

The first token is context, and every other is scored once. Under a launcher, the ranks share
the eval.lanes pieces of the text, and the result stays the same.
"""

import argparse
import json
import math
from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from txl_dist import console, files
from txl_dist.cli.arguments import (
    add_local_rank,
    add_model,
    add_text,
    open_language_model,
    open_split,
    open_text,
    own_corpora,
    print_json,
    reading_options,
)
from txl_dist.cli.ranks import ranks
from txl_dist.config import EvalConfig
from txl_dist.console import log
from txl_dist.data.sources.paths import find_files
from txl_dist.errors import UserError

if TYPE_CHECKING:
    from txl_dist.cluster.group import Group
    from txl_dist.data.corpus import Tokens
    from txl_dist.inference.evaluate import Score
    from txl_dist.inference.language_model import LanguageModel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_text(parser)
    parser.add_argument(
        "--lines", action="store_true", help="score each line of --text alone; prints JSON Lines"
    )
    parser.add_argument(
        "--per-token",
        type=files.output_path,
        metavar="FILE",
        help="write each token's loss, as JSON Lines",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_local_rank(parser)


def run(args: argparse.Namespace) -> None:
    if args.lines and (args.per_token or not args.text):
        raise UserError("--lines needs --text, and does not go with --per-token.")
    with ranks() as group:
        with group.sync_errors():
            if (
                args.text
                and group.world_size > 1
                and not all(map(Path.is_file, find_files([args.text])))
            ):
                raise UserError(f"{args.text} is a pipe, which ranks cannot share. Name a file.")
        model = open_language_model(args.model, args.overrides, group, args)
        (_score_lines if args.lines else _score_whole)(args, model, group)


def _score_whole(args: argparse.Namespace, model: "LanguageModel", group: "Group") -> None:
    from txl_dist.data.mixture import share_lanes
    from txl_dist.inference.dynamic import dynamic_lr
    from txl_dist.inference.evaluate import weighted

    settings = model.config.resolved_eval()
    if settings.dynamic:
        rate = dynamic_lr(model.config.model, settings)
        settings = settings.model_copy(update={"lanes": 1, "dynamic_lr": rate})
        if group.world_size > 1:
            log.warning("eval.dynamic reads the text in one piece, so only rank 0 works.")
    elif settings.lanes < group.world_size:
        log.warning(
            f"eval.lanes={settings.lanes} leaves some of the {group.world_size} ranks idle."
        )
    mix = model.config.data.mix
    if mix and not (args.text or args.data or args.per_token):
        with group.sync_errors():
            texts = [open_split(part, args.split) for part in own_corpora(model)]
        scored = [_score(args, model, settings, group, *pair) for pair in texts]
        scores, reports = zip(*scored, strict=True)
        lanes = share_lanes(list(mix.values()), model.config.train.batch_size)
        report = _numbers(weighted(scores, lanes)) | {"corpora": reports}
    else:
        with group.sync_errors():
            text, about = open_text(args, model, args.model)
        _, report = _score(args, model, settings, group, text, about)

    report["evaluation"] = "dynamic" if settings.dynamic else "static"
    unused = {"every", "valid_tokens", "sample_tokens", "dynamic"}
    unused |= set() if settings.dynamic else {"dynamic_lr", "dynamic_decay"}
    report |= settings.model_dump(exclude=unused)
    if args.json:
        print_json(report)
        return
    corpora = report.pop("corpora", [])
    blocks = (
        "\n".join(f"{k:<18}{_readable(v)}" for k, v in own.items()) for own in (report, *corpora)
    )
    console.result("\n\n".join(blocks))


def _score(
    args: argparse.Namespace,
    model: "LanguageModel",
    settings: EvalConfig,
    group: "Group",
    text: "Tokens",
    about: dict[str, Any],
) -> tuple["Score", dict[str, Any]]:
    """One text's score, and what to report of it."""
    from txl_dist.inference.evaluate import evaluate, perplexity
    from txl_dist.inference.per_token import per_token_file

    tokenizer = model.tokenizer
    recording: Any = nullcontext()
    if args.per_token:
        recording = per_token_file(args.per_token, text, tokenizer, group)
    with recording as record:
        score = evaluate(model.model, text, settings, group, record=record, tokenizer=tokenizer)

    report = _numbers(score) | about
    if tokenizer.content == "sound":
        report["bits_per_sample"] = score.bits_per_token
    if tokenizer.unknown is not None:
        report["unknown_tokens"] = score.unknown
    if args.text and score.unknown:
        log.warning(
            f"{score.unknown / score.tokens:.1%} of the tokens were scored as the unknown one, so "
            "the scores do not compare with another vocabulary's."
        )
    if not math.isfinite(score.loss):
        log.warning("The loss is not a number: the model's weights have diverged.")
    if "words" in about:
        report["word_ppl"] = perplexity(score.nats / about["words"])
    return score, report


def _numbers(score: "Score") -> dict[str, Any]:
    names = ("tokens", "loss", "bits_per_token", "bpc", "bpb", "no_bpb", "ppl", "tokens_per_s")
    return {name: value for name in names if (value := getattr(score, name)) is not None}


def _score_lines(args: argparse.Namespace, model: "LanguageModel", group: "Group") -> None:
    from txl_dist.data.prepare.tokenize import pieces_of, sources_of
    from txl_dist.inference.lines import score_lines, split_lines

    sources = sources_of(args.text, model.tokenizer, **reading_options(args))
    documents = pieces_of(sources, model.tokenizer)
    lines = chain.from_iterable(map(split_lines, documents))
    settings = model.config.resolved_eval()
    scores = score_lines(model.model, model.tokenizer, settings, lines, group)
    for number, score in enumerate(scores, start=1):
        report = {"line": number, **score._asdict()}
        if (unknown := model.tokenizer.unknown) is not None:  # they make a line look likelier
            report["unknown_tokens"] = model.tokenizer.encode(score.text).tolist().count(unknown)
        print_json(report)


def _readable(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.4f}" if value < 1000 else f"{value:,.0f}"
    if type(value) is int:
        return f"{value:,}"
    return value if isinstance(value, str) else json.dumps(value)
