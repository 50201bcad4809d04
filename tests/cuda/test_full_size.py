"""The large presets at full size, as rank 0 of a job."""

import json
from functools import partial

import pytest

from tests.cuda.runs import UNCOMPILED, as_rank_0_of, exit_before, txl, without_host_copies
from txl_dist.config import load_config

GIB = 2**30
JOBS = [("enwik8_24l", 32), ("lm1b_24l", 8), ("enwik8_18l", 1), ("wt103_large", 2), ("lm1b_18l", 4)]


def first_steps(preset, gpus, settings, ids_corpus, folder):
    model = load_config(preset).model
    corpus = ids_corpus(model.vocab_size)
    options = [f"data.path={corpus}", "data.dataset=null", f"run.dir={folder}", "eval.every=0"]
    if not model.dropout:  # or the run rightly warns that it will learn this small corpus by heart
        options += ["train.steps=100", "optim.warmup_steps=10"]
    patches = [partial(as_rank_0_of, gpus), without_host_copies, partial(exit_before, "step 3")]
    return txl("train", preset, *settings, *options, patches=patches).clean()


@pytest.mark.parametrize(
    ("preset", "gpus", "options"),
    [
        *((*job, f"model.attention={name}") for job in JOBS for name in ("auto", "sdpa")),
        # What a node without a C compiler runs.
        ("enwik8_18l", 1, f"model.attention=sdpa {UNCOMPILED}"),
        ("enwik8_18l", 1, f"model.attention=sdpa {UNCOMPILED} engine.zero_stage=0"),
        ("enwik8_18l", 1, f"engine.precision=fp32 {UNCOMPILED}"),
    ],
)
def test_memory_and_launches(preset, gpus, options, ids_corpus, tmp_path):
    trace = first_steps(preset, gpus, options.split(), ids_corpus, tmp_path).trace
    report = json.loads(txl("plan", preset, *options.split(), f"--gpus={gpus}", "--json").ok().out)
    planned = report["estimated_memory"][report["zero_stage"]]["total_gib"]
    peak = trace.peak_bytes() / GIB
    print(f"planned {planned:.1f} GiB, peak {peak:.1f} GiB, {len(trace.graph())} launches")
    assert peak <= planned <= max(1.2 * peak, peak + 3)

    products = [event.details for event in trace.graph().of("product")]
    assert [product for product in products if not product["aligned"]] == []
    if (preset, options) == ("enwik8_24l", "model.attention=auto"):
        assert len(trace.graph()) <= 1100
    if preset == "lm1b_24l":  # the head's logits and its two gradients, with nothing recomputed
        assert sum(60_000 in (p["m"], p["n"], p["k"]) for p in products) == 3
