"""The position encodings that the paper compares its own with. None has Wr, u or v."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from txl_dist.attention import Operands
from txl_dist.attention.plain import KeysAndValues
from txl_dist.config import ModelConfig
from txl_dist.model.layer import Keys, Layer


def make_layer(config: ModelConfig, index: int) -> Layer:
    if config.positions == "relative":
        return Layer(config)
    return ShawLayer(config) if config.positions == "shaw" else AbsoluteLayer(config, index)


def _counting_down(table: Tensor, count: int) -> Tensor:
    """Rows `count - 1` down to 0 of [..., rows, width]. Its last row serves for all beyond."""
    places = torch.arange(count - 1, -1, -1, device=table.device)
    return table.index_select(-2, places.clamp(max=table.size(-2) - 1))


class _LayerWithoutWr(Layer):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        del self.position

    @staticmethod
    def _unbiased(q: Tensor, keys: Keys) -> tuple[Operands, KeysAndValues | None]:
        zeros = q.new_zeros(q.size(1), q.size(3))
        r = keys.r.to(q.dtype)
        return Operands(q, keys.k, keys.v, r, zeros, zeros, keys.first), keys.memory


class ShawLayer(_LayerWithoutWr):
    """score = q . k + q . r[distance] + b[distance], with r and b learnt."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        shape = (config.n_head, config.max_distance + 1)
        self.by_distance = nn.Parameter(torch.empty(*shape, config.d_head))
        self.bias = nn.Parameter(torch.empty(*shape, 1))

    def project_positions(self, positions: Tensor) -> Tensor:
        return _counting_down(torch.cat([self.by_distance, self.bias], dim=-1), len(positions))

    def _operands(
        self, h: Tensor, keys: Keys, shared_u_and_v: Tensor | None
    ) -> tuple[Operands, KeysAndValues | None]:
        # b rides in one more column of r, against a 1 in q. Attention then divides by the root of
        # a width that is one too many, which the factor undoes.
        q = F.pad(self.project_queries(h), (0, 1), value=1) * (1 + 1 / self.config.d_head) ** 0.5
        k, v, *memory = (F.pad(x, (0, 1)) for x in (keys.k, keys.v, *(keys.memory or ())))
        padded = Keys(k, v, keys.r, keys.first, (memory[0], memory[1]) if memory else None)
        return self._unbiased(q, padded)

    def _merge_heads(self, heads: Tensor) -> Tensor:
        return super()._merge_heads(heads[..., :-1])


class AbsoluteLayer(_LayerWithoutWr):
    """Positions count down to 0 at the segment's end, and are added to the layer's input.

    Vaswani's are sinusoids, at the first layer only. Al-Rfou's are learnt, at every layer.
    """

    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__(config)
        self.is_first, shape = index == 0, (config.max_distance + 1, config.d_model)
        self.learnt = nn.Parameter(torch.empty(shape)) if config.positions == "al_rfou" else None

    def gather(
        self, h: Tensor, memory: Tensor, positions: Tensor, first_key: Tensor
    ) -> tuple[Tensor, Keys]:
        if self.learnt is not None:
            positions = _counting_down(self.learnt, len(positions))
        if self.learnt is not None or self.is_first:
            h, memory = h + positions[-h.size(1) :], memory + positions[: -h.size(1)]
        return super().gather(h, memory, positions, first_key)

    def project_positions(self, positions: Tensor) -> Tensor:
        return positions.new_zeros(self.config.n_head, 1, self.config.d_head)

    def _operands(
        self, h: Tensor, keys: Keys, shared_u_and_v: Tensor | None
    ) -> tuple[Operands, KeysAndValues | None]:
        return self._unbiased(self.project_queries(h), keys)
