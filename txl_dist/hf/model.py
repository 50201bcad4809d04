"""`TransformerXL` behind the interface of transformers."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import ModelOutput, can_return_tuple

from txl_dist.config import Config
from txl_dist.errors import UserError
from txl_dist.hf.settings import settings_of
from txl_dist.inference.streams import PaddedStream, open_padded
from txl_dist.model import TransformerXL

IGNORED = -100  # a label
_EXTRA_OUTPUTS = ("output_hidden_states", "output_attentions")


class TxlConfig(PreTrainedConfig):
    """`txl` holds txl_dist's own keys by dotted name, such as `eval.mem_len`."""

    model_type = "txl_dist"
    keys_to_ignore_at_inference: ClassVar[list[str]] = ["cache"]  # by `Trainer`

    txl: dict[str, Any] | None = None
    txl_derived: dict[str, Any] | None = None
    has_token_ranks: bool = False
    vocab_size: int = 0
    hidden_size: int = 0
    num_hidden_layers: int = 0
    use_cache: bool = True
    tie_word_embeddings: bool = True  # whichever of them the model itself ties

    # With txl_dist installed, `txl_dist.hf` sets this. Otherwise transformers copies the code.
    add_code: ClassVar[Callable[["TxlConfig", Path], None] | None] = None

    def save_pretrained(self, save_directory: Any, *arguments: Any, **options: Any) -> Any:
        if add_code := type(self).add_code:
            add_code(self, Path(save_directory))
        return super().save_pretrained(save_directory, *arguments, **options)


def check_supported(config: Config) -> None:
    if config.model.layer:
        raise UserError(
            "A model with model.layer cannot go to transformers, which would import it."
        )
    if config.model.has_absolute_positions:
        raise UserError(f"model.positions={config.model.positions} cannot go to transformers.")


@dataclass
class TxlCache:
    """The memory of a batch. A call continues it in place."""

    stream: PaddedStream
    training: bool
    length: int = 0
    has_ended: bool = False  # some row was padded on the right
    is_compileable = False

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.stream.select(beam_idx.cpu())


@dataclass
class TxlOutput(ModelOutput):
    loss: Tensor | None = None
    logits: Tensor | None = None  # already normalised
    cache: TxlCache | None = None

    @property
    def past_key_values(self) -> TxlCache | None:
        return self.cache


