"""A model's parameters packed into a few flat tensors, since DeepSpeed's cost goes by their number.

    flats[0]  everything outside the layers
    flats[1]  the first block of layers        24 layers make 6 blocks of 4
    ...

With several parameter groups, each of those is one flat tensor for each group.
A block's gradient is complete as soon as the backward pass leaves the block, so it can be reduced
while the earlier blocks compute. The model's own parameters keep their names, and share the flat
tensors' memory.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from txl_dist.model import TransformerXL
from txl_dist.model.adaptive import cross_entropy
from txl_dist.model.counts import layers_in_a_block
from txl_dist.model.layer import Context, Layers
from txl_dist.model.ops import seeded_dropout

ALIGNMENT = 8  # elements: GPU kernels want each tensor to start at a multiple of 16 bytes


class Layout(NamedTuple):
    """Where tensors lie in a flat one."""

    shapes: dict[str, tuple[int, ...]]
    sizes: tuple[int, ...]  # of each tensor, and of the padding that follows some
    is_padding: tuple[bool, ...]

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor], world_size: int) -> "Layout":
        """A layout where every rank's share of the flat tensor is equally long, and aligned."""
        pieces = []
        for tensor in tensors.values():
            pieces += [(tensor.numel(), False), (-tensor.numel() % ALIGNMENT, True)]
        pieces.append((-sum(size for size, _ in pieces) % (ALIGNMENT * world_size), True))
        sizes, is_padding = zip(*(piece for piece in pieces if piece != (0, True)), strict=True)
        return cls({name: tuple(t.shape) for name, t in tensors.items()}, sizes, is_padding)

    def spans(self) -> dict[str, range]:
        ends = zip(accumulate(self.sizes), self.sizes, self.is_padding, strict=True)
        spans = (range(end - size, end) for end, size, is_padding in ends if not is_padding)
        return dict(zip(self.shapes, spans, strict=True))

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


Packed = tuple[list[Layout], list[Tensor]]  # flat tensors, and what lies where in them


def _with_weights(block: Layers, weights: dict[str, Tensor], *inputs: Any) -> list[Tensor]:
    return functional_call(block, weights, inputs, tie_weights=False)


def run_block(
    block: Layers, packed: Packed, *inputs: Any, run: Callable[..., Any] = _with_weights
) -> list[Tensor]:
    return run(block, _views(*packed), *inputs)


def _views(layouts: Sequence[Layout], flats: Sequence[Tensor]) -> dict[str, Tensor]:
    each = (layout.views(flat) for layout, flat in zip(layouts, flats, strict=True))
    return {name: view for views in each for name, view in views.items()}


class FlatLayers(Layers):
    """The same layers, run a block at a time, with gradients going to the blocks' flat tensors."""

    def __init__(self, layers: Layers) -> None:
        super().__init__(layers)
        size = layers_in_a_block(len(layers))
        self.spans = [slice(start, start + size) for start in range(0, len(layers), size)]
        self.blocks = [Layers(list(layers)[span], layers.recomputes) for span in self.spans]
        self.packed: list[Packed] = []  # of each block
        self.run_block = run_block
        self.wait_for: Callable[[Sequence[Tensor]], None] = lambda flats: None

    def forward(self, h: Tensor, contexts: Sequence[Context]) -> list[Tensor]:
        outputs = [h]
        for span, block, packed in zip(self.spans, self.blocks, self.packed, strict=True):
            self.wait_for(packed[1])
            outputs += self.run_block(block, packed, outputs[-1], contexts[span])
        return outputs[1:]


