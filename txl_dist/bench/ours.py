"""This project's workloads, through the same engine and stream that users run."""

import itertools

import torch
from torch import Tensor

from txl_dist.bench.activations import activation_bytes
from txl_dist.bench.worker import Workload
from txl_dist.cluster.group import Group
from txl_dist.config import Config
from txl_dist.inference.frozen import frozen_model, inference_attention
from txl_dist.inference.streams import CHUNK, Stream, open_stream
from txl_dist.inference.streams.decoder import decoder_for
from txl_dist.model import Memory, TransformerXL
from txl_dist.model.precision import DTYPES, resolve_precision
from txl_dist.model.seeds import DropoutSeeds
from txl_dist.train.engines import create_engine
from txl_dist.train.engines.base import EngineSetup, MicroBatch
from txl_dist.train.engines.flat import FlatModel
from txl_dist.train.fast_paths import should_compile, should_use_cuda_graphs, training_attention
from txl_dist.train.step import Batch, TrainStep


def random_tokens(config: Config, lanes: int, length: int) -> Tensor:
    """By Zipf's law, so that an adaptive softmax's clusters get about their real shares."""
    assert config.model.vocab_size
    return (config.model.vocab_size ** torch.rand(lanes, length)).long() - 1


def _ids(config: Config) -> Tensor:
    return random_tokens(config, config.train.batch_size, config.train.tgt_len + 1)


def _full_memory(model: TransformerXL, config: Config) -> Memory:
    memory = model.empty_memory(config.train.batch_size, config.train.mem_len)
    memory.filled.fill_(memory.capacity)
    return memory


def _trainable(config: Config, group: Group) -> tuple[TransformerXL, EngineSetup]:
    device, lanes = group.device, config.train.batch_size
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
    engine, lanes = create_engine(*_trainable(config, group)), config.train.batch_size
    memory = _full_memory(engine.model, config)
    train_step = TrainStep(engine, config, group, [range(lanes)], [memory])
    batch = Batch.of(_ids(config), None, config.model, lanes)
    most = map(max, zip(*group.gather(batch.tail_targets), strict=True))
    batch = batch._replace(tail_targets=tuple(most))
    steps = itertools.count(1)

    def activations() -> dict[str, int]:
        train_step.release_graph()
        with group.device:  # a twin without the engine, whose buffers would blur the count
            model = TransformerXL(engine.model.config, compress=config.compress).to(
                memory.rows[0].dtype
            )
        tokens, targets, *_ = MicroBatch.of(batch.ids)
        return activation_bytes(model, lambda: model(tokens, targets, memory).nll.mean())

    return Workload(
        step=lambda: train_step(next(steps), batch),
        tokens=lanes * config.train.tgt_len,
        activations=activations,
        close=train_step.release_graph,
    )


def compute_alone(config: Config, group: Group) -> Workload:
    """A rank's part of a training step, with no engine and so no communication."""
    model, setup = _trainable(config, group)
    flat = FlatModel(model).to(DTYPES[setup.precision])
    flat.share_memory_with_model()
    flat.set_compiled(setup.compile)
    memory = _full_memory(model, config)
    sharing = group.size if config.engine.zero_stage else 1
    shard = torch.zeros(sum(p.numel() for p in model.parameters()) // sharing, device=group.device)
    shard.grad, adam = torch.zeros_like(shard), torch.optim.Adam([shard], fused=True)
    tokens, targets, *_ = MicroBatch.of(_ids(config))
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
    decoder, token = decoder_for(_full_stream(config, group)), random_tokens(config, 1, 1)
    return Workload(lambda: token.copy_(decoder.predict(token).argmax(-1, keepdim=True)), 1)


def slide(config: Config, group: Group) -> Workload:
    """Evaluation without memory: a whole window is computed for each token."""
    model, window = _frozen(config, group), config.resolved_eval().mem_len or 1

    @torch.inference_mode()
    def step() -> None:
        tokens = random_tokens(config, 1, window + 1)
        model(tokens[:, :-1], tokens[:, 1:], model.empty_memory(1, 0, 0)).nll[:, -1].cpu()

    return Workload(step, 1)
