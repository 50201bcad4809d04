"""A trained model with its tokenizer and evaluation settings, which scores and generates."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from txl_dist import console, files
from txl_dist.checkpoint.export import write_model
from txl_dist.checkpoint.format import MODEL
from txl_dist.cluster.group import Group
from txl_dist.config import Config, TrainConfig, build_config
from txl_dist.console import log
from txl_dist.data.corpus import ArrayTokens, Tokens
from txl_dist.data.prepare.tokenize import sources_of, tokenize_sources
from txl_dist.data.sources.documents import Document
from txl_dist.data.tokenizers import Tokenizer
from txl_dist.data.tokenizers.base import as_bytes
from txl_dist.errors import UserError
from txl_dist.inference.continuations import (
    IMPOSSIBLE,
    Likelihood,
    score_continuations,
    split_tokens,
)
from txl_dist.inference.evaluate import Recorder, Score, evaluate
from txl_dist.inference.features import features, write_blocks
from txl_dist.inference.generate import (
    Detokenizer,
    Sampling,
    StopFilter,
    generate_each,
    part_that_matters,
)
from txl_dist.inference.lines import LineScore, score_lines, split_lines
from txl_dist.model import TransformerXL
from txl_dist.model.counts import parameter_shapes

Text = str | bytes
Input = Text | Path | np.ndarray | Tokens  # a text, a file of any kind that the model reads, or ids
MOST_SAMPLES = 1 << 16
Stop = str | Sequence[str]


class TokenScore(NamedTuple):
    """One token's negative log-likelihood."""

    token: str
    id: int
    nll: float


class _ConfigField:
    """`LanguageModel.config`: the one given, if any, with the model's newest training lengths."""

    def __set__(self, owner: "LanguageModel", config: Config | None) -> None:
        vars(owner)["_config"] = config

    def __get__(self, owner: Any, kind: object = None) -> Config:
        if owner is None:  # dataclass asks for the default
            return None  # type: ignore[return-value]
        model = owner.model
        given = owner._config
        if given and not model.trained_lengths:
            return given
        tgt_len, mem_len = model.trained_lengths or (512, 512)
        if model.compress.cmem_len:
            tgt_len -= tgt_len % model.compress.rate
        train = TrainConfig(tgt_len=tgt_len, mem_len=mem_len)
        base = given or Config(model=model.config, compress=model.compress, train=train)
        return build_config(base.flat() | {"train.tgt_len": tgt_len, "train.mem_len": mem_len})


