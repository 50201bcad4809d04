"""A trained model with its tokenizer and evaluation settings: the Python API."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from txl_dist.checkpoint.format import SavedModel
from txl_dist.checkpoint.store import open_model
from txl_dist.cluster.group import Group
from txl_dist.config import Config, build_config
from txl_dist.data.corpus import ArrayTokens
from txl_dist.data.tokenizers import Tokenizer
from txl_dist.errors import UserError, one_line
from txl_dist.inference.evaluate import Recorder, Score, evaluate
from txl_dist.inference.frozen import frozen_model, inference_attention
from txl_dist.inference.generate import Sampling, Speller, generate
from txl_dist.inference.lines import LineScore, score_lines, split_lines
from txl_dist.model import TransformerXL

Text = str | bytes


class TokenScore(NamedTuple):
    token: str
    id: int
    nll: float


@dataclass(frozen=True)
class LanguageModel:
    model: TransformerXL
    tokenizer: Tokenizer
    config: Config

    def score(self, text: Text) -> Score:
        """The same as `txl eval --text` on a file with this content."""
        return self._evaluate(self._document(text))

    def score_tokens(self, text: Text) -> list[TokenScore]:
        """The loss of each token after the first, in order."""
        ids = self._document(text)
        losses = np.zeros(len(ids))
        self._evaluate(ids, lambda at, run: np.copyto(losses[at : at + len(run)], run))
        pairs = zip(ids[1:].tolist(), losses[1:].tolist(), strict=True)
        return [TokenScore(self.tokenizer.label(token), token, nll) for token, nll in pairs]

    def score_lines(self, lines: Text | Iterable[Text]) -> list[LineScore]:
        """Each line on its own, as `txl eval --lines` does: of one text, or given one by one."""
        if isinstance(lines, Text):
            clean = split_lines(self._pieces(lines))
        else:
            clean = (b"".join(self._pieces(line)).removesuffix(b"\n") for line in lines)
        settings, alone = self.config.resolved_eval(), Group(device=self.model.device)
        return list(score_lines(self.model, self.tokenizer, settings, clean, alone))

    def generate(self, prompt: Text, tokens: int = 200, sampling: Sampling | None = None) -> str:
        """The continuation, without the prompt."""
        return self.sample(prompt, 1, tokens, sampling)[0]

    def sample(
        self, prompt: Text, samples: int, tokens: int = 200, sampling: Sampling | None = None
    ) -> list[str]:
        """Several continuations, computed in one batch."""
        pieces = self.stream(prompt, tokens, sampling, samples)
        return ["".join(sample) for sample in zip(*pieces, strict=True)]

    def stream(
        self, prompt: Text, tokens: int = 200, sampling: Sampling | None = None, samples: int = 1
    ) -> Iterator[list[str]]:
        """Yields each sample's next bit of text, which is empty in the middle of a character."""
        if samples < 1 or tokens < 0:
            raise UserError(f"Cannot draw {samples} samples of {tokens} tokens.")
        ids = self.tokenizer.encode(_as_bytes(prompt)).tolist() or self.tokenizer.line_end.tolist()
        if not ids:
            raise UserError("The prompt is empty, and this model has no line end to start from.")
        spellers = [Speller(self.tokenizer, after=ids[-1]) for _ in range(samples)]
        settings = self.config.resolved_eval()
        for drawn in generate(self.model, settings, ids, tokens, sampling or Sampling(), samples):
            yield list(map(Speller.add, spellers, drawn))
        yield [speller.finish() for speller in spellers]

    def _pieces(self, text: Text) -> Iterator[bytes]:
        return self.tokenizer.pieces([_as_bytes(text)], "The text", None)

    def _document(self, text: Text) -> np.ndarray:
        parts = map(self.tokenizer.encode, self._pieces(text))
        return np.concatenate([np.empty(0, np.int64), *parts])

    def _evaluate(self, ids: np.ndarray, record: Recorder | None = None) -> Score:
        score = evaluate(self.model, ArrayTokens(ids), self.config.resolved_eval(), record=record)
        assert score is not None
        return score


def _as_bytes(text: Text) -> bytes:
    return text.encode(errors="surrogateescape") if isinstance(text, str) else text


def load(
    path: str | Path, device: str | torch.device | None = None, **eval_keys: Any
) -> LanguageModel:
    """Opens a run folder, a checkpoint or an export. Keywords are `eval` keys, as `mem_len=64`."""
    changes = {f"eval.{key}": value for key, value in eval_keys.items()}
    try:
        group = Group(device=None if device is None else torch.empty(0, device=device).device)
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"The device {device} cannot be used ({one_line(error)}).") from None
    return from_saved(open_model(path), changes, group)


def from_saved(saved: SavedModel, changes: Mapping[str, Any], group: Group) -> LanguageModel:
    """Call it on all ranks. The machine that trained the model does not decide its attention."""
    config = build_config(saved.config.flat() | {"model.attention": "auto", **changes})
    attention = inference_attention(config, group)
    with group.together():
        model = frozen_model(config, saved.weights(), group.device, attention)
    return LanguageModel(model, saved.tokenizer, config)
