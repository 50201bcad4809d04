"""Run in the peer's environment: saves random models, each with its own losses on some tokens."""

import json
import pickle
import sys
from pathlib import Path

import torch
from transformers import TransfoXLConfig, TransfoXLLMHeadModel

SHAPE = {"vocab_size": 60, "d_model": 16, "d_embed": 16, "n_head": 2, "d_head": 7, "d_inner": 20}
SHAPE |= {"n_layer": 2, "cutoffs": [10, 25, 40], "div_val": 2, "mem_len": 11, "clamp_len": 6}

for name, changes in json.loads(sys.argv[2]).items():
    torch.manual_seed(0)
    folder, safe = Path(sys.argv[1], name), changes.pop("safetensors", False)
    model = TransfoXLLMHeadModel(TransfoXLConfig(trainer_compatible=True, **SHAPE | changes)).eval()
    tokens, mems, losses = torch.randint(60, (41,)), None, []
    with torch.no_grad():
        for parameter in model.parameters():  # biases too, and enough for mistakes to show
            parameter.add_(torch.randn_like(parameter) * 0.2)
        for start in range(0, 40, 8):
            out = model(tokens[None, start : start + 8], mems=mems)
            losses += (-out.logits[0, range(8), tokens[start + 1 : start + 9]]).tolist()
            mems = out.mems
    model.save_pretrained(folder, safe_serialization=safe)
    symbols = ["<eos>", *(f"w{i}" for i in range(1, 60))]
    (folder / "vocab.pkl").write_bytes(pickle.dumps({"idx2sym": symbols, "lower_case": False}))
    text = " ".join(symbols[token] for token in tokens)
    (folder / "expected.json").write_text(json.dumps({"text": text, "nll": losses}))
