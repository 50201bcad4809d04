"""Validation during training. It scores a gathered copy of the weights, as `txl eval` would.

No fault in it ends the run: each is a warning.
"""

import math
import time
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from torch import Tensor

from txl_dist.analysis.attention import observe
from txl_dist.checkpoint.format import WEIGHTS, SavedModel
from txl_dist.cluster.background import in_background, wait_for_read
from txl_dist.cluster.group import Group
from txl_dist.cluster.progress import PROGRESS
from txl_dist.cluster.stop import PASSED_ON, STOP
from txl_dist.config import Config
from txl_dist.console import log, survived
from txl_dist.data.corpus import Corpus, Tokens
from txl_dist.data.mixture import parts_of
from txl_dist.data.shards import Chunk
from txl_dist.errors import StoppedError, TxlError, as_run_error
from txl_dist.inference.evaluate import Score, score_share, total_score, weighted
from txl_dist.inference.generate import Sampling, generate
from txl_dist.inference.language_model import LanguageModel, frozen_model
from txl_dist.model import TransformerXL
from txl_dist.train.checkpointing.state import TrainState
from txl_dist.train.metrics.logger import MetricsLogger

PROMPT_TOKENS = 32


class _BackgroundReads(Tokens):
    """The same text, but a read that stalls can be given up."""

    def __init__(self, text: Tokens) -> None:
        self._text = text
        self.byte_share = text.byte_share
        self.separator_share = text.separator_share
        self.no_bpb = text.no_bpb

    def __len__(self) -> int:
        return len(self._text)

    def read(self, offset: int, count: int) -> np.ndarray:
        read = in_background(lambda: self._text.read(offset, count))
        return wait_for_read(read, "the validation text")

    def _chunk_at(self, offset: int) -> tuple[Chunk, int]:
        return self._text._chunk_at(offset)  # for `starts`, once `read` has opened the shard


def validate(
    state: TrainState,
    config: Config,
    corpus: Corpus,
    attention: str,
    group: Group,
    logger: MetricsLogger,
) -> float | None:
    """Logs and returns the loss: NaN after a fault, and None if a stop request cuts it short."""
    started = time.monotonic()
    settings = config.resolved_eval()
    # All collectives come first, so that a rank that fails below leaves none waiting.
    whole = state.average.weights or state.engine.full_state(WEIGHTS)
    weights = {name: tensor.cpu() for name, tensor in whole.items()}
    try:
        ranks = state.engine.model.token_ranks
        model, score, scores = _score(weights, ranks, config, corpus, attention, group)
    except StoppedError:
        STOP.ask(PASSED_ON)
        return None
    except TxlError as error:
        log.warning(f"Step {state.step:,} was not validated, and training goes on. {error}")
        return math.nan
    logger.validation(state.step, score, scores, time.monotonic() - started)

    text = _BackgroundReads(parts_of(corpus, config.train.batch_size)[0].corpus.split("valid"))
    if group.is_rank0 and math.isfinite(score.loss):
        if config.log.attention:
            with survived("Attention was not logged."), suppress(StoppedError):
                logger.attention(state.step, observe(model, settings, text, segments=2))
        if config.eval.sample_tokens:
            with survived("No sample was logged."), suppress(StoppedError):
                frozen = LanguageModel(model, corpus.tokenizer, config)
                if rate := corpus.tokenizer.sample_rate:
                    logger.sound(
                        state.step, "sample", _sound(frozen, text.read(0, rate // 4)), rate
                    )
                else:
                    logger.text(state.step, "sample", _sample(frozen, text.read(0, PROMPT_TOKENS)))
    group.gather(None)  # or the others would count their wait for rank 0 as training time
    return score.loss


def validate_again(
    checkpoints: Sequence[SavedModel], config: Config, corpus: Corpus, attention: str, group: Group
) -> dict[int, float]:
    """By step, the losses of checkpoints whose own would not compare with this run's next."""
    parts = parts_of(corpus, config.train.batch_size)
    longest = max(len(part.corpus.split("valid")) for part in parts)
    losses = {}
    for saved in checkpoints if (config.eval.valid_tokens or longest) < longest - 1 else ():
        step = saved.training["step"]
        PROGRESS.mark(f"the validation of step {step:,}")
        with survived(f"Step {step:,} keeps a loss from the front of the validation split."):
            with group.sync_errors():
                weights, ranks = dict(saved.weights()), saved.token_ranks()
            losses[step] = _score(weights, ranks, config, corpus, attention, group)[1].loss
            log.info(f"step {step:,}: valid loss {losses[step]:.4f}, spread over the whole split")
    return {step: loss for step, loss in losses.items() if math.isfinite(loss)}


def _score(
    weights: dict[str, Tensor],
    token_ranks: Tensor | None,
    config: Config,
    corpus: Corpus,
    attention: str,
    group: Group,
) -> tuple[TransformerXL, Score, dict[str, Score]]:
    """The model, its score, and its score on each corpus. It empties `weights`, to save memory."""
    parts = parts_of(corpus, config.train.batch_size)
    settings = config.resolved_eval()
    with group.sync_errors(), as_run_error(f"Scoring on {group.names[group.rank]}"):
        model = frozen_model(config, weights, group.device, attention, token_ranks)
        weights.clear()
        texts = [_BackgroundReads(part.corpus.split("valid")) for part in parts]
        limit = config.eval.valid_tokens
        shares = [
            score_share(model, text, settings, group, limit, _go_on, corpus.tokenizer)
            for text in texts
        ]
    scores = {part.name: total_score(own, group) for part, own in zip(parts, shares, strict=True)}
    return model, weighted(list(scores.values()), [len(part.lanes) for part in parts]), scores


def _sample(model: LanguageModel, ids: np.ndarray) -> str:
    config = model.config
    prompt = model.tokenizer.decode(ids.tolist())
    sample = f"{prompt.decode(errors='replace')}\u2502"
    for (piece,) in model.stream(ids, config.eval.sample_tokens, Sampling(seed=config.run.seed)):
        _go_on()
        sample += piece
    return sample


def _sound(model: LanguageModel, ids: np.ndarray) -> np.ndarray:
    """The prompt and its continuation."""
    config = model.config
    codes = ids.tolist()
    sampling = Sampling(top_k=0, seed=config.run.seed)
    for (code,) in generate(
        model.model, config.resolved_eval(), ids.tolist(), config.eval.sample_tokens, sampling
    ):
        _go_on()
        codes.append(code)
    return np.array(codes)


def _go_on(*scored: object) -> None:
    PROGRESS.mark()
    if STOP.reason:
        raise StoppedError(STOP.reason)