class TxlForCausalLM(PreTrainedModel, GenerationMixin):
    """Scores and generates as `txl eval` does. It has gradients only in training mode."""

    config_class = TxlConfig
    base_model_prefix = "model"
    accepts_loss_kwargs = True  # `num_items_in_batch`, so that accumulation weighs all tokens alike
    _is_stateful = True  # its cache cannot be rolled back, as assisted generation would need

    def __init__(self, config: TxlConfig) -> None:
        super().__init__(config)
        own = settings_of(config.txl or {}, config.txl_derived or {})
        check_supported(own)
        self.settings = own.resolved_eval()
        ranks = torch.arange(config.vocab_size) if config.has_token_ranks else None
        self.model = TransformerXL(own.model, compress=own.compress)
        self.model.embedding.order.ranks = ranks
        first_names = {parameter: name for name, parameter in self.named_parameters()}
        self._tied_weights_keys = {
            name: first_names[parameter]
            for name, parameter in self.named_parameters(remove_duplicate=False)
            if name != first_names[parameter]
        }
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        cache: TxlCache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        past_key_values: TxlCache | None = None,
        position_ids: Tensor | None = None,
        cache_position: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        **options: Any,
    ) -> TxlOutput:
        """Rows may be padded on either side, but only those padded on the left can be continued."""
        if cache is not None and past_key_values is not None and cache is not past_key_values:
            raise UserError("cache and past_key_values mean the same. Give one.")
        cache = past_key_values if cache is None else cache
        # Not in the signature, where `Trainer` would require it as a second label.
        targets = options.pop("shift_labels", None)
        self._refuse(options)
        if input_ids is None:
            raise UserError("The model needs input_ids.")

        # The tokenizer's padding token lies beyond the vocabulary.
        ids = input_ids.cpu().masked_fill(input_ids.cpu() == self.config.vocab_size, 0)
        self._check_cache(cache, len(ids))
        mask = _checked_mask(ids, attention_mask, cache)
        _check_positions("position_ids", position_ids, mask[:, -ids.size(1) :], cache)
        _check_positions("cache_position", cache_position, mask[:, -ids.size(1) :], cache)
        if cache is None:
            stream = open_padded(self.model, self.settings, mask.argmax(1).tolist())
            cache = TxlCache(stream, self.training)
        h = self.model.output_dropout(cache.stream.read(ids).clone())  # out of inference mode
        cache.length += ids.size(1)
        cache.has_ended = not mask[:, -1].all()

        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        with torch.set_grad_enabled(h.requires_grad):
            logits = self.model.softmax.log_probabilities(h[:, kept])
        if targets is None and labels is not None:
            targets = F.pad(labels[:, 1:], (0, 1), value=IGNORED)
        loss = None if targets is None else self._loss(logits, targets, num_items_in_batch)
        # Not by `config.use_cache`, which `Trainer` turns off and saves with the model.
        return TxlOutput(loss, logits, None if use_cache is False else cache)

    def generate(self, *arguments: Any, **options: Any) -> Any:
        settings = options.get("generation_config") or self.generation_config
        if kind := options.get("cache_implementation", settings.cache_implementation):
            raise UserError(f"cache_implementation={kind} does not apply: the memory is the cache.")
        return super().generate(*arguments, **options)

    def _refuse(self, options: dict[str, Any]) -> None:
        asked = {name: getattr(self.config, name) for name in _EXTRA_OUTPUTS}
        asked |= {name: value for name, value in options.items() if value is not None}
        for name, value in asked.items():
            if value is not False or name not in _EXTRA_OUTPUTS:
                raise UserError(f"This model does not support the argument {name}. Leave it out.")

    def _check_cache(self, cache: Any, lanes: int) -> None:
        if cache is None:
            return
        if not isinstance(cache, TxlCache):
            raise UserError(
                f"cache or past_key_values is a {type(cache).__name__}. Give the one that this "
                "model returned, or None."
            )
        if cache.training != self.training:
            raise UserError("A cache cannot pass between train() and eval(). Start with None.")
        if cache.stream.lanes != lanes:
            raise UserError(f"The cache has {cache.stream.lanes} rows, but input_ids has {lanes}.")
        if cache.has_ended:
            raise UserError("The cache ends in padding. To continue rows, pad them on the left.")

    def _loss(self, logits: Tensor, targets: Tensor, items: Tensor | int | None) -> Tensor:
        targets = targets.masked_fill(targets == self.config.vocab_size, IGNORED).to(logits.device)
        total = F.nll_loss(logits.flatten(0, 1), targets.flatten(), reduction="sum")
        return total / ((targets != IGNORED).sum() if items is None else items)

    def get_input_embeddings(self) -> torch.nn.Module:
        return self.model.embedding.tables[0]

    def _init_weights(self, module: torch.nn.Module) -> None:
        """`TransformerXL` has done that."""

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False


# With label smoothing, `Trainer` shifts the labels only for the classes that are named here.
MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[TxlConfig.model_type] = TxlForCausalLM.__name__


def _checked_mask(ids: Tensor, attention_mask: Tensor | None, cache: TxlCache | None) -> Tensor:
    if attention_mask is None:
        return torch.ones_like(ids)
    mask = attention_mask.cpu().long()
    expected = (len(ids), ids.size(1) + (cache.length if cache else 0))
    if mask.shape not in (expected, ids.shape):
        raise UserError(f"attention_mask has the shape {list(mask.shape)}, not {list(expected)}.")
    has_gap = (F.pad(mask, (1, 0)).diff() > 0).sum(1).max() > 1
    if has_gap or (cache and (mask[:, -ids.size(1) :].diff(prepend=mask[:, :1] | 1) > 0).any()):
        raise UserError("attention_mask has padding within a row. To generate, pad on the left.")
    if cache is None and not mask.any(1).all():
        raise UserError("attention_mask hides a whole row. Give every row a token.")
    return mask


def _check_positions(
    name: str, positions: Tensor | None, mask: Tensor, cache: TxlCache | None
) -> None:
    """Positions are relative, so any that count up by one are what the model does anyway."""
    if positions is None:
        return
    positions = positions.cpu()[..., -mask.size(1) :]
    is_text = (mask[:, 1:] & mask[:, :-1]).bool()
    if ((positions.diff() != 1) & is_text).any():
        raise UserError(
            f"{name} must count up by one. Packed sequences are not supported: pad instead."
        )
    if cache is not None and not positions[..., 0].any():
        raise UserError(f"{name} starts again from 0, but the cache holds text. Leave one out.")
