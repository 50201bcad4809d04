"""`txl eval`: a model's scores on a text, with all that a reader needs to compare them."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import InstanceOf

from txl_dist import files
from txl_dist.analysis.positions import LossByPosition
from txl_dist.api.arguments import checked_arguments
from txl_dist.api.reading import Reading, TextChoice
from txl_dist.api.reports import report_folder, write_csv
from txl_dist.api.texts import open_split, open_text, own_corpora
from txl_dist.cluster.group import Group
from txl_dist.config import EvalConfig
from txl_dist.console import log
from txl_dist.data.corpus import Tokens
from txl_dist.data.mixture import share_lanes
from txl_dist.data.prepare.tokenize import sources_of
from txl_dist.data.sources.paths import find_files
from txl_dist.errors import UserError
from txl_dist.inference import evaluate as scoring
from txl_dist.inference.dynamic import dynamic_lr
from txl_dist.inference.evaluate import Score, perplexity, weighted
from txl_dist.inference.language_model import LanguageModel
from txl_dist.inference.lines import score_lines, split_lines
from txl_dist.inference.per_token import per_token_file


@checked_arguments
def evaluate(
    model: InstanceOf[LanguageModel],
    *,
    per_token: str | Path | None = None,
    by_position: bool = False,
    out: str | Path | None = None,
    group: InstanceOf[Group] | None = None,
    **text: Any,
) -> dict[str, Any]:
    """Scores a split of a corpus, or a file, as `txl eval` does.

    Args:
        model: As `load` returns it, with any `eval` keys.
        per_token: A file for each token's loss, as JSON Lines.
        by_position: Adds "by_position": the mean loss by a token's position in its document.
        out: With `by_position`, a folder for `by_position.csv` and its plot.
        group: The ranks that share the work; by default, this process alone.
        **text: `split="test"`, another corpus as `data=`, or a file as `text=` with any options for
            reading it. By default it is the validation split of the model's own corpus.

    Returns:
        What `txl eval --json` prints: the scores, the text's name and the settings.

    Example:
        >>> evaluate(load("runs/demo"), text="README.md")["bpb"]
    """
    choice = TextChoice(**text)
    group = group or Group(device=model.model.device)
    _refuse_shared_pipe(choice.text, group)
    settings = _settings(model, group)
    if out and not by_position:
        raise UserError("--out is for --by-position, or for a list such as eval.mem_len=0,64,256.")
    folder = group.run_on_rank0(lambda: report_folder(out)) if out else None
    mix = model.config.data.mix
    if mix and not (choice.text or choice.data or per_token or by_position):
        with group.sync_errors():
            texts = [open_split(part, choice.split) for part in own_corpora(model)]
        scores, reports = zip(*(_score(model, settings, group, *own) for own in texts), strict=True)
        lanes = share_lanes(list(mix.values()), model.config.train.batch_size)
        report = _numbers(weighted(scores, lanes)) | {"corpora": reports}
    else:
        with group.sync_errors():
            tokens, about = open_text(model, choice)
        _, report = _score(model, settings, group, tokens, about, per_token, by_position)

    report["evaluation"] = "dynamic" if settings.dynamic else "static"
    unused = {"every", "valid_tokens", "sample_tokens", "dynamic"}
    unused |= set() if settings.dynamic else {"dynamic_lr", "dynamic_decay"}
    report |= settings.model_dump(exclude=unused)
    if folder and group.is_rank0:
        write_by_position(folder, "mem_len", [report])
    return report


def write_by_position(folder: Path, key: str, reports: Sequence[dict[str, Any]]) -> None:
    """The table and the plot of reports that differ in `key`."""
    from txl_dist.analysis.curves import position_plot  # matplotlib is slow to import

    rows = [{key: own[key]} | row for own in reports for row in own["by_position"]]
    write_csv(folder / "by_position.csv", rows)
    curves = {f"eval.{key}={own[key]}": own["by_position"] for own in reports}
    (folder / "by_position.png").write_bytes(position_plot(curves))


def evaluate_lines(
    model: LanguageModel, path: str, reading: Reading, group: Group
) -> Iterator[dict[str, Any]]:
    """`txl eval --lines`: `LanguageModel.score_lines` on a file, shared among the ranks."""
    _refuse_shared_pipe(path, group)
    tokenizer = model.tokenizer
    sources = sources_of(path, tokenizer, **reading.for_sources())
    documents = (tokenizer.pieces(own.blocks, own.name, own.encoding) for own in sources)
    lines = chain.from_iterable(map(split_lines, documents))
    scores = score_lines(model.model, tokenizer, model.config.resolved_eval(), lines, group)
    with model.eval_mode():
        for number, score in enumerate(scores, start=1):
            report = {"line": number, **score._asdict()}
            if (unknown := tokenizer.unknown) is not None:  # they make a line look likelier
                report["unknown_tokens"] = tokenizer.encode(score.text).tolist().count(unknown)
            yield report


def _refuse_shared_pipe(text: str | Path | None, group: Group) -> None:
    with group.sync_errors():
        if text and group.world_size > 1 and not all(map(Path.is_file, find_files([text]))):
            raise UserError(f"{text} is a pipe, which ranks cannot share. Name a file.")


def _settings(model: LanguageModel, group: Group) -> EvalConfig:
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
    return settings


def _score(
    model: LanguageModel,
    settings: EvalConfig,
    group: Group,
    text: Tokens,
    about: dict[str, Any],
    per_token: str | Path | None = None,
    by_position: bool = False,
) -> tuple[Score, dict[str, Any]]:
    """One text's score, and what to report of it."""
    tokenizer = model.tokenizer
    with group.sync_errors():
        positions = LossByPosition(text) if by_position else None
    recorders: list[scoring.Recorder] = [positions.record] if positions else []

    def record(offset: int, losses: np.ndarray) -> None:
        for recorder in recorders:
            recorder(offset, losses)

    with ExitStack() as stack, model.eval_mode():
        if per_token:
            file = per_token_file(files.output_path(per_token), text, tokenizer, group)
            recorders.append(stack.enter_context(file))
        score = scoring.evaluate(
            model.model, text, settings, group, record=record, tokenizer=tokenizer
        )

    report = _numbers(score) | about | ({"by_position": positions.rows(group)} if positions else {})
    if tokenizer.content == "sound":
        report["bits_per_sample"] = score.bits_per_token
    if tokenizer.unknown is not None:
        report["unknown_tokens"] = score.unknown
    if "text" in about and score.unknown:
        log.warning(
            f"{score.unknown / score.tokens:.1%} of the tokens were scored as the unknown one, so "
            "the scores do not compare with another vocabulary's."
        )
    if not math.isfinite(score.loss):
        log.warning("The loss is not a number: the model's weights have diverged.")
    if "words" in about:
        report["word_ppl"] = perplexity(score.nats / about["words"])
    return score, report


def _numbers(score: Score) -> dict[str, Any]:
    names = ("tokens", "loss", "bits_per_token", "bpc", "bpb", "no_bpb", "ppl", "tokens_per_s")
    return {name: value for name in names if (value := getattr(score, name)) is not None}