class FlatModel(nn.Module):
    """Takes over a model. It is called like `module`, but its only parameters are flat tensors.

    `module` is the model or holds it. Parameters of different `group_of` share no flat tensor.
    """

    def __init__(
        self,
        model: TransformerXL,
        world_size: int = 1,
        module: nn.Module | None = None,
        group_of: Mapping[Tensor, int] | None = None,
    ) -> None:
        super().__init__()
        module = module or model
        layers = model.layers = FlatLayers(model.layers)
        self._unregistered = (module, model)  # in a tuple, where `parameters()` does not look
        self._parameters_by_name = dict(model.named_parameters())
        name_of = {parameter: name for name, parameter in model.named_parameters()}
        self.flats = nn.ParameterList()
        self.layouts: list[Layout] = []  # by the model's names
        self.groups: list[int] = []

        def pack(named: Mapping[str, nn.Parameter]) -> Packed:
            by_group: dict[int, dict[str, nn.Parameter]] = defaultdict(dict)
            for name, parameter in named.items():
                by_group[group_of[parameter] if group_of else 0][name] = parameter
            for group, own in by_group.items():
                layout = Layout.of({name_of[p]: p for p in own.values()}, world_size)
                self.flats.append(layout.pack(self._parameters_by_name.__getitem__, model.device))
                self.layouts.append(layout)
                self.groups.append(group)
            layouts = [Layout.of(own, world_size) for own in by_group.values()]
            return layouts, list(self.flats)[-len(layouts) :]

        in_layers = set(layers.parameters())
        others = {name: p for name, p in model.named_parameters() if p not in in_layers}
        self._others = pack(others)
        layers.packed = [pack(dict(block.named_parameters())) for block in layers.blocks]
        # A tied tensor has several names, and is stored under the first.
        self._stored_names = {
            name: name_of[parameter]
            for name, parameter in module.named_parameters(remove_duplicate=False)
            if parameter not in in_layers
        }
        self.share_memory_with_model()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self.wait_for(self._others[1])
        views = _views(*self._others)
        weights = {name: views[stored] for name, stored in self._stored_names.items()}
        return functional_call(self._unregistered[0], weights, args, kwargs, tie_weights=False)

    def wait_for(self, flats: Sequence[Tensor]) -> None:
        self._unregistered[1].layers.wait_for(flats)

    def set_wait(self, wait_for: Callable[[Sequence[Tensor]], None]) -> None:
        """The forward pass will call it just before it uses some flat tensors."""
        self._unregistered[1].layers.wait_for = wait_for

    def share_memory_with_model(self) -> None:
        """Points the model's parameters at the flat tensors, wherever those now are."""
        for layout, flat in zip(self.layouts, self.flats, strict=True):
            for name, view in layout.views(flat.data).items():
                self._parameters_by_name[name].data = view

    def set_compiled(self, compiled: bool) -> None:
        """Turns compilation on or off: of the blocks, the other dropouts, and the head's loss.

        One graph serves all blocks and steps.
        """
        from torch._inductor import config as inductor

        # Slurm signals every process of a job. A pool of compilers would die, and be waited for.
        inductor.compile_threads = 1

        def chosen(function: Callable[..., Any], **settings: Any) -> Any:
            return torch.compile(function, dynamic=False, **settings) if compiled else function

        model = self._unregistered[1]
        if self.flats[0].is_cuda:
            # Compiling the split too would launch a copy for each gradient. Combo kernels launch
            # independent small ones together, such as the sums for the biases.
            run = chosen(_with_weights, options={"combo_kernels": True})
            model.layers.run_block = partial(run_block, run=run)
        else:
            model.layers.run_block = chosen(run_block)
        model.softmax.tables[0].cross_entropy = chosen(cross_entropy)
        for dropout in (model.input_dropout, model.position_dropout, model.output_dropout):
            dropout.seeded_dropout = chosen(seeded_dropout)

    def by_name(self, whole: Callable[[nn.Parameter], Tensor]) -> Callable[[str], Tensor]:
        """Given a look-up of state by flat tensor, returns a look-up by parameter name."""
        index_of = {name: i for i, layout in enumerate(self.layouts) for name in layout.shapes}

        @lru_cache(maxsize=1)
        def views(i: int) -> dict[str, Tensor]:
            return self.layouts[i].views(whole(self.flats[i]).detach())

        return lambda name: views(index_of[name])[name]
