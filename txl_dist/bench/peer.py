"""The same workloads in transformers' Transformer-XL. This runs in the peer's environment."""

from typing import Any

import torch

from txl_dist.bench.activations import activation_bytes
from txl_dist.bench.ours import random_tokens
from txl_dist.bench.worker import Workload
from txl_dist.cluster.group import Group
from txl_dist.config import Config
from txl_dist.model.precision import DTYPES, resolve_precision


def _model(config: Config, device: torch.device, **window: Any) -> Any:
    from transformers import TransfoXLConfig, TransfoXLLMHeadModel, logging

    logging.set_verbosity_error()
    model = config.model
    same_names = {"n_layer", "d_model", "n_head", "d_head", "d_inner", "dropout", "dropatt"}
    same_names |= {"pre_lnorm", "cutoffs", "div_val", "untie_r", "vocab_size"}
    settings = model.model_dump(mode="json", include=same_names) | window
    settings |= {"d_embed": model.cluster_widths[0], "proj_share_all_but_first": model.tie_projs}
    peer = TransfoXLLMHeadModel(TransfoXLConfig(trainer_compatible=True, **settings)).to(device)
    embedding = peer.transformer.word_emb  # with div_val above 1, it fails under autocast
    embedding.forward = torch.autocast(device.type, enabled=False)(embedding.forward)
    return peer


def _autocast(precision: str, device: torch.device) -> torch.autocast:
    dtype = DTYPES[resolve_precision(precision, device)]
    enabled = dtype != torch.float32
    return torch.autocast(device.type, dtype if enabled else None, enabled)


def train(config: Config, group: Group) -> Workload:
    device = group.device
    lanes, length, mem_len = config.train.batch_size, config.train.tgt_len, config.train.mem_len
    model = _model(config, device, mem_len=mem_len, same_length=False, clamp_len=-1).train()
    adam = torch.optim.Adam(model.parameters(), config.optim.lr, fused=True)
    mems = None  # it then starts from a full memory of zeros

    def loss() -> torch.Tensor:
        nonlocal mems
        tokens = random_tokens(config, lanes, length).to(device)
        with _autocast(config.engine.precision, device):
            out = model(tokens, mems=mems, labels=tokens)
        mems = out.mems
        return out.loss

    def step() -> None:
        loss().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.optim.clip)
        adam.step()
        adam.zero_grad()

    return Workload(step, lanes * length, lambda: activation_bytes(model, loss))


def _infer(config: Config, device: torch.device, chunk: int, scored: bool) -> Workload:
    window = config.resolved_eval().model_dump(include={"mem_len", "same_length"})
    model = _model(config, device, clamp_len=config.eval.clamp_len or -1, **window).eval()
    mems = None

    @torch.inference_mode()
    def step() -> None:
        nonlocal mems
        tokens = random_tokens(config, 1, chunk).to(device)
        with _autocast(config.eval.precision, device):
            out = model(tokens, mems=mems, labels=tokens if scored else None)
        (out.losses if scored else out.prediction_scores.argmax(-1)).cpu()
        mems = out.mems

    return Workload(step, chunk)


def evaluate(config: Config, group: Group, chunk: int) -> Workload:
    return _infer(config, group.device, chunk, scored=True)


def generate(config: Config, group: Group) -> Workload:
    return _infer(config, group.device, 1, scored=False)
