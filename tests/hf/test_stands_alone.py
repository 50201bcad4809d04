"""An export opens where only torch and transformers can be imported."""

import json
import os
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import txl_dist.hf
from tests.support.ranks import command
from tests.support.samples import prose, tiny_model
from txl_dist import CompressConfig, LanguageModel, Sampling
from txl_dist.config.model import LLAMA_LAYER
from txl_dist.data.tokenizers import ByteTokenizer

MODELS = {
    "adaptive": {"cutoffs": (10, 40), "div_val": 2},
    "compressive": {"compress": CompressConfig(cmem_len=4, rate=2), "gating": "gru"},
    "rotary": LLAMA_LAYER | {"d_head": 6, "sink_len": 2, "n_kv_head": 1},
}
PROGRAM = """
import json, sys
sys.modules |= dict.fromkeys(["txl_dist", "pydantic", "deepspeed", "psutil", "triton"])
from transformers import AutoModelForCausalLM, AutoTokenizer

def results(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    ids = tokenizer(sys.argv[1], return_tensors="pt").input_ids
    losses = -model(ids).logits[0, :-1].gather(1, ids[0, 1:, None])[:, 0]
    model.save_pretrained(f"{folder}-again"), tokenizer.save_pretrained(f"{folder}-again")
    return losses.tolist(), model.generate(ids, max_new_tokens=9)[0, -9:].tolist()

print(json.dumps([results(folder) for folder in sys.argv[2:]]))
"""


def test_it_scores_and_generates_as_txl_dist_does(txl, tmp_path):
    text, expected = prose(9), {}
    for name, settings in MODELS.items():
        model = tiny_model(vocab_size=256, **settings)
        if name == "adaptive":
            model.embedding.order.set(torch.randperm(256), model.device)
        LanguageModel(model, ByteTokenizer()).save(tmp_path / f"{name}-own", tgt_len=4, mem_len=6)
        txl("export", tmp_path / f"{name}-own", "--format=hf", "--out", tmp_path / name).ok()
        own = txl_dist.load(tmp_path / f"{name}-own")
        losses = pytest.approx([score.nll for score in own.score_tokens(text)], abs=1e-5)
        expected[name] = [losses, own.generate_ids(text, 9, Sampling(temperature=0))[0].tolist()]
    for kind in (AutoModelForCausalLM, AutoTokenizer):
        kind.from_pretrained(tmp_path / "rotary").save_pretrained(tmp_path / "saved-here")
    expected |= {"saved-here": expected["rotary"], "adaptive-again": expected["adaptive"]}

    env = os.environ | {"HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "1"}
    printed = (
        command(sys.executable, "-c", PROGRAM, text, *expected, cwd=tmp_path, env=env).ok().out
    )
    assert json.loads(printed) == list(expected.values())
