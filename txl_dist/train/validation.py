"""Validation during training. It scores a gathered copy of the weights, as `txl eval` would."""

import math

from txl_dist.analysis.attention import observe
from txl_dist.checkpoint.format import WEIGHTS
from txl_dist.cluster.group import Group
from txl_dist.cluster.stop import STOP
from txl_dist.inference.evaluate import evaluate
from txl_dist.inference.frozen import frozen_model
from txl_dist.inference.generate import Sampling
from txl_dist.inference.language_model import LanguageModel
from txl_dist.train.plan import RunPlan
from txl_dist.train.report import Reporter
from txl_dist.train.state import TrainState

PROMPT_TOKENS = 32


def validate(state: TrainState, plan: RunPlan, group: Group, report: Reporter) -> float | None:
    """Logs and returns the loss. A stop request cuts it short, and then there is none."""
    config, text = plan.config, plan.corpus.split("valid")
    weights = state.average.weights or state.engine.tensors(WEIGHTS)
    model = frozen_model(config, weights, group.device, plan.eval_attention)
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
    report.validation(state.step, score)

    if config.log.attention and math.isfinite(score.loss):
        report.attention(
            state.step, lambda: observe(model, config.resolved_eval(), text, segments=2)
        )
    if config.eval.sample_tokens and math.isfinite(score.loss):
        frozen = LanguageModel(model, plan.corpus.tokenizer, config)
        prompt = frozen.tokenizer.decode(text.read(0, PROMPT_TOKENS).tolist())
        sampling = Sampling(seed=config.run.seed)
        sample = group.on_leader(
            lambda: frozen.generate(prompt, config.eval.sample_tokens, sampling)
        )
        report.text(state.step, "sample", f"{prompt.decode(errors='replace')}\u2502{sample}")
    return score.loss
