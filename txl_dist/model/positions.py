"""Position encodings: the sinusoid table R, and the layers of the paper's ablations."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from txl_dist.attention import Operands
from txl_dist.attention.plain import KeysAndValues
from txl_dist.config import ModelConfig, plugins
from txl_dist.errors import UserError
from txl_dist.model.layer import Context, Layer
from txl_dist.model.rotary import RotaryLayer


def relative_positions(
    count: int, d_model: int, clamp_len: int | None, device: torch.device
) -> Tensor:
    """[count, d_model], for distances `count - 1` down to 0.

    Always fp32, and by `outer`, which autocast leaves alone: bf16 cannot count past 256.
    """
    distances = torch.arange(count - 1, -1, -1, dtype=torch.float32, device=device)
    if clamp_len is not None:
        distances = distances.clamp(max=clamp_len)
    exponents = torch.arange(0, d_model, 2, dtype=torch.float32, device=device) / d_model
    angles = torch.outer(distances, 1 / 10000**exponents)
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


def make_layer(config: ModelConfig, index: int) -> Layer:
    kinds = {"relative": Layer, "rotary": RotaryLayer, "shaw": ShawLayer}
    layer = (
        _users_layer(config) if config.layer else kinds.get(config.positions, AbsoluteLayer)(config)
    )
    layer.index = index
    return layer


def _users_layer(config: ModelConfig) -> Layer:
    assert config.layer
    with torch.device("cpu"):  # or tensors that the module makes on import could be meta ones
        kind = plugins.resolve("model.layer", config.layer)
    named = f"model.layer={config.layer}"
    if not (isinstance(kind, type) and issubclass(kind, Layer)):
        raise UserError(f"{named} is not a subclass of txl_dist.Layer.")
    if kind.has_relative_positions and kind.rotate is not Layer.rotate:
        raise UserError(f"{named} overrides rotate, so it must set has_relative_positions = False.")
    if config.untie_r and not kind.has_relative_positions:
        raise UserError(f"{named} has no u and v, so model.untie_r does not apply. Unset it.")
    layer = kind(config)
    if buffers := layer.state_dict().keys() & dict(layer.named_buffers()).keys():
        raise UserError(
            f"{named} has the buffer {min(buffers)}, and only parameters are saved. "
            "If it is a constant, register it with persistent=False."
        )
    return layer


def _counting_down(table: Tensor, count: int) -> Tensor:
    """Rows `count - 1` down to 0 of [..., rows, width]. Its last row serves for all beyond."""
    places = torch.arange(count - 1, -1, -1, device=table.device)
    return table.index_select(-2, places.clamp(max=table.size(-2) - 1))


class ShawLayer(Layer):
    """`score[i, j] = q_i . (k_j + a[i - j]) + b[i - j]`, with `a` and `b` learnt."""

    has_relative_positions = False

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        distances = config.max_distance + 1
        self.by_distance = nn.Parameter(torch.empty(config.n_head, distances, config.d_head))
        self.bias = nn.Parameter(torch.empty(config.n_head, distances, 1))

    def project_positions(self, positions: Tensor) -> Tensor:
        return _counting_down(torch.cat([self.by_distance, self.bias], dim=-1), len(positions))

    def _project(self, h: Tensor, context: Context) -> tuple[Operands, KeysAndValues | None]:
        # b is one more column of r, against a 1 in q. Attention then divides by the root of a
        # width that is one too many, which the factor undoes.
        (q, k, v, r, u, _, first_key), _ = super()._project(h, context)
        q = F.pad(q, (0, 1), value=1) * (1 + 1 / self.config.d_head) ** 0.5
        k, v, zeros = (F.pad(x, (0, 1)) for x in (k, v, u))
        return Operands(q, k, v, r, zeros, zeros, first_key), None

    def _merge_heads(self, heads: Tensor) -> Tensor:
        return super()._merge_heads(heads[..., :-1])


class AbsoluteLayer(Layer):
    """A layer that adds positions to its input. They count down to 0 at the segment's end.

    Vaswani's are sinusoids, at the first layer only. Al-Rfou's are learnt, at every layer.
    """

    has_relative_positions = False

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        shape = (config.max_distance + 1, config.d_model)
        self.learnt = nn.Parameter(torch.empty(shape)) if config.positions == "al_rfou" else None

    def forward(self, h: Tensor, context: Context) -> Tensor:
        return super().forward(*self.add_positions(h, context))

    def operands(self, h: Tensor, context: Context) -> Operands:
        return super().operands(*self.add_positions(h, context))

    def add_positions(self, h: Tensor, context: Context) -> tuple[Tensor, Context]:
        memory, positions = context.memory, context.positions
        assert memory is not None and positions is not None, "these positions cannot be cached"
        if self.learnt is not None:
            positions = _counting_down(self.learnt, len(positions))
        elif self.index > 0:
            return h, context
        length = h.size(1)
        return h + positions[-length:], context._replace(memory=memory + positions[:-length])
