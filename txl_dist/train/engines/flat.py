"""A model's parameters packed into a few flat tensors, since DeepSpeed's cost goes by their number.

    flats[0]  everything outside the layers
    flats[1]  the first block of layers        24 layers make 6 blocks of 4
    ...

A block's gradient is complete as soon as the backward pass leaves the block, so it can be reduced
while the earlier blocks compute. The model's own parameters keep their names, and share the flat
tensors' memory.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from txl_dist.model import TransformerXL
from txl_dist.model.layer import Layers
from txl_dist.model.transformer import Output

ALIGNMENT = 8  # elements: GPU kernels want each tensor to start at a multiple of 16 bytes
LARGEST_BLOCK = 4  # layers; larger blocks take longer to compile
FEWEST_BLOCKS = 4  # with fewer, little of the reduction overlaps the backward pass


def layers_in_a_block(n_layer: int) -> int:
    """A divisor of `n_layer`, so that one compiled graph serves every block."""
    largest = max(min(LARGEST_BLOCK, n_layer // FEWEST_BLOCKS), 1)
    return max(size for size in range(1, largest + 1) if n_layer % size == 0)


class Layout(NamedTuple):
    """Where tensors lie in a flat one."""

    shapes: dict[str, tuple[int, ...]]
    sizes: tuple[int, ...]  # of each tensor, and of the padding that follows some
    is_padding: tuple[bool, ...]

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor], world_size: int) -> "Layout":
        """Every rank's share of the flat tensor is equally long, and aligned."""
        pieces = []
        for tensor in tensors.values():
            pieces += [(tensor.numel(), False), (-tensor.numel() % ALIGNMENT, True)]
        pieces.append((-sum(size for size, _ in pieces) % (ALIGNMENT * world_size), True))
        sizes, is_padding = zip(*(piece for piece in pieces if piece != (0, True)), strict=True)
        return cls({name: tuple(t.shape) for name, t in tensors.items()}, sizes, is_padding)

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        # One split, whose backward pass is one concatenation. A slice's would fill a whole flat.
        pieces = zip(flat.split_with_sizes(self.sizes), self.is_padding, strict=True)
        tensors = [piece for piece, is_padding in pieces if not is_padding]
        shapes = self.shapes.items()
        return {name: t.view(shape) for (name, shape), t in zip(shapes, tensors, strict=True)}

    @torch.no_grad()
    def pack(self, tensor_of: Callable[[str], Tensor], device: torch.device) -> Tensor:
        flat = torch.zeros(sum(self.sizes), dtype=torch.float32, device=device)
        for name, view in self.views(flat).items():
            view.copy_(tensor_of(name))
        return flat


def run_block(block: Layers, layout: Layout, flat: Tensor, *inputs: Any) -> list[Tensor]:
    return functional_call(block, layout.views(flat), inputs, tie_weights=False)


class FlatLayers(Layers):
    """The same layers, run a block at a time, with gradients going to the blocks' flat tensors."""

    def __init__(self, layers: Layers, world_size: int) -> None:
        super().__init__(layers)
        size = layers_in_a_block(len(layers))
        self.spans = [slice(start, start + size) for start in range(0, len(layers), size)]
        self.blocks = [Layers(list(layers)[span]) for span in self.spans]
        self.layout = Layout.of(dict(self.blocks[0].named_parameters()), world_size)
        self.flats: list[Tensor] = []
        self.run_block = run_block

    def forward(
        self,
        h: Tensor,
        memories: Sequence[Tensor],
        positions: Tensor,
        first_key: Tensor,
        u_and_v: Tensor | None,
        seeds: Tensor | None,
    ) -> list[Tensor]:
        outputs = [h]
        for span, block, flat in zip(self.spans, self.blocks, self.flats, strict=True):
            own_seeds = None if seeds is None else seeds[span]
            inputs = (outputs[-1], memories[span], positions, first_key, u_and_v, own_seeds)
            outputs += self.run_block(block, self.layout, flat, *inputs)
        return outputs[1:]


class FlatModel(nn.Module):
    """Takes over a model and is called like it, but its only parameters are the flat tensors."""

    def __init__(self, model: TransformerXL, world_size: int = 1) -> None:
        super().__init__()
        layers = model.layers = FlatLayers(model.layers, world_size)
        self._unregistered = (model, layers)  # in a tuple, where `parameters()` does not look
        self._parameters_by_name = dict(model.named_parameters())
        name_of = {parameter: name for name, parameter in model.named_parameters()}
        # A tied tensor has several names, and is stored under the first.
        self._outside_layers = {
            name: name_of[parameter]
            for name, parameter in model.named_parameters(remove_duplicate=False)
            if not name.startswith("layers.")
        }
        groups = [
            self._outside_layers.values(),
            *([name_of[parameter] for parameter in block.parameters()] for block in layers.blocks),
        ]
        self.layouts = [
            Layout.of({name: self._parameters_by_name[name] for name in names}, world_size)
            for names in groups
        ]
        self.flats = nn.ParameterList(
            layout.pack(self._parameters_by_name.__getitem__, model.device)
            for layout in self.layouts
        )
        layers.flats = list(self.flats)[1:]
        self.share_memory_with_model()

    def forward(self, *args: Any, **kwargs: Any) -> Output:
        views = self.layouts[0].views(self.flats[0])
        weights = {name: views[stored] for name, stored in self._outside_layers.items()}
        return functional_call(self._unregistered[0], weights, args, kwargs, tie_weights=False)

    def share_memory_with_model(self) -> None:
        """Call it after the flat tensors move. Recomputation reads the model's own parameters."""
        for layout, flat in zip(self.layouts, self.flats, strict=True):
            for name, view in layout.views(flat.data).items():
                self._parameters_by_name[name].data = view

    def set_compiled(self, compiled: bool) -> None:
        """One graph serves all blocks, and shapes are fixed, so only the first pass compiles."""
        from torch._inductor import config as inductor

        # Slurm signals every process of a job. A pool of compilers would die, and be waited for.
        inductor.compile_threads = 1
        layers = self._unregistered[1]
        layers.run_block = torch.compile(run_block, dynamic=False) if compiled else run_block

    def by_name(self, whole: Callable[[nn.Parameter], Tensor]) -> Callable[[str], Tensor]:
        """Turns a way to get a flat tensor's whole state into a way to get a named parameter's."""
        index_of = {name: i for i, layout in enumerate(self.layouts) for name in layout.shapes}

        @lru_cache(maxsize=1)
        def views(i: int) -> dict[str, Tensor]:
            return self.layouts[i].views(whole(self.flats[i]).detach())

        return lambda name: views(index_of[name])[name]
