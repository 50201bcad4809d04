"""`txl eval` with a list of lengths, and `txl recall`: what a model gains from its memory."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import InstanceOf, NonNegativeInt, PositiveInt

from txl_dist import console
from txl_dist.analysis.recall import Passkeys, reach_of, recall_at
from txl_dist.api.arguments import checked_arguments
from txl_dist.api.evaluate import evaluate, write_by_position
from txl_dist.api.reading import TextChoice
from txl_dist.api.reports import report_folder, write_csv
from txl_dist.api.texts import open_split, open_text, own_corpora
from txl_dist.cluster.group import Group
from txl_dist.config import build_config
from txl_dist.data.corpus import Tokens
from txl_dist.data.sources.paths import find_files
from txl_dist.errors import UserError
from txl_dist.inference.capacity import check_fits
from txl_dist.inference.language_model import LanguageModel

SHORTEST_DISTANCE = 32
SCORES = ("tokens", "loss", "ppl", "bpc", "bpb")


@checked_arguments
def sweep(
    model: InstanceOf[LanguageModel],
    key: Literal["mem_len", "cmem_len", "tgt_len"],
    lengths: Sequence[NonNegativeInt],
    *,
    out: str | Path | None = None,
    by_position: bool = False,
    group: InstanceOf[Group] | None = None,
    **text: Any,
) -> list[dict[str, Any]]:
    """Scores a text at each of several lengths, as `txl eval eval.mem_len=0,64,256` does.

    Args:
        model: As `load` returns it.
        key: The key of the `eval` section that varies.
        lengths: Its values.
        out: A folder for `by_KEY.csv` and its plot.
        by_position: Also gives each length's loss by position in the document.
        group: The ranks that share the work; by default, this process alone.
        **text: Which text to read, as for `evaluate`.

    Returns:
        For each length, what `evaluate` returns.

    Example:
        >>> [own["loss"] for own in sweep(load("runs/demo"), "mem_len", [0, 64], text="README.md")]
    """
    group = group or Group(device=model.model.device)
    if not lengths or len(set(lengths)) < len(lengths):
        raise UserError(f"Give each length of eval.{key} once.")
    configs = [build_config(model.config.flat() | {f"eval.{key}": own}) for own in lengths]
    with group.sync_errors():
        for config in configs:
            check_fits(config.model, config.resolved_eval(), group.device)
        if text.get("text") and not all(map(Path.is_file, find_files([text["text"]]))):
            raise UserError(f"{text['text']} is a pipe, which can be read only once. Name a file.")
        folder = report_folder(out) if out and group.is_rank0 else None
    reports = [
        evaluate(replace(model, config=config), by_position=by_position, group=group, **text)
        for config in configs
    ]
    if folder:
        from txl_dist.analysis.curves import sweep_plot  # matplotlib is slow to import

        write_csv(folder / f"by_{key}.csv", sweep_table(key, reports))
        (folder / f"by_{key}.png").write_bytes(sweep_plot(key, reports))
        if by_position:
            write_by_position(folder, key, reports)
    return reports


def sweep_table(key: str, reports: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{name: own[name] for name in (key, *SCORES) if name in own} for own in reports]


@checked_arguments
def recall(
    model: InstanceOf[LanguageModel],
    out: str | Path | None = None,
    *,
    distances: Sequence[PositiveInt] = (),
    trials: PositiveInt = 16,
    seed: NonNegativeInt = 0,
    **text: Any,
) -> dict[str, Any]:
    """Measures how far back a model recalls a passkey, as `txl recall` does.

    Args:
        model: As `load` returns it.
        out: A folder for `recall.csv` and `recall.png`.
        distances: In tokens. By default they double, up to four times what a layer sees.
        trials: The keys that are tried at each distance.
        seed: Decides the keys and the text around them.
        **text: That text, as for `evaluate`. A model without a corpus gets one plain sentence.

    Returns:
        In "by_distance", each distance's share of keys `recalled` and their `key_loss` in nats.
        Beside it are the `guessing_loss`, and the reach of the `memory` and of `all_layers`.

    Example:
        >>> recall(load("runs/demo"), distances=[32, 64], trials=2)["by_distance"]
    """
    reach, keys = reach_of(model), Passkeys(model.tokenizer)
    filler = _filler(model, TextChoice(**text), keys)
    longest = max(4 * (reach.memory + reach.segment), 2 * SHORTEST_DISTANCE)
    doubling = [1 << n for n in range(longest.bit_length()) if 1 << n >= SHORTEST_DISTANCE]
    distances = sorted(set(distances or doubling))
    if trials * distances[-1] > 1 << 27:
        raise UserError(
            f"{trials:,} trials at {distances[-1]:,} tokens are too many. Lower either."
        )
    folder = out and report_folder(out)
    rows = []
    with console.progress("tokens", trials * sum(distances)) as bar, model.eval_mode():
        for distance in distances:
            rows.append(recall_at(model, keys, filler, distance, trials, seed))
            bar.advance(trials * distance)
    if isinstance(folder, Path):
        from txl_dist.analysis.curves import recall_plot

        write_csv(folder / "recall.csv", rows)
        (folder / "recall.png").write_bytes(recall_plot(rows, reach, keys.guessing_loss))
    facts = {"trials": trials, "guessing_loss": keys.guessing_loss}
    return facts | {"memory": reach.memory, "all_layers": reach.all_layers, "by_distance": rows}


def _filler(model: LanguageModel, choice: TextChoice, keys: Passkeys) -> Tokens:
    if choice.text is not None or choice.data:
        return open_text(model, choice)[0]
    if model.config.data.paths:
        return open_split(own_corpora(model)[0], choice.split)[0]
    return keys.plain_filler()