@dataclass(frozen=True)
class LanguageModel:
    """A model with its tokenizer and evaluation settings. It scores, generates and saves.

    Unless `config.eval` names others, it uses the lengths that the model was last trained with.
    In place of a prompt or of one text to score, you can also give a `Path` or an array of ids.

    Args:
        model: A `TransformerXL`.
        tokenizer: Its vocabulary, as a `Corpus` has it.
        config: All keys, of which `eval` decides how text is read. By default it is the model's.

    Example:
        >>> model = load("runs/demo")
        >>> bits = model.score("import os").bpc
        >>> text = model.generate("class ", tokens=20)
    """

    model: TransformerXL
    tokenizer: Tokenizer
    config: _ConfigField = _ConfigField()
    corpus_fingerprint: str | None = None  # of the text that it was trained on
    source: str | None = None  # the folder that it was opened from

    def save(self, folder: str | Path, *, overwrite: bool = False, **eval_keys: Any) -> None:
        """Writes the model to a folder that `load` and every command can open.

        Any other keyword sets a key of the `eval` section, as in `mem_len=64`.
        """
        for_any_machine = {"model.attention": "auto", "eval.precision": "auto"}
        config = build_config(self.config.flat() | for_any_machine | as_eval_keys(eval_keys))
        if not (vars(self)["_config"] or self.model.trained_lengths or eval_keys):
            log.warning(
                "The model's lengths are unknown, so it will be evaluated at "
                f"{config.resolved_eval().lengths}. Pass tgt_len= and mem_len= to set them."
            )
        if len(self.tokenizer) != config.model.vocab_size:
            raise UserError(
                f"The tokenizer has {len(self.tokenizer):,} tokens, but the model's vocab_size is "
                f"{config.model.vocab_size:,}."
            )
        weights = dict(getattr(self.model, "_orig_mod", self.model).named_parameters())  # compiled
        shapes = {name: weight.shape for name, weight in weights.items()}
        if odd := sorted(name for name, _ in shapes.items() ^ parameter_shapes(config).items()):
            raise UserError(
                f"The parameter {odd[0]} is not as the model's config describes it. "
                "Merge adapters and undo other changes to the modules before saving."
            )
        if not overwrite and MODEL.holds(files.output_path(folder)):
            raise UserError(f"{folder} already holds a model. Pass overwrite=True to replace it.")
        in_fp32 = ((name, weight.float()) for name, weight in weights.items())
        write_model(
            files.output_path(folder),
            config,
            self.tokenizer,
            in_fp32,
            overwrite,
            token_ranks=self.model.token_ranks,
            corpus_fingerprint=self.corpus_fingerprint,
        )

    def score(self, text: Input) -> Score:
        """Returns the text's `Score`, as `txl eval --text` gives it for a file."""
        return self._evaluate(self.tokens(text))

    def score_tokens(self, text: Input) -> list[TokenScore]:
        """Returns the `token`, `id` and loss (`nll`) of each token after the first."""
        ids = self.tokens(text)
        losses = np.zeros(len(ids))
        self._evaluate(ids, lambda at, run: np.copyto(losses[at : at + len(run)], run))
        pairs = zip(ids.read(1, len(ids) - 1).tolist(), losses[1:].tolist(), strict=True)
        return [TokenScore(self.tokenizer.label(token), token, nll) for token, nll in pairs]

    def score_lines(self, lines: Text | Iterable[Text]) -> list[LineScore]:
        """Scores each line on its own, as `txl eval --lines` does.

        It takes one text or several lines, and returns each line's `text` and total loss (`nll`).
        """
        if isinstance(lines, Text):
            clean = split_lines(self._pieces(lines))
        else:
            clean = (b"".join(self._pieces(line)).removesuffix(b"\n") for line in lines)
        settings = self.config.resolved_eval()
        alone = Group(device=self.model.device)
        with self.eval_mode():
            return list(score_lines(self.model, self.tokenizer, settings, clean, alone))

    def loglikelihood(self, context: Text, continuation: Text) -> float:
        """Returns the log-probability of the continuation after the context, in nats.

        It is minus infinity if the vocabulary cannot spell the continuation. After an empty
        context, the continuation is scored as the start of a document.
        """
        return self.loglikelihoods([(context, continuation)])[0].loglikelihood

    def loglikelihoods(self, pairs: Iterable[tuple[Text, Text]]) -> list[Likelihood]:
        """Scores many pairs of a context and a continuation, in batches.

        For each, it returns the log-probability, and whether greedy decoding would give it.
        """
        texts = [split_tokens(self.tokenizer, *pair) for pair in pairs]
        spelled = [text for text in texts if text]
        with self.eval_mode():
            scores = iter(score_continuations(self.model, self.config.resolved_eval(), spelled))
        return [next(scores) if text else IMPOSSIBLE for text in texts]

    def features(
        self, text: Input, layer: int | None = None, out: str | Path | None = None
    ) -> np.ndarray:
        """Returns a layer's output for each token, as an array [tokens, d_model].

        Layers count from 0, and the default is the last. With `out`, the array is written to that
        `.npy` file piece by piece, and the result maps the file.
        """
        tokens = self.tokens(text)
        shape = (len(tokens), self.config.model.d_model)
        with self.eval_mode():
            blocks = features(self.model, self.config.resolved_eval(), tokens, layer)
            if out is None:
                return np.concatenate([np.empty((0, shape[1]), np.float32), *blocks])
            write_blocks(files.output_path(out), blocks, shape)
        return np.load(files.user_path(out), mmap_mode="r")

    def generate(
        self, prompt: Input, tokens: int = 200, sampling: Sampling | None = None, stop: Stop = ()
    ) -> str:
        """Returns a continuation of the prompt, which ends before any of the `stop` strings."""
        return self.generate_batch([prompt], tokens, sampling, stop)[0]

    def generate_batch(
        self,
        prompts: Sequence[Input],
        tokens: int = 200,
        sampling: Sampling | None = None,
        stop: Stop = (),
    ) -> list[str]:
        """Returns a continuation of each prompt, computed in one batch."""
        pieces = self._stream(list(map(self.prompt_ids, prompts)), tokens, sampling, stop)
        return ["".join(sample) for sample in zip(*pieces, strict=True)] if prompts else []

    def sample(
        self,
        prompt: Input,
        samples: int,
        tokens: int = 200,
        sampling: Sampling | None = None,
        stop: Stop = (),
    ) -> list[str]:
        """Returns several continuations of one prompt, computed in one batch."""
        pieces = self.stream(prompt, tokens, sampling, samples, stop)
        return ["".join(sample) for sample in zip(*pieces, strict=True)]

    def stream(
        self,
        prompt: Input,
        tokens: int = 200,
        sampling: Sampling | None = None,
        samples: int = 1,
        stop: Stop = (),
    ) -> Iterator[list[str]]:
        """Yields a list with each sample's next piece of text, as it is generated.

        A piece is empty while a character is still incomplete.
        """
        yield from self._stream(self._copies(prompt, samples), tokens, sampling, stop)

    def generate_ids(
        self,
        prompt: Input = "",
        tokens: int = 200,
        sampling: Sampling | None = None,
        samples: int = 1,
    ) -> np.ndarray:
        """Returns continuations as an array of ids [samples, tokens], as sound needs."""
        drawn = []
        with console.progress("generating", tokens) as bar:
            for step in self._draw(self._copies(prompt, samples), tokens, sampling):
                drawn.append(step)
                bar.advance()
        return np.array(drawn, np.int64).reshape(tokens, samples).T.copy()

    def prompt_ids(self, prompt: Input) -> list[int]:
        """The end of a prompt, from as far back as the model reaches."""
        text = (
            ArrayTokens(self.tokenizer.with_opening(self.tokenizer.encode(prompt)))
            if isinstance(prompt, Text)
            else self.tokens(prompt)
        )
        ids = part_that_matters(self.model, self.config.resolved_eval(), text)
        return ids or self.tokenizer.line_start.tolist()

    def _copies(self, prompt: Input, samples: int) -> list[list[int]]:
        if not 1 <= samples <= MOST_SAMPLES:
            raise UserError(f"Cannot draw {samples} samples. It takes from 1 to {MOST_SAMPLES:,}.")
        return [self.prompt_ids(prompt)] * samples

    def _stream(
        self, prompts: list[list[int]], tokens: int, sampling: Sampling | None, stop: Stop
    ) -> Iterator[list[str]]:
        lanes = [(Detokenizer(self.tokenizer, after=ids[-1]), StopFilter(stop)) for ids in prompts]
        for drawn in self._draw(prompts, tokens, sampling):
            yield [
                end.add(text.add(token)) for (text, end), token in zip(lanes, drawn, strict=True)
            ]
            if all(end.has_stopped for _, end in lanes):
                break
        yield [end.add(text.finish(), is_last=True) for text, end in lanes]

    def _draw(
        self, prompts: list[list[int]], tokens: int, sampling: Sampling | None
    ) -> Iterator[list[int]]:
        if tokens < 0:
            raise UserError(f"Cannot draw {tokens} tokens.")
        sampling = sampling or Sampling(top_k=default_top_k(self.tokenizer))
        steps = generate_each(self.model, self.config.resolved_eval(), prompts, tokens, sampling)
        # The caller's code runs between tokens, and may train.
        next_tokens = self.eval_mode()(next) if self.model.training else next
        while drawn := next_tokens(steps, None):
            yield drawn

    @contextmanager
    def eval_mode(self) -> Iterator[None]:
        """A block without dropout, after which the model is in the mode that it had."""
        training = [module for module in self.model.modules() if module.training]
        for module in training:
            module.training = False
        try:
            yield
        finally:
            for module in training:
                module.training = True

    def _pieces(self, text: Text) -> Iterator[bytes]:
        return self.tokenizer.pieces([as_bytes(text)], "The text", None)

    def tokens(self, text: Input) -> Tokens:
        """A whole document's ids, as `txl eval --text` would read them."""
        if isinstance(text, Tokens):
            return text
        if isinstance(text, Path):
            return tokenize_sources(sources_of(text, self.tokenizer), self.tokenizer)
        if isinstance(text, Text):
            if self.tokenizer.content != "text":
                return ArrayTokens(self.tokenizer.encode(text))
            return tokenize_sources([Document("The text", [as_bytes(text)])], self.tokenizer)
        ids = np.asarray(text)
        size = len(self.tokenizer)
        if ids.ndim != 1 or ids.dtype.kind not in "iu" or not ((ids >= 0) & (ids < size)).all():
            raise UserError(f"Ids must be a vector of integers from 0 to {size - 1:,}.")
        return ArrayTokens(ids)

    def _evaluate(self, text: Tokens, record: Recorder | None = None) -> Score:
        settings = self.config.resolved_eval()
        with self.eval_mode():
            return evaluate(self.model, text, settings, record=record, tokenizer=self.tokenizer)


def default_top_k(tokenizer: Tokenizer) -> int:
    """The paper's 40 for text. Cutting the tail would quieten sound, and distort other streams."""
    return Sampling.top_k if tokenizer.content == "text" else 0


def as_eval_keys(eval_keys: Mapping[str, Any]) -> dict[str, Any]:
    return {f"eval.{key}": value for key, value in eval_keys.items()}
