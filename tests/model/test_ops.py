"""The CPU's fast paths against torch's own."""

import pytest
import torch
import torch.nn.functional as F

from txl_dist.model.ops import Dropout, OneDnnLinear, linear_of_few_rows, squared_relu


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch lacks oneDNN")
@pytest.mark.parametrize("rows", [(7,), (3, 5), (1, 1)])
@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize("strided", [False, True])
def test_onednn_linear_matches_torch(rows, with_bias, strided):
    x = torch.randn(*rows, 22)[..., ::2] if strided else torch.randn(*rows, 11)
    inputs = [x, torch.randn(13, 11), *[torch.randn(13)] * with_bias]
    inputs = [tensor.requires_grad_() for tensor in inputs]
    d_out = torch.randn(13, *rows).movedim(0, -1) if strided else torch.randn(*rows, 13)
    results = []
    for linear in (OneDnnLinear.apply, F.linear):
        out = linear(*[*inputs, None][:3]).relu_()
        results.append((out, *torch.autograd.grad(out, inputs, d_out)))
    torch.testing.assert_close(*results)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch lacks oneDNN")
def test_onednn_gradient_of_a_large_weight():
    x, weight, d_out = (
        torch.randn(3, 700),
        torch.randn(800, 700).requires_grad_(),
        torch.randn(3, 800),
    )
    OneDnnLinear.apply(x, weight, None).backward(d_out)
    torch.testing.assert_close(weight.grad, d_out.T @ x)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_keeps_and_scales_as_torch_does(rate):
    x = (torch.rand(999, 201) + 1).requires_grad_()
    ours, theirs = Dropout(rate)(x), F.dropout(x, rate)
    assert abs((ours == 0).float().mean() - (theirs == 0).float().mean()) < 0.005
    factor = (ours != 0) / (1 - rate)
    torch.testing.assert_close(ours, x * factor, rtol=1e-5, atol=0)
    torch.testing.assert_close(torch.autograd.grad(ours.sum(), x)[0], factor, rtol=1e-5, atol=0)


def test_dropout_follows_torchs_seed_and_rests_in_evaluation():
    dropout, x = Dropout(0.5), torch.ones(100)
    torch.manual_seed(3)
    first, second = dropout(x), dropout(x)
    torch.manual_seed(3)
    assert torch.equal(dropout(x), first) and not torch.equal(first, second)
    assert dropout.eval()(x) is x


@pytest.mark.parametrize("shape", [(1, 1, 9), (3, 1, 9), (1, 2, 9)])
@pytest.mark.parametrize("threads", [1, 4])
def test_the_product_of_few_rows_matches_torch(shape, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    x, weight = torch.randn(shape), torch.randn(6, 9)
    for bias in (None, torch.randn(6)):
        expected = torch.nn.functional.linear(x, weight, bias)
        torch.testing.assert_close(linear_of_few_rows(x, weight, bias), expected)


def test_squared_relu_matches_torch():
    x, d_out = torch.randn(50, requires_grad=True), torch.randn(50)
    fast, plain = squared_relu(x), x.relu().square()
    assert torch.equal(fast, plain)
    assert torch.equal(*(torch.autograd.grad(own, x, d_out)[0] for own in (fast, plain)))
