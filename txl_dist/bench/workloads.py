"""This project's workloads, through the same engine and streams that users run."""

import itertools
from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor, nn

from txl_dist.bench.runner import Workload
from txl_dist.cluster.group import Group
from txl_dist.config import Config, override
from txl_dist.inference.loading import frozen_model, inference_attention
from txl_dist.inference.streams import CHUNK, Stream, open_stream
from txl_dist.inference.streams.decoder import decoder_for
from txl_dist.model import TransformerXL
from txl_dist.model.ops import DTYPES, resolve_precision
from txl_dist.model.regularisers import DropoutSeeds
from txl_dist.train.engines import create_engine
from txl_dist.train.engines.base import EngineSetup
from txl_dist.train.engines.flat import FlatModel
from txl_dist.train.place import should_compile, should_use_cuda_graphs, training_attention
from txl_dist.train.step import TrainStep
from txl_dist.train.task import Task


def activation_bytes(model: nn.Module, loss: Callable[[], Tensor]) -> dict[str, int]:
    """Tensor bytes beyond weights and gradients: `kept` for backward, and at the `peak`."""
    parameters = list(model.parameters())
    weights = {parameter.untyped_storage().data_ptr() for parameter in parameters}
    kept = {}

    def note(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weights:
            kept[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss().backward()  # from here on, the gradients exist
    peak = _peak_growth(lambda: loss().backward(), parameters[0].device)
    return {"kept": sum(kept.values()), "peak": peak}


def _peak_growth(step: Callable[[], object], device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = profile.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return max(accumulate(size for _, size in changes))


def random_tokens(config: Config, lanes: int, length: int) -> Tensor:
    """Ids by Zipf's law, so that an adaptive softmax's clusters get about their real shares."""
    assert config.model.vocab_size
    return (config.model.vocab_size ** torch.rand(lanes, length)).long() - 1


def _tokens_and_targets(config: Config) -> tuple[Tensor, Tensor]:
    ids = random_tokens(config, config.train.batch_size, config.train.tgt_len + 1)
    return ids[:, :-1], ids[:, 1:]


def trainable(config: Config, group: Group) -> tuple[TransformerXL, EngineSetup]:
    """A new model and its engine's settings, for `train.batch_size` lanes on each rank."""
    device = group.device
    lanes = config.train.batch_size
    precision = resolve_precision(config.engine.precision, device)
    setup = EngineSetup(
        config.engine,
        config.optim,
        device,
        precision,
        micro_batch_size=lanes,
        micro_batches=1,
        compile=should_compile(config, group),
        cuda_graphs=should_use_cuda_graphs(config, device),
    )
    attention = training_attention(config, group, precision, lanes)
    with device:
        return TransformerXL(config.model.using(attention), compress=config.compress), setup


def train(config: Config, group: Group) -> Workload:
    engine = create_engine(*trainable(config, group))
    lanes = config.train.batch_size
    whole = override(config, [f"train.batch_size={lanes * group.world_size}"])
    train_step = TrainStep(engine, Task(config), whole, group, [range(lanes)])
    memory = train_step.memories[range(lanes)].memory
    memory.filled.fill_(memory.capacity)
    tokens, targets = _tokens_and_targets(config)
    batch = {"tokens": tokens, "targets": targets}
    tail_targets = list(map(max, zip(*group.gather(train_step.check(batch)), strict=True)))
    steps = itertools.count(1)

    def activations() -> dict[str, int]:
        train_step.release_graph()
        with group.device:  # a twin without the engine, whose buffers would blur the count
            model = TransformerXL(engine.model.config, compress=config.compress).to(
                memory.rows[0].dtype
            )
        return activation_bytes(model, lambda: model(tokens, targets, memory).nll.mean())

    return Workload(
        step=lambda: train_step(next(steps), batch, tail_targets),
        tokens=lanes * config.train.tgt_len,
        activations=activations,
        close=train_step.release_graph,
    )


def compute_alone(config: Config, group: Group) -> Workload:
    """A rank's part of a training step, with no engine and so no communication."""
    model, setup = trainable(config, group)
    flat = FlatModel(model).to(DTYPES[setup.precision])
    flat.share_memory_with_model()
    flat.set_compiled(setup.compile)
    memory = model.empty_memory(config.train.batch_size, config.train.mem_len)
    memory.filled.fill_(memory.capacity)
    sharing = group.world_size if config.engine.zero_stage else 1
    shard = torch.zeros(sum(p.numel() for p in model.parameters()) // sharing, device=group.device)
    shard.grad = torch.zeros_like(shard)
    adam = torch.optim.Adam([shard], fused=True)
    tokens, targets = _tokens_and_targets(config)
    seed = torch.zeros(1, dtype=torch.int32, device=group.device)
    seeds = DropoutSeeds.of(seed, range(len(tokens)), config.model.n_layer)

    def step() -> None:
        flat(tokens, targets, memory, seeds=seeds).nll.mean().backward()
        adam.step()
        flat.zero_grad()

    return Workload(step, tokens.numel())


def _frozen(config: Config, group: Group) -> TransformerXL:
    with group.device:
        weights = dict(TransformerXL(config.model, compress=config.compress).named_parameters())
    return frozen_model(config, weights, group.device, inference_attention(config, group))


def _full_stream(config: Config, group: Group) -> Stream:
    settings = config.resolved_eval()
    stream = open_stream(_frozen(config, group), settings)
    stream.read(random_tokens(config, 1, settings.mem_len or 1))
    return stream


def evaluate(config: Config, group: Group) -> Workload:
    stream = _full_stream(config, group)

    def step() -> None:
        tokens = random_tokens(config, 1, CHUNK + 1)
        stream.score(tokens[:, :-1], tokens[:, 1:]).cpu()

    return Workload(step, CHUNK)


def generate(config: Config, group: Group) -> Workload:
    decoder = decoder_for(_full_stream(config, group))
    token = random_tokens(config, 1, 1)
    return Workload(lambda: token.copy_(decoder.predict(token).argmax(-1, keepdim=True)), 1)


def slide(config: Config, group: Group) -> Workload:
    """Evaluation without memory: a whole window is computed for each token."""
    model = _frozen(config, group)
    window = config.resolved_eval().mem_len or 1

    @torch.inference_mode()
    def step() -> None:
        tokens = random_tokens(config, 1, window + 1)
        model(tokens[:, :-1], tokens[:, 1:], model.empty_memory(1, 0, 0)).nll[:, -1].cpu()

    return Workload(step, 1)
