"""Checks of the fast paths against the plain ones, on two layers of a config's shape."""

from typing import NamedTuple

import torch
from torch import Tensor

from txl_dist.attention.choose import kernel_applies, training_shape
from txl_dist.attention.fused.trial import run_trial
from txl_dist.bench.workloads import random_tokens, trainable
from txl_dist.check.findings import Finding
from txl_dist.cluster.group import Group
from txl_dist.config import Config, EvalConfig, build_config
from txl_dist.inference.loading import inference_shape
from txl_dist.inference.streams import open_stream
from txl_dist.model import TransformerXL
from txl_dist.model.ops import DTYPES, resolve_precision
from txl_dist.train.engines import create_engine
from txl_dist.train.step import TrainStep
from txl_dist.train.task import Task

STEPS = 3  # a CUDA graph is captured in the first, and the memory is in use from the second
VOCAB_SIZE = 512
TOLERANCE = {"fp32": 1e-3, "bf16": 5e-2, "fp16": 1e-2}  # as a share of the plain result's norm
PLAIN = {
    "model.attention": "plain",
    "model.activation_checkpointing": False,
    **{key: value for key, value in Config().flat().items() if key.startswith("engine.")},
    "engine.zero_stage": 0,
    "engine.precision": "fp32",
    "engine.compile": False,
    "engine.cuda_graphs": False,
}


def shrunk(config: Config) -> Config:
    """The config with one lane for each rank, and what a check has no time for cut down."""
    clusters = len(config.model.cutoffs) + 1
    return build_config(
        config.flat()
        | {
            "model.n_layer": min(config.model.n_layer, 2),
            "model.vocab_size": VOCAB_SIZE,
            "model.cutoffs": [VOCAB_SIZE * i // clusters for i in range(1, clusters)],
            "train.batch_size": 1,
            "train.replicas": 1,
            "optim.update_every": 1,
            "optim.warmup_steps": 0,
            "optim.min_lr": 0,
            "optim.lr": 1e-6,  # Adam would turn rounding in a gradient into whole steps
        }
    )


def check_attention(config: Config, device: torch.device) -> Finding:
    """The kernel's trials for training and for inference, on this very GPU and not from a cache."""
    dtype = DTYPES[resolve_precision(config.engine.precision, device)]
    shapes = [training_shape(config, dtype), inference_shape(config, device)]
    shapes = [shape for shape in shapes if kernel_applies(device.type, shape.dtype, shape.width)]
    if config.model.requested_attention not in ("auto", "triton") or not shapes:
        return Finding("not used with this device and config")
    failures = (run_trial(shape, device, use_cache=False).failure for shape in shapes)
    return Finding("compared with plain attention", next(filter(None, failures), None))


class _Trained(NamedTuple):
    how: str
    results: dict[str, Tensor]


def check_training(config: Config, group: Group) -> Finding:
    """The config's engine, precision, attention, compilation and graphs, against none of them."""
    plain = _train(build_config(config.flat() | PLAIN), group).results
    how, fast = _train(config, group)
    # In fp16 an early step may overflow, and is then skipped.
    precision = resolve_precision(config.engine.precision, group.device)
    if precision == "fp16":
        fast["gradient norm"] = fast["gradient norm"].where(
            fast["gradient norm"].isfinite(), plain["gradient norm"]
        )
    problems = {name: _compare(name, fast[name], plain[name], precision) for name in plain}
    own = problems["memory"] or problems["loss"]
    # The norm is of all ranks' gradients, so it counts only if no rank has a fault of its own.
    return Finding(how, own if group.first(own) else problems["gradient norm"])


def check_inference(config: Config, device: torch.device) -> Finding:
    """Cached keys and values, as validation uses them, against the training forward pass."""
    train = config.train
    torch.manual_seed(0)
    model = TransformerXL(config.model.using("plain"), compress=config.compress).to(device).eval()
    _randomise(model)
    ids = random_tokens(config, 1, 2 * train.tgt_len)
    memory = model.empty_memory(1, train.mem_len)
    with torch.no_grad():
        for segment in ids.chunk(2, dim=1):
            plain, memory = model.forward_hidden(segment, memory)
    settings = EvalConfig(tgt_len=train.tgt_len, mem_len=train.mem_len, cmem_len=memory.cmem_len)
    stream = open_stream(model, settings, 1)
    # In other pieces than the segments, so that a row's place in a call cannot matter.
    pieces = ids.tensor_split([1, train.tgt_len + 1], dim=1)
    cached = torch.cat([stream.read(own) for own in pieces if own.numel()], 1)[:, train.tgt_len :]
    return Finding(
        "compared with the training forward pass", _compare("output", cached, plain, "fp32")
    )


def _train(config: Config, group: Group) -> _Trained:
    torch.manual_seed(0)
    model, setup = trainable(config, group)
    _randomise(model)
    engine = create_engine(model, setup)
    lanes = range(group.rank, group.rank + 1)
    whole = build_config(config.flat() | {"train.batch_size": group.world_size})
    train_step = TrainStep(engine, Task(config), whole, group, [lanes])
    numbers = []
    with train_step:
        for step in range(1, STEPS + 1):
            torch.manual_seed(step)
            ids = random_tokens(config, group.world_size, config.train.tgt_len + 1)[lanes]
            batch = {"tokens": ids[:, :-1], "targets": ids[:, 1:]}
            tail_targets = list(map(max, zip(*group.gather(train_step.check(batch)), strict=True)))
            numbers.append(train_step(step, batch, tail_targets).numbers().cpu())
    norms, losses = torch.stack(numbers).tensor_split([1], dim=1)
    how = setup.describe(model.config.attention)
    memory = train_step.memories[lanes].rows
    return _Trained(how, {"memory": memory, "loss": losses, "gradient norm": norms})


@torch.no_grad()
def _randomise(model: TransformerXL) -> None:
    """Weights with which every part of a layer shows in its output. Zeros would hide it."""
    generator = torch.Generator().manual_seed(0)
    for weight in [*model.layers.parameters(), *model.parameters(recurse=False)]:
        size = weight.size(-1) ** -0.5 if weight.ndim == 2 else 0.1
        weight.add_((size * torch.randn(weight.shape, generator=generator)).to(weight))


def _compare(name: str, fast: Tensor, plain: Tensor, precision: str) -> str | None:
    error = float((fast.float() - plain).norm() / plain.norm().clamp(min=1e-12))
    if error <= TOLERANCE[precision]:
        return None
    return f"its {name} is off by {error:.1%} from what the plain implementation gives."
