"""Continues a text, one sampled token at a time."""

import codecs
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from txl_dist.config import EvalConfig
from txl_dist.data.corpus import ArrayTokens, Tokens
from txl_dist.data.tokenizers import Tokenizer
from txl_dist.errors import RunError, UserError
from txl_dist.inference.capacity import check_fits
from txl_dist.inference.streams import CHUNK, open_padded, open_stream, receptive_field
from txl_dist.inference.streams.decoder import decoder_for
from txl_dist.model import TransformerXL


@dataclass(frozen=True)
class Sampling:
    """How `generate` draws a token. Temperature applies first, then top-k, then top-p.

    Args:
        top_k: Only so many of the likeliest tokens can be drawn. 0 keeps them all.
        top_p: Only the likeliest tokens that together have this probability can be drawn.
        temperature: Divides the log-probabilities. 0 always takes the likeliest token.
        seed: By default, each call draws a new one.

    Example:
        >>> load("runs/demo").generate("class ", 20, Sampling(top_p=0.9, seed=1))
    """

    top_k: int = 40
    top_p: float = 1.0
    temperature: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        if self.top_k < 0:
            raise UserError(f"top-k must be 0 or more, not {self.top_k}.")
        if not 0 < self.top_p <= 1:
            raise UserError(f"top-p must be above 0 and at most 1, not {self.top_p}.")
        if not 0 <= self.temperature < math.inf:
            raise UserError(f"The temperature must be 0 or more, not {self.temperature}.")
        if self.seed is not None and not 0 <= self.seed < 2**63:
            raise UserError(f"The seed must be from 0 to 2^63 - 1, not {self.seed}.")

    def draw(self, log_probabilities: Tensor, generator: torch.Generator) -> Tensor:
        """[B, vocab_size] to [B, 1]."""
        if self.temperature == 0:
            return log_probabilities.argmax(-1, keepdim=True)
        vocab_size = log_probabilities.size(-1)
        scores, tokens = log_probabilities.topk(min(self.top_k or vocab_size, vocab_size))
        probabilities = ((scores - scores[:, :1]).double() / self.temperature).softmax(-1)
        if self.top_p < 1:
            probabilities *= probabilities.cumsum(-1) - probabilities < self.top_p
        return tokens.gather(1, probabilities.multinomial(1, generator=generator))


def generate(
    model: TransformerXL,
    settings: EvalConfig,
    prompt: Sequence[int],
    tokens: int,
    sampling: Sampling,
    samples: int = 1,
) -> Iterator[list[int]]:
    """Yields the next token of every sample, `tokens` times."""
    return generate_each(model, settings, [prompt] * samples, tokens, sampling)


def part_that_matters(model: TransformerXL, settings: EvalConfig, prompt: Tokens) -> list[int]:
    """A prompt without the whole segments that are out of reach, but with its attention sinks."""
    tgt_len, mem_len = settings.lengths
    last_segment = (len(prompt) - 1) // tgt_len * tgt_len
    first = max(last_segment - receptive_field(model.config, model.compress, settings), 0)
    ids = prompt.read(first, len(prompt) - first)
    if first and (mem_len or settings.cmem_len):
        ids[: model.config.sink_len] = prompt.read(0, model.config.sink_len)
    return ids.tolist()


@torch.inference_mode()
def generate_each(
    model: TransformerXL,
    settings: EvalConfig,
    prompts: Sequence[Sequence[int]],
    tokens: int,
    sampling: Sampling,
) -> Iterator[list[int]]:
    """Yields the next token after every prompt, `tokens` times."""
    assert all(map(len, prompts))
    check_fits(model.config, settings, model.device, len(prompts))
    generator = torch.Generator(model.device)
    generator.seed() if sampling.seed is None else generator.manual_seed(sampling.seed)

    texts = (ArrayTokens(np.asarray(ids)) for ids in prompts)
    rows = [torch.tensor(part_that_matters(model, settings, text)) for text in texts]
    read = pad_sequence(rows, batch_first=True, padding_side="left")
    padding = [read.size(1) - len(row) for row in rows]
    stream = (
        open_padded(model, settings, padding)
        if any(padding)
        else open_stream(model, settings, len(rows))
    )
    earlier, newest = read.tensor_split([-1], dim=1)
    for chunk in earlier.split(CHUNK, dim=1) if earlier.numel() else ():
        stream.read(chunk)
    decoder = decoder_for(stream)
    for _ in range(tokens):
        log_probabilities = decoder.predict(newest)
        if not log_probabilities.max().isfinite():
            raise RunError("The model's predictions are not numbers: its weights have diverged.")
        newest = sampling.draw(log_probabilities, generator).cpu()
        yield newest[:, 0].tolist()


class Detokenizer:
    """Turns tokens into text as they come, holding back a character until it is whole."""

    def __init__(self, tokenizer: Tokenizer, after: int) -> None:
        self._tokenizer = tokenizer
        self._previous = after
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, token: int) -> str:
        spelling = self._tokenizer.token_bytes(token, self._previous)
        self._previous = token
        return self._decoder.decode(spelling)

    def finish(self) -> str:
        return self._decoder.decode(b"", final=True)


class StopFilter:
    """Passes text on up to the first stop string, and holds back what may be the start of one."""

    def __init__(self, stop: str | Sequence[str]) -> None:
        self._stops = [text for text in ([stop] if isinstance(stop, str) else stop) if text]
        self._held = ""
        self.has_stopped = False

    def add(self, text: str, is_last: bool = False) -> str:
        if self.has_stopped:
            return ""
        held = self._held + text
        found = [held.index(stop) for stop in self._stops if stop in held]
        self.has_stopped = bool(found)
        unsure = 0 if is_last else max(map(len, self._stops), default=1) - 1
        end = min(found, default=max(len(held) - unsure, 0))
        self._held = held[end:]
        return held[:end]
