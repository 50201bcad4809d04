"""`txl_dist.train`, with a task, a loader and an optimizer of one's own."""

import signal
from functools import partial

import pytest
import torch

import txl_dist
from tests.support import faults
from tests.support.ranks import on_ranks, train
from tests.support.samples import assert_same_run, logged, saved_weights, tiny_run
from txl_dist import Corpus, Loader, Task, TransformerXL, TxlError
from txl_dist.checkpoint.compatibility import TRAINING_KEYS
from txl_dist.checkpoint.store import open_model
from txl_dist.config import load_config
from txl_dist.config.schedule import learning_rate

SETTINGS = ["model.dropout=0", "model.dropatt=0", "train.steps=6"]


class Noise(Loader):
    """Random tokens with a weight for each, from a seed that only the checkpoint remembers."""

    def __init__(self, config, corpus, lanes, saved):
        super().__init__(config, corpus, lanes, saved)
        self.seed = saved["noise_seed"] if saved else config.run.seed

    def batch(self, step):
        generator = torch.Generator().manual_seed(self.seed + step)
        ids = torch.randint(200, (self.config.train.batch_size, 7), generator=generator)[self.lanes]
        return {"tokens": ids[:, :-1], "targets": ids[:, 1:], "weights": ids[:, 1:] / 200}

    def state(self, step):
        return {"noise_seed": self.seed}


class Weighted(Task):
    def losses(self, model, batch, memory, **options):
        logits, memory = model.logits(batch["tokens"], memory, **options)
        nll = -logits.gather(2, batch["targets"][..., None])[..., 0]
        return {"loss": (nll * batch["weights"]).mean(), "spread": logits.var(2).mean()}, memory


def grouped_sgd(model, optim):
    matrices = [weight for weight in model.parameters() if weight.ndim > 1]
    vectors = [weight for weight in model.parameters() if weight.ndim == 1]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "lr": 9 * optim.lr}]
    return torch.optim.SGD(groups, optim.lr, momentum=0.9)


class Sign(torch.optim.Optimizer):
    """It is elementwise, but only its groups can say so."""

    def __init__(self, groups):
        super().__init__(groups, {"lr": 0.01})

    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                mean = self.state[weight].setdefault("mean", torch.zeros_like(weight))
                weight.data -= group["lr"] * mean.lerp_(weight.grad, 0.5).tanh()


def signs(declared):
    def build(model, optim):
        return Sign([{"params": model.parameters()} | declared])

    return build


class GlobalStep(Sign):
    def step(self):
        weights = [weight for group in self.param_groups for weight in group["params"]]
        for weight in weights:
            weight.data -= weight.grad / sum(other.grad.norm() for other in weights)


class OwnList(Sign):
    def __init__(self, parameters):
        self.weights = list(parameters)
        super().__init__(self.weights)

    def step(self):
        for weight in self.weights:
            weight.data -= 0 if weight.grad is None else weight.grad


class CallsItsParent(torch.optim.SGD):
    def step(self):
        super().step()


def with_sgd_and_its_subclass(*runs):
    for arguments, kind in zip(runs, (torch.optim.SGD, CallsItsParent), strict=True):
        txl_dist.train(*arguments, optimizer=lambda m, optim, k=kind: k(m.parameters(), optim.lr))


def test_a_step_that_calls_its_parents_is_clipped_once(words, tmp_path):
    runs = (tiny_run(words, tmp_path / name, *SETTINGS, "optim.clip=0.01") for name in "ab")
    on_ranks(1, with_sgd_and_its_subclass, *runs).ok()
    weights = [saved_weights(tmp_path / name) for name in "ab"]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def wrapping(model, optim):
    outer = Sign(model.parameters())
    outer.inner = torch.optim.SGD(outer.param_groups)
    return outer


OWN = {"task": Weighted, "loader": Noise, "optimizer": grouped_sgd}


def plain_loop(arguments, skipped):
    config = load_config(None, arguments)
    corpus = Corpus(config.data.path)
    torch.manual_seed(config.run.seed)
    model = TransformerXL(config.model.model_copy(update={"vocab_size": len(corpus.tokenizer)}))
    optimizer = grouped_sgd(model, config.optim)
    loader = Noise(config, corpus, range(8), None)
    memory = model.empty_memory(8, config.train.mem_len)
    for step in range(1, skipped):
        losses, memory = Weighted(config).losses(model, loader.batch(step), memory)
        optimizer.zero_grad()
        sum(losses.values()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.optim.clip)
        for group, ratio in zip(optimizer.param_groups, (1, 9), strict=True):
            group["lr"] = ratio * learning_rate(config.optim, step, config.train.steps)
        optimizer.step()
    return dict(model.named_parameters())


def stop_and_resume(arguments):
    assert txl_dist.train(*arguments, "train.stop_at=3", **OWN).step == 3
    assert txl_dist.train(*arguments, "run.seed=5", **OWN).finished


