"""Validation during training. It scores a gathered copy of the weights, as `txl eval` would.

No fault in it ends the run: each is a warning.
"""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from txl_dist.analysis.attention import observe
from txl_dist.checkpoint.format import SavedModel
from txl_dist.cluster.background import in_background, wait_for_read
from txl_dist.cluster.group import Group
from txl_dist.cluster.progress import PROGRESS
from txl_dist.cluster.stop import PASSED_ON, STOP
from txl_dist.config import Config
from txl_dist.config.schedule import StepRange
from txl_dist.console import log, survived
from txl_dist.data.corpus import Corpus, Tokens
from txl_dist.data.mixture import Part, parts_of
from txl_dist.data.shards import Chunk
from txl_dist.errors import StoppedError, TxlError, as_run_error
from txl_dist.inference.evaluate import Score, score_share, total_score, weighted
from txl_dist.inference.generate import Sampling, generate
from txl_dist.inference.language_model import LanguageModel
from txl_dist.inference.loading import frozen_model
from txl_dist.model import TransformerXL
from txl_dist.train.metrics.logger import MetricsLogger
from txl_dist.train.state import TrainState

PROMPT_TOKENS = 32


class _BackgroundReads(Tokens):
    """The same text, but a read that stalls can be given up."""

    def __init__(self, text: Tokens) -> None:
        self._text = text
        self.byte_share = text.byte_share
        self.separator_share = text.separator_share
        self.no_bpb = text.no_bpb
        self.has_prompts = text.has_prompts

    def __len__(self) -> int:
        return len(self._text)

    def read(self, offset: int, count: int) -> np.ndarray:
        read = in_background(lambda: self._text.read(offset, count))
        return wait_for_read(read, "the validation text")

    def _chunk_at(self, offset: int) -> tuple[Chunk, int]:
        return self._text._chunk_at(offset)  # for `starts`, once `read` has opened the shard


@dataclass
class Validator:
    """Validates a run. Call its methods on all ranks."""

    config: Config
    corpus: Corpus
    steps: StepRange
    attention: str
    logger: MetricsLogger
    group: Group
    has_run: bool = False  # in this start

    def is_due(self, state: TrainState) -> bool:
        step, every = state.step, self.config.eval.every
        if state.valid_loss is not None or not (
            step and every and self.steps.is_between_updates(step)
        ):
            return False
        return step == self.steps.total or any(n % every == 0 for n in self.steps.update_of(step))

    def validate(self, state: TrainState) -> float | None:
        """Logs and returns the loss: NaN after a fault, and None after a stop request."""
        PROGRESS.mark(f"the validation of step {state.step:,}")
        self.has_run = True
        state.train_step.release_graph()  # its memory may be needed
        started = time.monotonic()
        # All collectives come first, so that a rank that fails below leaves none waiting.
        weights = {name: tensor.cpu() for name, tensor in state.weights_to_score().items()}
        try:
            model, score, scores = self._score(weights, state.engine.model.token_ranks)
        except StoppedError:
            STOP.ask(PASSED_ON)
            return None
        except TxlError as error:
            log.warning(f"Step {state.step:,} was not validated, and training goes on. {error}")
            return math.nan
        self.logger.validation(state.step, score, scores, time.monotonic() - started)
        if self.group.is_rank0 and math.isfinite(score.loss):
            self._show_model(state.step, model)
        self.group.gather(None)  # or the others would count their wait for rank 0 as training time
        return score.loss

    def validate_again(self, checkpoints: Sequence[SavedModel]) -> dict[int, float]:
        """By step, the losses of checkpoints whose own would not compare with this run's next."""
        settings = self.config.eval
        if not (checkpoints and settings.every and settings.valid_tokens):
            return {}
        longest = max(len(part.corpus.split("valid")) for part in self._parts)
        losses = {}
        for saved in checkpoints if settings.valid_tokens < longest - 1 else ():
            step = saved.training["step"]
            PROGRESS.mark(f"the validation of step {step:,}")
            with survived(f"Step {step:,} was not validated again, and keeps its earlier loss."):
                with self.group.sync_errors():
                    weights, ranks = dict(saved.weights()), saved.token_ranks()
                losses[step] = self._score(weights, ranks)[1].loss
                log.info(f"step {step:,}: valid loss {losses[step]:.4f}, over the whole split")
        return {step: loss for step, loss in losses.items() if math.isfinite(loss)}

    @property
    def _parts(self) -> list[Part]:
        return parts_of(self.corpus, self.config.train.batch_size)

    def _score(
        self, weights: dict[str, Tensor], token_ranks: Tensor | None
    ) -> tuple[TransformerXL, Score, dict[str, Score]]:
        """The model, its score, and its score on each corpus. It empties `weights`."""
        group, parts = self.group, self._parts
        settings = self.config.resolved_eval()
        with group.sync_errors(), as_run_error(f"Scoring on {group.names[group.rank]}"):
            model = frozen_model(self.config, weights, group.device, self.attention, token_ranks)
            weights.clear()
            texts = [_BackgroundReads(part.corpus.split("valid")) for part in parts]
            limit, tokenizer = settings.valid_tokens, self.corpus.tokenizer
            shares = [
                score_share(model, text, settings, group, limit, _go_on, tokenizer)
                for text in texts
            ]
        scores = {
            part.name: total_score(own, group) for part, own in zip(parts, shares, strict=True)
        }
        return model, weighted(list(scores.values()), [len(part.lanes) for part in parts]), scores

    def _show_model(self, step: int, model: TransformerXL) -> None:
        """Logs its attention and a sample, as the config asks."""
        config, tokenizer = self.config, self.corpus.tokenizer
        text = _BackgroundReads(self._parts[0].corpus.split("valid"))
        if config.log.attention:
            with survived("Attention was not logged."), suppress(StoppedError):
                self.logger.attention(
                    step, observe(model, config.resolved_eval(), text, segments=2)
                )
        if config.eval.sample_tokens:
            with survived("No sample was logged."), suppress(StoppedError):
                frozen = LanguageModel(model, tokenizer, config)
                if rate := tokenizer.sample_rate:
                    self.logger.sound(step, "sample", _sound(frozen, text.read(0, rate // 4)), rate)
                else:
                    self.logger.text(step, "sample", _sample(frozen, text.read(0, PROMPT_TOKENS)))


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
