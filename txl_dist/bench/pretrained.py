"""A pretrained model with our memory, against the same model in transformers, on a CPU in fp32.

Each case runs alone in a new process, so that its peak memory is its own.
"""

import json
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch

from txl_dist.checkpoint.importers import import_model
from txl_dist.checkpoint.run_dir import METRICS
from txl_dist.data.prepare.pipeline import prepare
from txl_dist.data.prepare.vocabulary import IdsVocabulary
from txl_dist.data.sources.documents import Document
from txl_dist.errors import needing_extra
from txl_dist.inference.generate import Sampling, generate
from txl_dist.inference.loading import load
from txl_dist.train import train
from txl_dist.train.metrics.throughput import peak_memory_gib

CPU = torch.device("cpu")


class Sizes(NamedTuple):
    """Lengths in tokens."""

    segment: int = 256  # and as many rows of memory
    document: int = 8192
    long_document: int = 80_000
    prompt: int = 2000
    long_prompt: int = 10_000


def against_transformers(name: str, sizes: Sizes) -> Iterator[dict[str, Any]]:
    """A row for each case. `name` is a hub name or a folder, and the tokens are random."""
    with tempfile.TemporaryDirectory() as scratch:
        ours = Path(scratch, "model")
        import_model(Path(name), ours)
        cases: list[tuple[str, str, int, Callable[..., float], Any]] = [
            ("generate", "transformers", sizes.prompt, _their_generation, name),
            ("generate", "txl_dist", sizes.prompt, _our_generation, ours),
            ("generate", "txl_dist", sizes.long_prompt, _our_generation, ours),
            ("fine-tune", "transformers", sizes.document, _their_training, name),
            ("fine-tune", "txl_dist", sizes.document, _our_training, ours),
            ("fine-tune", "txl_dist", sizes.long_document, _our_training, ours),
        ]
        for task, whose, length, case, model in cases:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                speed = pool.submit(case, model, length, sizes.segment).result()
                peak = pool.submit(peak_memory_gib, CPU).result()
            yield {"work": task, "by": whose, "length": length, "tokens_per_s": speed, "GiB": peak}


def _their_model(name: str) -> Any:
    with needing_extra("hf"):
        from transformers import AutoModelForCausalLM
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def _after_the_first(steps: Iterator[object]) -> float:
    """Steps a second, without the first, which reads the prompt or warms up."""
    next(steps)
    started = time.perf_counter()
    return sum(1 for _ in steps) / (time.perf_counter() - started)


@torch.inference_mode()
def _their_generation(name: str, prompt: int, tokens: int) -> float:
    model = _their_model(name)

    def steps() -> Iterator[None]:
        ids, cache = torch.randint(model.config.vocab_size, (1, prompt)), None
        for _ in range(1 + tokens):
            output = model(ids, cache=cache, use_cache=True, logits_to_keep=1)
            ids, cache = output.logits.argmax(-1), output.cache
            yield

    return _after_the_first(steps())


def _our_generation(folder: Path, prompt: int, segment: int) -> float:
    model = load(folder, CPU, tgt_len=segment, mem_len=segment)
    ids = torch.randint(len(model.tokenizer), (prompt,)).tolist()
    settings, greedy = model.config.resolved_eval(), Sampling(temperature=0)
    return _after_the_first(generate(model.model, settings, ids, 1 + segment, greedy))


def _their_training(name: str, length: int, segment: int) -> float:
    model = _their_model(name).train()
    adam = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)

    def steps() -> Iterator[None]:
        for tokens in (segment, length):
            ids = torch.randint(model.config.vocab_size, (1, tokens))
            model(ids, labels=ids, use_cache=False).loss.backward()
            adam.step()
            adam.zero_grad()
            yield

    return length * _after_the_first(steps())


def _our_training(folder: Path, length: int, segment: int) -> float:
    """A real run, with its checkpoint. One lane reads the document, and each step updates."""
    tokenizer = load(folder, CPU).tokenizer
    ids = np.random.default_rng(0).integers(len(tokenizer), size=length, dtype=np.uint32)
    data, run = folder.with_name(f"data-{length}"), folder.with_name(f"run-{length}")
    prepare({"train": [Document("random", [ids.tobytes()])]}, IdsVocabulary(tokenizer), data)
    tgt_len = 2 * segment
    keys = {"run.init_from": folder, "run.dir": run, "data.path": data, "train.batch_size": 1}
    keys |= {
        "train.tgt_len": tgt_len,
        "train.mem_len": segment,
        "train.steps": -(-length // tgt_len),
    }
    keys |= {"eval.every": 0, "log.every": 1, "optim.warmup_steps": 0, "train.divergence_ratio": 0}
    train("finetune", *(f"{key}={value}" for key, value in keys.items()))
    logged = map(json.loads, (run / METRICS).read_text().splitlines())
    return median(row["perf/tokens_per_s"] for row in logged if "perf/tokens_per_s" in row)