@pytest.mark.parametrize(
    "engine",
    [
        *(f"engine.zero_stage={stage}" for stage in (0, 1, 3)),
        "engine.zero_stage=2 engine.offload=optimizer",
        "engine.zero_stage=2 engine.name=fairscale",
    ],
)
def test_own_components_train_resume_and_skip_as_a_plain_loop_does(engine, words, tmp_path):
    arguments = tiny_run(words, tmp_path, *SETTINGS, *engine.split(), "optim.lr=0.1")
    patch = partial(faults.poison, {6}, task=Weighted)
    on_ranks(2, stop_and_resume, arguments, patch=patch).ok()
    assert logged(tmp_path, "optim/skipped_steps")[6] == 1 and logged(tmp_path, "auxiliary/spread")
    torch.testing.assert_close(saved_weights(tmp_path), plain_loop(arguments, 6), rtol=0, atol=1e-5)
    assert saved_weights(tmp_path, "momentum_buffer").keys() == saved_weights(tmp_path).keys()


def declare_at_first_or_never(first, second):
    txl_dist.train(*first, "train.stop_at=3", optimizer=signs({"elementwise_state": ["mean"]}))
    for arguments in (first, second):
        txl_dist.train(*arguments, optimizer=signs({}))


def test_a_declared_update_is_sharded_and_a_resumed_run_keeps_its_layout(words, tmp_path):
    sharded, whole = tmp_path / "sharded", tmp_path / "whole"
    runs = (tiny_run(words, folder, *SETTINGS) for folder in (sharded, whole))
    on_ranks(2, declare_at_first_or_never, *runs).ok()
    assert saved_weights(sharded, "mean") and not saved_weights(sharded, "optimizer")
    assert saved_weights(whole, "optimizer") and not saved_weights(whole, "mean")
    torch.testing.assert_close(saved_weights(sharded), saved_weights(whole))


def from_python(arguments):
    handler = signal.getsignal(signal.SIGINT)
    faults.signal_at(4)
    stopped = txl_dist.train(load_config(None, arguments))
    assert not stopped.finished and signal.getsignal(signal.SIGINT) is handler
    result = txl_dist.train("demo", *arguments)
    assert result.valid_loss == logged(result.folder, "valid/loss")[12]
    best = txl_dist.load(result.folder, best=True)
    assert best.config.train.steps == 12

    def leaves_one_out(model, optim):
        return torch.optim.SGD(list(model.parameters())[1:])

    class Shrinking(Noise):
        def batch(self, step):
            return {name: x[:, step:] for name, x in super().batch(step).items()}

    class Clashing(Noise):
        def state(self, step):
            return {"step": 1}

    class Nameless(Task):
        def losses(self, *inputs, **options):
            losses, memory = super().losses(*inputs, **options)
            return {"nll": losses["loss"]}, memory

    class Failing(Noise):
        def batch(self, step):
            return super().batch(step) if step < 3 else 1 / 0

    with pytest.raises(TxlError, match=r"step 3 failed \(ZeroDivisionError.*test_components.py"):
        txl_dist.train(*arguments, f"run.dir={result.folder}-saved", loader=Failing)
    assert open_model(f"{result.folder}-saved").training["step"] == 2
    assert open_model(result.folder).training.keys() == {*TRAINING_KEYS, "first_lane_offset"}

    extra = torch.zeros(1, requires_grad=True)
    for number, (mention, components) in enumerate(
        [
            ("u_and_v is in no group", {"optimizer": leaves_one_out}),
            ("model's own", {"optimizer": lambda m, _: torch.optim.SGD([*m.parameters(), extra])}),
            ("its constructor", {"optimizer": lambda m, _: torch.optim.Adagrad(m.parameters())}),
            ("closure", {"optimizer": lambda m, _: torch.optim.LBFGS(m.parameters())}),
            ("depends on another's", {"optimizer": lambda m, _: GlobalStep(m.parameters())}),
            ("own param_groups", {"optimizer": lambda m, _: OwnList(m.parameters())}),
            ("wraps another", {"optimizer": wrapping}),
            ("groups declare", {"optimizer": signs({"elementwise_state": ["other"]})}),
            ("'step', which is taken", {"loader": Clashing}),
            ("lack 'loss'", {"task": Nameless}),
            ("shapes", {"loader": Shrinking}),
        ]
    ):
        with pytest.raises(TxlError, match=mention):
            txl_dist.train(*arguments, f"run.dir={result.folder}-{number}", **components)
    with pytest.raises(TxlError, match="task was the default, now Weighted"):
        txl_dist.train(*arguments, task=Weighted)


def test_python_runs_the_commands_training_and_raises_its_errors(words, tmp_path):
    on_ranks(1, from_python, tiny_run(words, tmp_path / "a", "eval.every=12")).ok()
    train(1, tiny_run(words, tmp_path / "b", "eval.every=12")).ok()
    assert_same_run(tmp_path / "a", tmp_path / "b")
