"""Relative effective context length (Dai et al. 2019). docs/analysis.md defines it."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from txl_dist.data.corpus import Tokens
from txl_dist.errors import UserError
from txl_dist.inference.language_model import LanguageModel
from txl_dist.inference.streams import open_stream, receptive_field

FRACTIONS = (0.1, 0.5, 1.0)
LEAST_GAIN = 0.01
LANES_AT_ONCE = 64


def relative_gains(losses: np.ndarray, fraction: float) -> np.ndarray:
    """From losses [models, contexts, positions], the gain [models, contexts - 1] of each step."""
    gains = []
    for context in range(losses.shape[1] - 1):
        baseline = losses[:, context].min(axis=0)
        hardest = np.argsort(-baseline, kind="stable")[: max(round(fraction * len(baseline)), 1)]
        with_more = np.minimum(baseline[hardest], losses[:, context + 1, hardest]).mean(axis=1)
        gains.append(-np.expm1(with_more - baseline[hardest].mean()))
    return np.stack(gains, axis=1)


def effective_lengths(
    losses: np.ndarray, contexts: Sequence[int], fraction: float
) -> list[int | None]:
    """Each model's RECL; None if it still gains at the longest context tried."""
    return [
        next((c for c, gain in zip(contexts, gains, strict=False) if gain < LEAST_GAIN), None)
        for gains in relative_gains(losses, fraction)
    ]


def choose_targets(text: Tokens, longest_context: int, count: int) -> np.ndarray:
    """Offsets spread evenly over the text, each with the longest context before it."""
    if len(text) <= longest_context:
        raise UserError(
            f"The text has {len(text):,} tokens: too few for --longest {longest_context}."
        )
    return np.unique(np.linspace(longest_context, len(text) - 1, count).astype(np.int64))


@torch.inference_mode()
def losses_given(
    frozen: LanguageModel, text: Tokens, targets: np.ndarray, context: int
) -> np.ndarray:
    """The loss on each target when the model, from empty memory, reads only `context` tokens.

    Segments are laid so that the last one ends just before the target, whatever the context.
    """
    # A model without memory then has the same window as it would when sliding.
    changes = {"zero_memory": False, "sliding": False}
    settings = frozen.config.resolved_eval().model_copy(update=changes)
    tgt_len, _ = settings.lengths
    shape = frozen.model.config
    if not shape.sink_len:  # or the context's first tokens matter however far back they are
        context = min(context, receptive_field(shape, frozen.model.compress, settings) + tgt_len)
    length = math.ceil(context / tgt_len) * tgt_len
    losses = []
    for batch in np.array_split(targets, math.ceil(len(targets) / LANES_AT_ONCE)):
        ids = torch.from_numpy(np.stack([text.read(at - length, length + 1) for at in batch]))
        starts = (torch.arange(length) == length - context).expand(len(batch), -1)
        last = open_stream(frozen.model, settings, len(batch)).read(ids[:, :-1], starts)[:, -1:]
        losses.append(frozen.model.softmax(last, ids[:, -1:])[:, 0].cpu())
    return torch.cat(losses).double().numpy()
