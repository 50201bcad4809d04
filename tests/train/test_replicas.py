"""Replicas, against a plain loop and across restarts."""

import json
from copy import deepcopy
from functools import partial

import pytest
import torch
from torch.nn.utils import clip_grad_norm_, parameters_to_vector, vector_to_parameters

from tests.support import faults
from tests.support.ranks import train
from tests.support.samples import assert_same_run, logged, prepared, saved_weights, tiny_run
from txl_dist import Corpus, LaneLoader, TransformerXL
from txl_dist.checkpoint.store import open_model
from txl_dist.config.schedule import learning_rate

# Changes are sent after steps 4 and 8, and arrive after steps 6 and 10.
REPLICAS = ["train.replicas=2", "train.sync_every=4", "train.sync_delay=2"]


class PlainReplica:
    def __init__(self, model, config, lanes):
        self.model, self.config = deepcopy(model), config
        self.loader = LaneLoader(config, Corpus(config.data.path), lanes, None)
        self.memory = model.empty_memory(len(lanes), config.train.mem_len)
        self.adam = torch.optim.Adam(self.model.parameters())

    def step(self, step):
        """Returns the sum of its lanes' losses."""
        batch, optim = self.loader.batch(step), self.config.optim
        nll, self.memory, _ = self.model(batch["tokens"], batch["targets"], self.memory)
        for weight in self.model.parameters():
            weight.grad = torch.zeros_like(weight)
        nll.mean().backward()
        clip_grad_norm_(self.model.parameters(), optim.clip)
        self.adam.param_groups[0]["lr"] = learning_rate(optim, step, self.config.train.steps)
        self.adam.step()
        return nll.mean(1).sum().item()

    @property
    def weights(self):
        return parameters_to_vector(self.model.parameters()).detach()


def plain_replicas(config):
    """The losses and the final weights, with torch's own Nesterov momentum as the outer update."""
    torch.manual_seed(config.run.seed)
    model, lanes = TransformerXL(config.model), config.train.batch_size
    replicas = [PlainReplica(model, config, range(first, lanes, 2)) for first in range(2)]
    shared = replicas[0].weights.clone()
    outer = torch.optim.SGD([shared], lr=0.8, momentum=0.5, nesterov=True)
    losses = {}
    for step in range(1, 13):
        losses[step] = sum(replica.step(step) for replica in replicas) / lanes
        if step in (4, 8):
            changes = [(own.weights - shared).bfloat16() for own in replicas]
        if step in (6, 10):
            before, shared.grad = shared.clone(), -sum(changes).float() / 2
            outer.step()
            for own, change in zip(replicas, changes, strict=True):
                vector_to_parameters(own.weights + shared - before - change, own.model.parameters())
    vector_to_parameters(sum(own.weights for own in replicas) / 2, model.parameters())
    return losses, {name: weight.detach() for name, weight in model.named_parameters()}


@pytest.mark.parametrize(("ranks", "stage"), [(2, 1), (4, 0), (4, 2)])
def test_they_train_as_a_plain_loop_does_on_any_number_of_ranks(ranks, stage, words, tmp_path):
    settings = ["model.dropout=0", "model.dropatt=0", "train.batch_size=7", "optim.outer_lr=0.8"]
    train(ranks, tiny_run(words, tmp_path, *REPLICAS, *settings, f"engine.zero_stage={stage}")).ok()
    losses, weights = plain_replicas(open_model(tmp_path).config)
    assert logged(tmp_path) == pytest.approx(losses, abs=1e-4)
    # A change is about 0.03, and may round to the next number in bf16.
    torch.testing.assert_close(saved_weights(tmp_path), weights, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (4, "engine.precision=bf16 optim.name=muon compress.cmem_len=4"),
        (2, "engine.zero_stage=0 optim.name=muon"),
        (2, "engine.zero_stage=2 train.micro_batch_size=2 MIX"),
    ],
)
def test_a_restart_is_exact_within_an_exchange_and_between_two(ranks, options, words, tmp_path):
    settings = [*REPLICAS, *options.removesuffix(" MIX").split()]
    if options.endswith("MIX"):
        other = prepared(tmp_path / "other", "byte", seed=1)
        mix = {str(other): 1, str(prepared(tmp_path / "first", "byte")): 3}
        settings += ["data.path=null", f"data.mix={json.dumps(mix)}"]
    train(ranks, tiny_run(words, tmp_path / "straight", *settings)).ok()
    for stop in (5, 7, 12):
        train(ranks, tiny_run(words, tmp_path / "run", *settings, f"train.stop_at={stop}")).ok()
    assert_same_run(tmp_path / "run", tmp_path / "straight")


def test_dropout_does_not_depend_on_the_number_of_ranks(words, tmp_path):
    train(2, tiny_run(words, tmp_path / "straight", *REPLICAS)).ok()
    train(4, tiny_run(words, tmp_path / "run", *REPLICAS, "train.stop_at=5")).ok()
    train(2, tiny_run(words, tmp_path / "run", *REPLICAS)).ok()
    assert logged(tmp_path / "run") == pytest.approx(logged(tmp_path / "straight"), abs=1e-4)


def test_a_run_resumes_with_another_number_from_the_mean_of_their_weights(words, tmp_path):
    def go_on(replicas, *settings):
        train(
            replicas, tiny_run(words, tmp_path, *REPLICAS, f"train.replicas={replicas}", *settings)
        ).ok()

    go_on(1, "train.stop_at=2")
    go_on(3, "train.stop_at=5")
    own = [saved_weights(tmp_path, f"replica_weights.{number}") for number in range(3)]
    ended = tiny_run(words, tmp_path, *REPLICAS, "train.steps=5")
    train(2, ended).refused("no step in which to merge")
    go_on(2, "train.stop_at=7")
    mean = {name: sum(weights[name] for weights in own) / 3 for name in own[0]}
    torch.testing.assert_close(saved_weights(tmp_path), mean)  # no exchange has ended since
    go_on(1)
    losses = logged(tmp_path)
    assert list(losses) == list(range(1, 13)) and losses[12] < losses[2] - 0.5


def test_one_replica_skips_updates_and_validation_scores_what_is_saved(words, txl, tmp_path):
    settings = [*REPLICAS, "eval.every=7", "train.stop_at=7", "checkpoint.every=1"]
    train(2, tiny_run(words, tmp_path, *settings), partial(faults.poison, {3})).ok()
    assert logged(tmp_path, "optim/skipped_steps")[7] == 1
    engines = open_model(tmp_path).training["replicas"]["engines"]
    assert [own["updates"] for own in engines] == [7, 6]
    scored = json.loads(txl("eval", tmp_path, "--json").ok().out)
    assert scored["loss"] == pytest.approx(logged(tmp_path, "valid/loss")[7], abs=1e-5)


def test_what_they_do_not_go_with_is_refused_by_name(words, txl, tmp_path):
    for setting in (
        "engine.zero_stage=3",
        "engine.name=fairscale",
        "engine.fast_update=false",
        "optim.update_every=2",
        "optim.average_after=3",
        "train.sync_delay=5",
    ):
        txl("plan", *REPLICAS, setting).refused(setting.partition("=")[0])
    train(1, tiny_run(words, tmp_path, *REPLICAS)).refused("does not divide the 1 rank")
