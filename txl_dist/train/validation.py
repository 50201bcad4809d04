"""Validation during training. It scores a gathered copy of the weights, as `txl eval` would."""

import math

from txl_dist.analysis.attention import observe
from txl_dist.checkpoint.format import WEIGHTS
from txl_dist.cluster.group import Group
from txl_dist.cluster.stop import STOP
from txl_dist.config import Config
from txl_dist.data.corpus import Corpus
from txl_dist.inference.evaluate import evaluate
from txl_dist.inference.generate import Sampling
from txl_dist.inference.language_model import LanguageModel, frozen_model
from txl_dist.train.checkpointing.state import TrainState
from txl_dist.train.metrics.logger import MetricsLogger

PROMPT_TOKENS = 32


def validate(
    state: TrainState,
    config: Config,
    corpus: Corpus,
    attention: str,
    group: Group,
    logger: MetricsLogger,
) -> float | None:
    """Logs and returns the loss. A stop request cuts it short, and then there is none."""
    text = corpus.split("valid")
    weights = state.average.weights or state.engine.full_state(WEIGHTS)
    model = frozen_model(config, weights, group.device, attention)
    score = evaluate(
        model,
        text,
        config.resolved_eval(),
        group,
        limit=config.eval.valid_tokens,
        interrupted=lambda: STOP.reason is not None,
    )
    if score is None:
        return None
    logger.validation(state.step, score)

    if config.log.attention and math.isfinite(score.loss):
        logger.attention(
            state.step, lambda: observe(model, config.resolved_eval(), text, segments=2)
        )
    if config.eval.sample_tokens and math.isfinite(score.loss):
        frozen = LanguageModel(model, corpus.tokenizer, config)
        prompt = frozen.tokenizer.decode(text.read(0, PROMPT_TOKENS).tolist())
        sampling = Sampling(seed=config.run.seed)
        sample = group.run_on_rank0(
            lambda: frozen.generate(prompt, config.eval.sample_tokens, sampling)
        )
        logger.text(state.step, "sample", f"{prompt.decode(errors='replace')}\u2502{sample}")
    return score.loss
