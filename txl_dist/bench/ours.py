"""This project's workloads, through the same engine and stream that users run."""

import torch
from torch import Tensor

from txl_dist.bench.activations import activation_bytes
from txl_dist.bench.worker import Workload
from txl_dist.config import Config
from txl_dist.inference.frozen import frozen_model
from txl_dist.inference.stream import CHUNK, Stream
from txl_dist.model import TransformerXL
from txl_dist.model.precision import resolve_precision
from txl_dist.train.engines import create_engine
from txl_dist.train.engines.base import EngineSetup, MicroBatch


def random_tokens(config: Config, lanes: int, length: int) -> Tensor:
    """By Zipf's law, so that an adaptive softmax's clusters get about their real shares."""
    assert config.model.vocab_size
    return (config.model.vocab_size ** torch.rand(lanes, length)).long() - 1


def train(config: Config, device: torch.device) -> Workload:
    lanes, length = config.train.batch_size, config.train.tgt_len
    precision = resolve_precision(config.engine.precision, device)
    setup = EngineSetup(config.engine, config.optim, device, precision, lanes, micro_batches=1)
    engine = create_engine(TransformerXL(config.model), setup)
    memory = engine.model.empty_memory(lanes, config.train.mem_len)
    memory.filled.fill_(config.train.mem_len)

    def step() -> None:
        nonlocal memory
        _, memory = engine.accumulate(MicroBatch(random_tokens(config, lanes, length + 1)), memory)
        engine.step(config.optim.lr)

    def activations() -> dict[str, int]:
        model = TransformerXL(config.model).to(device, memory.rows[0].dtype)  # without the engine
        tokens = random_tokens(config, lanes, length + 1)
        return activation_bytes(
            model, lambda: model(tokens[:, :-1], tokens[:, 1:], memory)[0].mean()
        )

    return Workload(step, lanes * length, activations)


def _frozen(config: Config, device: torch.device) -> TransformerXL:
    return frozen_model(config, dict(TransformerXL(config.model).named_parameters()), device)


def _full_stream(config: Config, device: torch.device) -> Stream:
    settings = config.resolved_eval()
    stream = Stream(_frozen(config, device), settings)
    stream.read(random_tokens(config, 1, settings.mem_len or 1))
    return stream


def evaluate(config: Config, device: torch.device) -> Workload:
    stream = _full_stream(config, device)

    @torch.inference_mode()
    def step() -> None:
        tokens = random_tokens(config, 1, CHUNK + 1)
        stream.score(tokens[:, :-1], tokens[:, 1:]).cpu()

    return Workload(step, CHUNK)


def generate(config: Config, device: torch.device) -> Workload:
    stream, token = _full_stream(config, device), random_tokens(config, 1, 1)

    @torch.inference_mode()
    def step() -> None:
        token.copy_(stream.predict(token).argmax(-1, keepdim=True))

    return Workload(step, 1)


def slide(config: Config, device: torch.device) -> Workload:
    """Evaluation without memory: a whole window is computed for each token."""
    model, window = _frozen(config, device), config.resolved_eval().mem_len or 1

    @torch.inference_mode()
    def step() -> None:
        tokens = random_tokens(config, 1, window + 1)
        model(tokens[:, :-1], tokens[:, 1:], model.empty_memory(1, 0))[0][:, -1].cpu()

    return Workload(step, 1)
