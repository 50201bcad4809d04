"""A trained model with its tokenizer and evaluation settings: the Python API."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from txl_dist import console, files
from txl_dist.attention.choose import choose_attention, head_width
from txl_dist.attention.fused.configs import AttentionShape
from txl_dist.checkpoint.export import write_model
from txl_dist.checkpoint.format import MODEL, SavedModel
from txl_dist.checkpoint.store import open_model
from txl_dist.cluster.group import Group
from txl_dist.config import Config, TrainConfig, build_config
from txl_dist.console import log
from txl_dist.data.corpus import ArrayTokens, Tokens
from txl_dist.data.prepare.tokenize import sources_of, tokenize_sources
from txl_dist.data.sources.documents import Document
from txl_dist.data.tokenizers import Tokenizer
from txl_dist.data.tokenizers.base import as_bytes
from txl_dist.errors import UserError, one_line
from txl_dist.inference.capacity import check_fits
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
from txl_dist.inference.streams import CHUNK
from txl_dist.model import TransformerXL
from txl_dist.model.counts import parameter_shapes
from txl_dist.model.ops import DTYPES, resolve_precision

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
    In place of a text, its methods also take a `Path` or an array of ids.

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
        """Writes a folder that `load` and every command open. Keywords are `eval` keys."""
        for_any_machine = {"model.attention": "auto", "eval.precision": "auto"}
        config = build_config(self.config.flat() | for_any_machine | _dotted(eval_keys))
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
        """The same as `txl eval --text` on a file with this content."""
        return self._evaluate(self.tokens(text))

    def score_tokens(self, text: Input) -> list[TokenScore]:
        """The loss of each token after the first, in order."""
        ids = self.tokens(text)
        losses = np.zeros(len(ids))
        self._evaluate(ids, lambda at, run: np.copyto(losses[at : at + len(run)], run))
        pairs = zip(ids.read(1, len(ids) - 1).tolist(), losses[1:].tolist(), strict=True)
        return [TokenScore(self.tokenizer.label(token), token, nll) for token, nll in pairs]

    def score_lines(self, lines: Text | Iterable[Text]) -> list[LineScore]:
        """Each line on its own, as `txl eval --lines` does: of one text, or given one by one."""
        if isinstance(lines, Text):
            clean = split_lines(self._pieces(lines))
        else:
            clean = (b"".join(self._pieces(line)).removesuffix(b"\n") for line in lines)
        settings = self.config.resolved_eval()
        alone = Group(device=self.model.device)
        with self.eval_mode():
            return list(score_lines(self.model, self.tokenizer, settings, clean, alone))

    def loglikelihood(self, context: Text, continuation: Text) -> float:
        """The continuation's log-probability in nats: minus infinity if the model cannot spell it.

        After an empty context, it is scored as the start of a document.
        """
        return self.loglikelihoods([(context, continuation)])[0].loglikelihood

    def loglikelihoods(self, pairs: Iterable[tuple[Text, Text]]) -> list[Likelihood]:
        """For many contexts and continuations, in batches; and whether each is the greedy one."""
        texts = [split_tokens(self.tokenizer, *pair) for pair in pairs]
        spelled = [text for text in texts if text]
        with self.eval_mode():
            scores = iter(score_continuations(self.model, self.config.resolved_eval(), spelled))
        return [next(scores) if text else IMPOSSIBLE for text in texts]

    def features(
        self, text: Input, layer: int | None = None, out: str | Path | None = None
    ) -> np.ndarray:
        """[tokens, d_model]: the output of a layer, counted from 0; by default the last.

        With `out`, it goes to that `.npy` file in constant memory, and the result maps the file.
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
        """The continuation, without the prompt, up to the first of any `stop` strings."""
        return self.generate_batch([prompt], tokens, sampling, stop)[0]

    def generate_batch(
        self,
        prompts: Sequence[Input],
        tokens: int = 200,
        sampling: Sampling | None = None,
        stop: Stop = (),
    ) -> list[str]:
        """A continuation of each prompt, computed in one batch."""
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
        """Several continuations of one prompt, computed in one batch."""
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
        """Yields each sample's next bit of text, which is empty in the middle of a character."""
        yield from self._stream(self._copies(prompt, samples), tokens, sampling, stop)

    def generate_ids(
        self,
        prompt: Input = "",
        tokens: int = 200,
        sampling: Sampling | None = None,
        samples: int = 1,
    ) -> np.ndarray:
        """[samples, tokens]: continuations as ids, as for sound and other streams."""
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


def _dotted(eval_keys: Mapping[str, Any]) -> dict[str, Any]:
    return {f"eval.{key}": value for key, value in eval_keys.items()}


def load(
    path: str | Path,
    device: str | torch.device | None = None,
    *,
    trainable: bool = False,
    best: bool = False,
    trust_code: bool = False,
    **eval_keys: Any,
) -> LanguageModel:
    """Opens a run folder, a checkpoint or an export.

    Args:
        path: The folder.
        device: By default, a GPU if there is one.
        trainable: Gives the model in fp32 and in training mode, with gradients on.
        best: Takes a run's checkpoint with the lowest validation loss, not its newest.
        trust_code: Imports the layer that a model trained with `model.layer` names.
        **eval_keys: Keys of the `eval` section.

    Example:
        >>> model = load("runs/demo", mem_len=128)
    """
    try:
        group = Group(device=None if device is None else torch.empty(0, device=device).device)
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"The device {device} cannot be used ({one_line(error)}).") from None
    changes = _dotted({"precision": "fp32"} | eval_keys if trainable else eval_keys)
    loaded = from_saved(open_model(path, best=best), changes, group, trust_code)
    loaded.model.train(trainable).requires_grad_(trainable)
    return loaded


def from_saved(
    saved: SavedModel, changes: Mapping[str, Any], group: Group, trust_code: bool = False
) -> LanguageModel:
    """Builds the model on all ranks, with the attention that suits this machine."""
    config = build_config(saved.config.flat() | {"model.attention": "auto", **changes})
    with group.sync_errors():
        check_fits(config.model, config.resolved_eval(), group.device)
        saved.import_layer(trust_code)
    attention = inference_attention(config, group)
    with group.sync_errors():
        model = frozen_model(config, saved.weights(), group.device, attention, saved.token_ranks())
    return LanguageModel(
        model, saved.tokenizer, config, saved.corpus_fingerprint, str(saved.folder)
    )


def inference_attention(config: Config, group: Group) -> str:
    """The attention implementation for inference. Call it on all ranks."""
    requested = config.model.requested_attention
    return choose_attention(inference_shape(config, group.device), group, requested)


def inference_shape(config: Config, device: torch.device) -> AttentionShape:
    model = config.model
    tgt_len, mem_len = config.resolved_eval().lengths
    learns = config.eval.dynamic
    queries = tgt_len if learns else CHUNK
    sizes = (1, model.n_head, queries, mem_len + queries, head_width(model))
    return AttentionShape(*sizes, _dtype(config, device), training=learns)


def frozen_model(
    config: Config,
    weights: Mapping[str, Tensor],
    device: torch.device,
    attention: str,
    token_ranks: Tensor | None = None,
) -> TransformerXL:
    with device:
        model = TransformerXL(
            config.model.using(attention), config.compress, weights=weights, token_ranks=token_ranks
        )
    return model.to(_dtype(config, device)).eval().requires_grad_(False)


def _dtype(config: Config, device: torch.device) -> torch.dtype:
    return DTYPES[resolve_precision(config.eval.precision, device)]
