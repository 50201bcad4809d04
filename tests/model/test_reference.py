"""The model against the outputs of the authors' own code."""

import pytest
import torch

from tests.support.reference import CASES, Case
from tests.support.samples import segment_losses
from txl_dist.checkpoint.importers.original import from_original

pytestmark = [
    pytest.mark.parametrize("name", CASES),
    pytest.mark.parametrize("attention", ["plain", "tiled", "sdpa"]),
]


def assert_within(actual, expected, tolerance):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, check_dtype=False)


def test_losses_and_gradients(name, attention):
    case = Case.named(name)
    model, (tgt_len, mem_len) = case.model(attention=attention), case.lengths
    nll = segment_losses(model, case.tensors["tokens"].long(), tgt_len, mem_len, **case.window)
    assert_within(nll, case.tensors["nll"], 1e-5)

    nll[:, 2 * tgt_len : 3 * tgt_len].mean().backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert_within(gradients, from_original(case.under("grad/"), model.config), 1e-5)


def test_twenty_updates(name, attention):
    case = Case.named(name)
    model, (tgt_len, mem_len) = case.model(attention=attention), case.lengths
    adam, memory = torch.optim.Adam(model.parameters(), 3e-3), model.empty_memory(4, mem_len)
    losses, norms = [], []
    for segment in case.tensors["train_tokens"].long().unfold(1, tgt_len + 1, tgt_len).unbind(1):
        nll, memory, _ = model(segment[:, :-1], segment[:, 1:], memory, **case.window)
        adam.zero_grad()
        nll.mean().backward()
        losses.append(nll.mean().detach())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.25))
        adam.step()
    assert_within(torch.stack(losses), case.tensors["train_loss"], 1e-4)
    assert_within(torch.stack(norms), case.tensors["train_grad_norm"], 1e-4)
