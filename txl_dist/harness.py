"""A model for lm-evaluation-harness, which carries its memory through a text of any length."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch

from txl_dist.console import log
from txl_dist.errors import UserError, needing_extra
from txl_dist.inference.continuations import IMPOSSIBLE, Likelihood
from txl_dist.inference.evaluate import LANES_AT_ONCE
from txl_dist.inference.generate import Sampling
from txl_dist.inference.language_model import LanguageModel

with needing_extra("lm-eval"):
    from lm_eval.api.model import LM
    from lm_eval.models.utils import normalize_gen_kwargs

DEFAULT_TOKENS = 256  # as the harness's own models generate
SUPPORTED = ("until", "max_gen_toks", "do_sample", "temperature", "top_k", "top_p")
WITHOUT_EFFECT = {"num_beams": 1, "repetition_penalty": 1, "min_p": 0, "num_return_sequences": 1}


class TxlLM(LM):
    """Pass it to `lm_eval.simple_evaluate`, or use `txl lm-eval`."""

    def __init__(self, model: LanguageModel) -> None:
        super().__init__()
        self.model = model

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        scores = self.model.loglikelihoods(request.args for request in requests)
        _refuse_unanswerable(requests, scores)
        return [(score.loglikelihood, score.is_greedy) for score in scores]

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        """Each document's log-probability. Every token is scored, the first too."""
        scores = [self._whole_document(request.args[0]) for request in requests]
        if impossible := scores.count(-math.inf):
            log.warning(
                f"The model cannot spell {impossible:,} of the {len(scores):,} documents exactly, "
                "so they have no probability, and the task has no perplexity or bits per byte."
            )
        return scores

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        answers: list[str] = []
        for given, alike in groupby(requests, key=lambda request: request.args[1]):
            prompts = [request.args[0] for request in alike]
            options: Any = normalize_gen_kwargs(given, DEFAULT_TOKENS)
            _refuse_unsupported(options)
            stop = list(filter(None, [*options["until"], self.model.tokenizer.separator]))
            for first in range(0, len(prompts), LANES_AT_ONCE):
                sampling = Sampling(
                    top_k=max(options.get("top_k") or 0, 0),  # -1 also keeps every token
                    top_p=options.get("top_p") or 1.0,
                    temperature=options.get("temperature", 1.0) if options["do_sample"] else 0,
                    seed=int(torch.randint(2**62, ())),  # the harness seeds torch
                )
                batch = prompts[first : first + LANES_AT_ONCE]
                answers += self.model.generate_batch(batch, options["max_gen_toks"], sampling, stop)
        return answers

    def _whole_document(self, document: str) -> float:
        tokenizer = self.model.tokenizer
        content = document.encode()
        # The harness divides by all the bytes, so the model must pay for them all.
        if not (tokenizer.can_spell(content) and tokenizer.keeps(content)):
            return -math.inf
        start = tokenizer.document_start
        ids = np.concatenate([start, tokenizer.encode(content)])
        losses = self.model.score_tokens(ids) if content else []
        return -math.fsum(loss.nll for loss in losses[len(start) - 1 :])


def _refuse_unanswerable(requests: Sequence[Any], scores: Sequence[Likelihood]) -> None:
    """Among choices that are all impossible, the harness takes the first, which may be right."""
    choices = defaultdict(list)
    for request, score in zip(requests, scores, strict=True):
        if task := getattr(request, "task_name", None):  # a request made by hand needs only `args`
            choices[task, request.doc_id].append(score)
    for (task, question), own in choices.items():
        if len(own) > 1 and set(own) == {IMPOSSIBLE}:
            raise UserError(
                f"The model can spell none of the choices of question {question} in {task}, so the "
                "task cannot be scored. It needs a model of bytes or subwords."
            )


def _refuse_unsupported(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name not in SUPPORTED and value is not None and value != WITHOUT_EFFECT.get(name):
            raise UserError(
                f"The task's generation setting {name}={value} is not supported. "
                f"These are: {', '.join(SUPPORTED)}."
            )
