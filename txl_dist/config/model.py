"""The config keys that describe a model: the `model` and `compress` sections."""

from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from txl_dist.config.section import CODE_NAME, Fraction, Section, Text, unquoted

LLAMA_LAYER: dict[str, Any] = {
    "positions": "rotary",
    "norm": "rms",
    "activation": "swiglu",
    "pre_lnorm": True,
    "final_norm": True,
}


class ModelConfig(Section):
    """A model's shape and regularisation: the `model` keys of docs/reference/config.md.

    Example:
        >>> ModelConfig(vocab_size=256, n_layer=4, d_model=128, n_head=4, d_head=32, d_inner=512)
    """

    n_layer: PositiveInt = 12
    """Number of layers."""
    d_model: Annotated[int, Field(gt=0, multiple_of=2)] = 512
    """Width of the hidden state. It must be even."""
    n_head: PositiveInt = 8
    """Number of attention heads."""
    n_kv_head: PositiveInt | None = None
    """Number of key and value heads, for grouped-query attention. By default it is `n_head`."""
    d_head: PositiveInt = 64
    """Width of a head."""
    d_inner: PositiveInt = 2048
    """Width of the feed-forward layer."""
    d_embed: PositiveInt | None = None
    """Width of the most frequent tokens' embeddings. By default it is `d_model`."""
    dropout: Fraction = 0.1
    """Dropout on embeddings, positions, sublayers and the output."""
    dropatt: Fraction = 0.0
    """Dropout on attention probabilities."""
    dropout_in: Fraction | None = None
    """Replaces `dropout` on the embeddings."""
    dropout_out: Fraction | None = None
    """Replaces `dropout` on the last layer's output."""
    dropword: Fraction = 0.0
    """Drops whole word types from the input embedding."""
    variational_dropout: bool = False
    """Use one dropout mask for all of a lane's segment, except on attention probabilities."""
    activation_penalty: NonNegativeFloat = 0.0
    """Adds this times the mean square of the last layer's output to the loss."""
    temporal_penalty: NonNegativeFloat = 0.0
    """Adds this times the mean square of that output's change between tokens to the loss."""
    pre_lnorm: bool = False
    """Normalise before each sublayer instead of after it."""
    final_norm: bool = False
    """Normalise the last layer's output, as is usual with `pre_lnorm`."""
    norm: Literal["layer", "rms"] = "layer"
    """LayerNorm, or RMSNorm."""
    norm_eps: PositiveFloat = 1e-5
    """The epsilon of those norms."""
    activation: Literal["relu", "squared_relu", "swiglu"] = "relu"
    """The feed-forward layer's activation. `swiglu` has a third matrix, and no biases."""
    qk_norm: bool = False
    """Scale each head's queries and keys to a root mean square of 1."""
    zero_init: bool = False
    """Each sublayer's output projection starts at zero."""
    gating: Literal["none", "gru"] = "none"
    """`gru` puts GTrXL's gate in place of each residual sum, and implies `pre_lnorm`."""
    layer: Annotated[Text, BeforeValidator(unquoted)] | None = None
    """A subclass of `txl_dist.Layer` to use instead, as `my_pkg:MyLayer`."""
    cutoffs: tuple[PositiveInt, ...] = ()
    """The token ids at which the adaptive embedding and softmax start a new cluster."""
    div_val: PositiveInt = 1
    """Each cluster's embeddings are this many times narrower than those before."""
    tie_weight: bool = True
    """Share the tables between the embedding and the softmax."""
    tie_projs: bool = True
    """Also share the adaptive projections between them, except that of the first cluster."""
    untie_r: bool = False
    """Give each layer its own attention biases u and v."""
    positions: Literal["relative", "rotary", "shaw", "vaswani", "al_rfou"] = "relative"
    """How positions are encoded. `relative` is the paper's way, `rotary` is Llama's, and the others
    are from the paper's ablations."""
    rope_theta: PositiveFloat = 10_000.0
    """With `rotary`, the base of the frequencies."""
    rope_scaling: tuple[PositiveFloat, ...] = ()
    """With `rotary`, Llama 3's scaling as four numbers: the factor, the low and high frequency
    factors, and the original context length."""
    sink_len: NonNegativeInt = 0
    """With `rotary`, how many of a text's first tokens stay in view beside the memory."""
    sliding_window: PositiveInt | None = None
    """With `rotary`, the most rows that a token sees, as in Mistral."""
    family: Literal["llama", "mistral", "qwen2", "qwen3"] | None = None
    """The architecture in transformers that the model follows exactly, and is exported as. `txl
    import` sets it."""
    context_len: PositiveInt | None = None
    """The context that an imported model was trained for. An export records it again."""
    max_distance: PositiveInt = 512
    """With `shaw` and `al_rfou`, greater distances share this one's learnt encoding."""
    vocab_size: PositiveInt | None = None
    """The size of the vocabulary. Training takes it from the corpus, so only `txl plan` needs
    it."""
    init_std: PositiveFloat = 0.02
    """Standard deviation of the initial weights."""
    proj_init_std: PositiveFloat = 0.01
    """Standard deviation of the adaptive projections' initial weights."""
    attention: Literal["auto", "plain", "tiled", "sdpa", "triton"] = "auto"
    """The implementation of attention. `auto` is `tiled` on a CPU, `triton` on a GPU in 16 bits,
    and otherwise `sdpa`. With rotary positions it is always `sdpa`."""
    activation_checkpointing: bool = False
    """Recompute each layer in the backward pass: less memory for about a third more work."""

    @property
    def kv_heads(self) -> int:
        return self.n_kv_head or self.n_head

    @property
    def requested_attention(self) -> str:
        """`attention`, or "auto" if the device decides. Our own kernels are for relative scores."""
        return "sdpa" if (self.attention, self.positions) == ("auto", "rotary") else self.attention

    @property
    def cluster_widths(self) -> list[int]:
        first = self.d_embed or self.d_model
        return [first // self.div_val**i for i in range(len(self.cutoffs) + 1)]

    @property
    def cluster_ranges(self) -> list[range]:
        if self.vocab_size is None:
            raise ValueError("model.vocab_size is not set")
        return [range(*ends) for ends in pairwise((0, *self.cutoffs, self.vocab_size))]

    @property
    def has_projections(self) -> bool:
        return self.div_val > 1 or self.cluster_widths[0] != self.d_model

    @property
    def has_absolute_positions(self) -> bool:
        return self.positions in ("vaswani", "al_rfou")

    @property
    def normalises_first(self) -> bool:
        return self.pre_lnorm or self.gating != "none"

    def using(self, attention: str) -> Self:
        return self.model_copy(update={"attention": attention})

    def shape(self) -> dict[str, Any]:
        """The keys that give weights their meaning, and so cannot change once they exist."""
        keys = {"n_layer", "d_model", "n_head", "d_head", "d_inner", "pre_lnorm", "untie_r"}
        keys |= {"vocab_size", "cutoffs", "div_val", "tie_weight", "tie_projs"}
        keys |= {"positions", "max_distance", "final_norm", "activation", "qk_norm", "layer"}
        keys |= {"gating", "norm", "norm_eps", "rope_theta", "rope_scaling", "family"}
        resolved = {"d_embed": self.cluster_widths[0], "n_kv_head": self.kv_heads}
        return self.model_dump(mode="json", include=keys) | resolved

    @model_validator(mode="after")
    def _check_layer(self) -> Self:
        if self.layer and not CODE_NAME.fullmatch(self.layer):
            raise ValueError(f"model.layer={self.layer} must name a class, as my_pkg:MyLayer does.")
        if self.zero_init and self.gating != "none":
            raise ValueError(
                "model.zero_init does not go with model.gating: no gradient would pass."
            )
        if self.layer and self.positions != "relative":
            raise ValueError(f"model.layer needs model.positions=relative, not {self.positions}.")
        return self

    @model_validator(mode="after")
    def _check_attention(self) -> Self:
        if self.n_head % self.kv_heads:
            raise ValueError(
                f"model.n_kv_head={self.n_kv_head} does not divide model.n_head={self.n_head}."
            )
        if self.positions != "rotary":
            for key in ("rope_theta", "rope_scaling", "sink_len", "sliding_window"):
                if getattr(self, key) != ModelConfig.model_fields[key].default:
                    raise ValueError(f"model.{key} needs model.positions=rotary. Unset it.")
        elif self.d_head % 2:
            raise ValueError(
                f"model.positions=rotary needs an even model.d_head, not {self.d_head}."
            )
        elif self.attention in ("tiled", "triton"):
            raise ValueError(f"model.attention={self.attention} is not for rotary. Set it to auto.")
        scaling = self.rope_scaling
        if scaling and not (len(scaling) == 4 and scaling[1] < scaling[2]):
            raise ValueError("model.rope_scaling takes four numbers, such as 8,1,4,8192.")
        return self

    @model_validator(mode="after")
    def _check_family(self) -> Self:
        needed = dict(LLAMA_LAYER) | {"qk_norm": False, "gating": "none", "cutoffs": ()}
        needed |= {"div_val": 1, "d_embed": self.d_embed and self.d_model}
        needed |= {} if self.family == "mistral" else {"sliding_window": None}
        if self.family == "llama" and self.d_model % self.n_head:
            raise ValueError("model.family=llama needs a model.n_head that divides model.d_model.")
        wrong = [f"model.{k}={v}" for k, v in needed.items() if getattr(self, k) != v]
        if self.family and wrong:
            raise ValueError(f"model.family={self.family} needs {' '.join(wrong)}.")
        return self

    @model_validator(mode="after")
    def _check_clusters(self) -> Self:
        cutoffs = list(self.cutoffs)
        if cutoffs != sorted(set(cutoffs)):
            raise ValueError(f"model.cutoffs must rise, but they are {cutoffs}.")
        if cutoffs and self.vocab_size is not None and cutoffs[-1] >= self.vocab_size:
            raise ValueError(
                f"model.cutoffs {cutoffs} reach beyond the vocabulary of {self.vocab_size:,} "
                "tokens. Keep every cutoff below that."
            )
        if self.cluster_widths[-1] == 0:
            raise ValueError(
                f"model.div_val={self.div_val} leaves a cluster with no width "
                f"({self.cluster_widths}). Lower it, or use fewer model.cutoffs."
            )
        return self


class CompressConfig(Section):
    """Compressive memory: the `compress` keys of docs/reference/config.md.

    Example:
        >>> CompressConfig(cmem_len=64, rate=4, function="mean")
    """

    cmem_len: NonNegativeInt = 0
    """Rows of compressed memory that each layer keeps; 0 is a plain Transformer-XL."""
    rate: PositiveInt = 3
    """How many rows of memory become one compressed row. It must divide the segment's length."""
    function: Literal["conv", "dilated", "most_used", "mean", "max"] = "conv"
    """The compression function."""
    loss: Literal["attention", "autoencoder"] = "attention"
    """What trains `conv` and `dilated`: reconstructing the attention, or the rows."""

    @property
    def is_learnt(self) -> bool:
        return self.function in ("conv", "dilated")
