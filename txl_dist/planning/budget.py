"""A run's length in steps, in tokens and in passes over its text."""

import math
from fractions import Fraction

from txl_dist.config import Config, build_config
from txl_dist.data.corpus import Corpus
from txl_dist.data.mixture import Part, parts_of
from txl_dist.urls import public_url

MANY_PASSES = 10


def in_steps(config: Config, corpus: Corpus | None) -> Config:
    """The config with `train.tokens` or `train.epochs` as the fewest steps that reach it."""
    train = config.train
    tokens: Fraction | int | None = train.tokens
    if train.epochs:
        assert corpus
        size = sum(len(part.corpus.split("train")) for part in parts_of(corpus, train.batch_size))
        tokens = Fraction(str(train.epochs)) * size
    if tokens is None:
        return config
    steps = math.ceil(Fraction(tokens, train.batch_size * train.tgt_len))
    budget = {"train.steps": steps, "train.tokens": None, "train.epochs": None}
    return build_config(config.flat() | budget)


def passes_over(part: Part, config: Config) -> float:
    """How often the whole run reads a corpus's training split."""
    train = config.train
    return train.steps * train.tgt_len * len(part.lanes) / len(part.corpus.split("train"))


def passes_by_corpus(config: Config, corpus: Corpus | None) -> dict[str, float]:
    parts = parts_of(corpus, config.train.batch_size) if corpus else []
    return {public_url(part.corpus.location): passes_over(part, config) for part in parts}


def overfitting_warnings(config: Config, corpus: Corpus | None) -> list[str]:
    return [
        f"The run makes {in_words(passes)} over {name} without dropout, so it will probably learn "
        "that text by heart. Shorten the run, add text, or set model.dropout."
        for name, passes in passes_by_corpus(config, corpus).items()
        if passes > MANY_PASSES and not config.model.dropout
    ]


def as_duration(hours: float) -> str:
    if hours >= 1:
        return f"{hours:,.2f} hours"
    return f"{60 * hours:.1f} minutes" if hours >= 1 / 60 else f"{3600 * hours:.1f} seconds"


def in_words(passes: float) -> str:
    return f"{passes:,.0f} passes" if passes >= 100 else f"{passes:.3g} passes"
