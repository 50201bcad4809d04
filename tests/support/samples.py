"""Small texts, corpora and models that the tests make for themselves."""

import json
import random
from pathlib import Path

import numpy as np
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from txl_dist.checkpoint.format import WEIGHTS
from txl_dist.checkpoint.store import open_model
from txl_dist.cli import main
from txl_dist.config import ModelConfig
from txl_dist.model import TransformerXL

ROOT = Path(__file__).parents[2]

# Odd sizes, so that ranks do not divide the tensors. The last cluster's words are so rare that
# many micro-batches have none.
TINY = {
    "model.n_layer": 2,
    "model.d_model": 18,
    "model.n_head": 3,
    "model.d_head": 5,
    "model.d_inner": 23,
    "model.dropout": 0.1,
    "model.dropatt": 0.1,
    "model.cutoffs": "[10,40,150]",
    "model.div_val": 2,
    "model.init_std": 0.1,
    "model.proj_init_std": 0.1,
    "train.steps": 12,
    "train.batch_size": 8,
    "train.micro_batch_size": 4,
    "train.tgt_len": 6,
    "train.mem_len": 9,
    "optim.lr": 0.01,
    "optim.warmup_steps": 2,
    "eval.every": 0,
    "eval.sample_tokens": 5,
    "log.every": 1,
}


def prose(lines=1500, seed=0):
    rng = random.Random(seed)
    vocabulary = [f"w{i}" for i in range(200)]
    weights = [1 / (rank + 1) ** 1.3 for rank in range(200)]
    return "".join(
        " ".join(rng.choices(vocabulary, weights, k=rng.randint(0, 12))) + "\n"
        for _ in range(lines)
    )


def prepared(folder, tokenizer, seed=0):
    folder.mkdir(exist_ok=True)
    text, out = folder / "text.txt", folder / "corpus"
    text.write_text(prose(seed=seed))
    assert main(["prepare", str(text), "--out", str(out), "--tokenizer", tokenizer]) == 0
    return out


def documents_of(corpus, name="train"):
    split = corpus.split(name)
    starts = np.flatnonzero(split.starts(0, len(split)))
    parts = np.split(split.read(0, len(split)), starts)
    return [corpus.tokenizer.decode(part.tolist()).decode() for part in parts if len(part)]


def tiny_run(corpus, folder, *overrides):
    """The arguments of `txl train` for a run of a few steps."""
    settings = [f"{key}={value}" for key, value in TINY.items()]
    return [*settings, f"data.path={corpus}", f"run.dir={folder}", *map(str, overrides)]


def tiny_model(compress=None, **changes):
    shape = {"n_layer": 2, "d_model": 16, "n_head": 2, "d_head": 7, "d_inner": 24}
    rest = {"vocab_size": 50, "dropout": 0.0, "init_std": 0.2, "proj_init_std": 0.2}
    return TransformerXL(ModelConfig(**shape | rest | changes), compress=compress).eval()


def segment_losses(model, tokens, tgt_len, mem_len, starts=None, cmem_len=None, **window):
    """The training forward pass over [B, n + 1] tokens, segment by segment from empty memory."""
    memory, losses = model.empty_memory(len(tokens), mem_len, cmem_len), []
    for start in range(0, tokens.size(1) - 1, tgt_len):
        segment = tokens[:, start : start + tgt_len + 1]
        marks = None if starts is None else starts[:, start : start + tgt_len]
        nll, memory, _ = model(segment[:, :-1], segment[:, 1:], memory, starts=marks, **window)
        losses.append(nll)
    return torch.cat(losses, dim=1)


def logged(folder, tag="train/loss"):
    """{step: value} from metrics.jsonl, after checking that no step is there twice."""
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    points = [(record["step"], record[tag]) for record in records if tag in record]
    if tag.startswith("progress/"):  # a validation's row repeats the same values
        points = list(dict.fromkeys(points))
    assert len(points) == len(dict(points)), f"{tag} is logged twice at some step"
    return dict(points)


def saved_weights(folder, kind=WEIGHTS):
    return dict(open_model(folder).tensors(kind))


def assert_same_run(folder, expected):
    """Bit for bit."""
    assert logged(folder) == logged(expected)
    torch.testing.assert_close(saved_weights(folder), saved_weights(expected), rtol=0, atol=0)


def steps_in_tensorboard(folder, tag):
    """From the raw files: TensorBoard's own reader could hide a repeat."""
    paths = sorted((folder / "tensorboard").iterdir())
    events = [event for path in paths for event in LegacyEventFileLoader(str(path)).Load()]
    return [event.step for event in events for value in event.summary.value if value.tag == tag]


def checkpoints(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())
