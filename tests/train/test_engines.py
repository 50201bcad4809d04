"""Every engine, stage and number of ranks trains the same run."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import faults
from tests.support.ranks import on_ranks, train
from tests.support.reference import Case
from tests.support.samples import logged, saved_weights, tiny_model, tiny_run
from txl_dist.cluster.group import join
from txl_dist.cluster.rank_info import get_rank_info
from txl_dist.config import Config, EngineConfig, OptimConfig, load_config
from txl_dist.config.schedule import learning_rate
from txl_dist.data.corpus import Corpus
from txl_dist.data.lanes import Lanes, derive_seed
from txl_dist.model import TransformerXL
from txl_dist.model.regularisers import DropoutSeeds
from txl_dist.train.engines import create_engine, guard
from txl_dist.train.engines.base import EngineSetup
from txl_dist.train.task import Task

# By default ZeRO 3 keeps a model this small whole, which would hide its faults.
SHARD_EVERYTHING = {
    "zero_optimization": {
        "stage3_max_reuse_distance": 0,
        "stage3_max_live_parameters": 0,
        "stage3_prefetch_bucket_size": 0,
        "stage3_param_persistence_threshold": 0,
    }
}


COMPRESSED = "compress.cmem_len=5 compress.rate=2 optim.update_every=3 optim.update_every_after=4"
TWO_PASSES = "train.micro_batch_size=2"
SHORT = "train.steps=7"


def plain_training(arguments):
    """The same run in plain torch, all lanes at once. Returns its losses, norms and weights."""
    config = load_config(None, arguments)
    corpus, optim, size = Corpus(config.data.path), config.optim, config.train.micro_batch_size
    text, count, tgt_len = corpus.split("train"), config.train.batch_size, config.train.tgt_len
    lanes = Lanes(len(text), count, tgt_len, derive_seed("lanes", config.run.seed))
    torch.manual_seed(config.run.seed)
    shape = config.model.model_copy(update={"vocab_size": len(corpus.tokenizer)})
    model = TransformerXL(shape, compress=config.compress)
    kind = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[optim.name]
    adam = kind(model.parameters(), weight_decay=optim.weight_decay)
    memory = model.empty_memory(count, config.train.mem_len)
    late_updates = [[5, 6, 7], [8, 9, 10], [11, 12]] if optim.update_every > 1 else []
    losses, norms, saw_rare_word = {}, {}, set()
    for step in range(1, config.train.steps + 1):
        update = next((steps for steps in late_updates if step in steps), [step])
        offsets = [lanes.offset(lane, step - 1) for lane in range(count)]
        tokens = torch.tensor(np.stack([text.read(at, tgt_len + 1) for at in offsets]))
        saw_rare_word |= {bool(part.max() >= shape.cutoffs[-1]) for part in tokens.split(size)}
        seed = torch.tensor([derive_seed("dropout", config.run.seed, step) % 2**31]).int()
        seeds = DropoutSeeds.of(seed, range(count), shape.n_layer)
        nll, memory, more = model(tokens[:, :-1], tokens[:, 1:], memory, seeds=seeds)
        nll = nll[:, 3:] if config.train.half_loss else nll
        ((nll.mean() + sum(more.values())) / len(update)).backward()
        losses[step] = nll.mean().item()
        if step != update[-1]:
            continue
        norms[step] = torch.nn.utils.clip_grad_norm_(model.parameters(), optim.clip or 1e9).item()
        adam.param_groups[0]["lr"] = learning_rate(optim, step, config.train.steps)
        adam.step()
        adam.zero_grad()
    assert saw_rare_word == {False, True}, "the last cluster should be empty only at times"
    return losses, norms, dict(model.named_parameters())


def assert_trains_like_plain_torch(ranks, words, folder, *overrides):
    arguments = tiny_run(words, folder, *overrides)
    (folder / "ds.json").write_text(json.dumps(SHARD_EVERYTHING | {"train_batch_size": 8}))
    extras = ["--deepspeed_config", str(folder / "ds.json")] * ("engine.zero_stage=3" in overrides)
    train(ranks, arguments + extras).ok()
    losses, norms, weights = plain_training(arguments)
    assert logged(folder) == pytest.approx(losses, abs=1e-4)
    assert logged(folder, "optim/grad_norm") == pytest.approx(norms, abs=1e-4)
    torch.testing.assert_close(saved_weights(folder), weights, rtol=0, atol=1e-4)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_every_stage_on_one_rank(stage, words, tmp_path):
    options = [f"engine.zero_stage={stage}", SHORT, "eval.every=5", "eval.lanes=4"]
    assert_trains_like_plain_torch(1, words, tmp_path, *options)


@pytest.mark.parametrize(
    "options",
    [
        *(f"engine.zero_stage={stage} train.steps=4" for stage in range(4)),
        "engine.zero_stage=2 engine.offload=optimizer train.steps=4",
        f"engine.name=fairscale engine.zero_stage=2 {COMPRESSED} {SHORT}",
    ],
)
def test_three_ranks_of_which_one_has_fewer_lanes_than_passes(options, words, tmp_path):
    uneven = ["train.micro_batch_size=1", "eval.every=3", "eval.lanes=4", "eval.valid_tokens=99"]
    assert_trains_like_plain_torch(3, words, tmp_path, *options.split(), *uneven)


@pytest.mark.parametrize(
    "options",
    [
        f"engine.name=fairscale engine.zero_stage=1 {TWO_PASSES}",
        "engine.name=fairscale engine.zero_stage=2 model.activation_checkpointing=true",
        f"engine.zero_stage=1 engine.offload=optimizer {TWO_PASSES}",
        "engine.zero_stage=3 engine.offload=all model.positions=al_rfou model.max_distance=12",
        "engine.zero_stage=2 model.activation_checkpointing=true optim.name=adamw"
        " optim.weight_decay=0.1",
        "engine.zero_stage=3 model.activation_checkpointing=true model.tie_weight=false",
        "engine.zero_stage=3 model.div_val=1 model.d_embed=10 train.mem_len=0",
        "optim.weight_decay=0.1 optim.clip=0 optim.schedule=inv_sqrt",
        "engine.zero_stage=3 model.positions=shaw model.max_distance=4 train.half_loss=true",
        f"{COMPRESSED} engine.zero_stage=0",
        f"{COMPRESSED} engine.zero_stage=1 {TWO_PASSES}",
        f"{COMPRESSED} engine.zero_stage=2",
        f"{COMPRESSED} engine.name=fairscale engine.zero_stage=2 compress.loss=autoencoder",
        f"{COMPRESSED} engine.zero_stage=3 compress.function=most_used model.untie_r=true",
        f"{COMPRESSED} engine.zero_stage=3 compress.function=dilated model.pre_lnorm=true",
        f"{COMPRESSED} engine.zero_stage=2 engine.offload=optimizer",
    ],
)
def test_other_options(options, words, tmp_path):
    # With everything sharded, each micro-batch costs stage 3 hundreds of collectives.
    shorter = [SHORT] * ("zero_stage=3" in options)
    assert_trains_like_plain_torch(2, words, tmp_path, *options.split(), *shorter)


ENGINES = [f"engine.zero_stage={stage} {TWO_PASSES}" for stage in range(3)]
ENGINES += ["engine.zero_stage=3", f"engine.name=fairscale engine.zero_stage=2 {TWO_PASSES}"]


@pytest.mark.parametrize("engine", [*ENGINES, "engine.reduce_dtype=bf16"])
def test_bf16_tracks_fp32(engine, words, tmp_path):
    arguments = tiny_run(words, tmp_path, *engine.split(), "engine.precision=bf16", SHORT)
    train(2, arguments).ok()
    fp32_losses, _, _ = plain_training(arguments)
    assert logged(tmp_path) == pytest.approx(fp32_losses, rel=5e-3)
    assert logged(tmp_path) != pytest.approx(fp32_losses, abs=1e-5)


@pytest.mark.parametrize("engine", ENGINES)
def test_fp16_tracks_fp32_and_halves_its_scale_on_overflow(engine, words, tmp_path):
    arguments = tiny_run(words, tmp_path, *engine.split(), "engine.precision=fp16")
    train(2, arguments, patch=partial(faults.poison, {12})).ok()
    fp32_losses, _, _ = plain_training(arguments)
    skipped, scales = logged(tmp_path, "optim/skipped_steps"), logged(tmp_path, "optim/loss_scale")
    assert skipped[12] == skipped[11] + 1
    assert scales == {step: 2**16 / 2**count for step, count in skipped.items()}
    # A step's loss is comparable as long as no update before it was skipped.
    for step in (step for step in range(1, 12) if not skipped.get(step - 1)):
        assert logged(tmp_path)[step] == pytest.approx(fp32_losses[step], rel=1e-3)


@pytest.mark.parametrize("stage", [1, 2])
def test_deepspeed_as_it_ships_trains_and_resumes_the_same_run(stage, straight, words, tmp_path):
    arguments = tiny_run(words, tmp_path, f"engine.zero_stage={stage}")
    said = train(2, [*arguments, "engine.fast_update=false", "train.stop_at=5"]).ok().err
    assert "Update: DeepSpeed as it ships\n" in said
    assert "(engine.fast_update)" in train(2, [*arguments, "engine.fast_update=true"]).ok().err
    assert logged(tmp_path) == pytest.approx(logged(straight), abs=1e-4)


@pytest.mark.parametrize(
    "options",
    ["true engine.zero_stage=3", "false engine.zero_stage=0", "false engine.name=fairscale"],
)
def test_a_fast_update_that_cannot_be_had_is_refused(options, txl):
    txl("train", *f"engine.fast_update={options}".split()).refused("engine.fast_update")


def with_deepspeed_settings(settings, words, folder, *overrides):
    folder.mkdir(exist_ok=True)
    (folder / "ds.json").write_text(json.dumps(settings))
    return [*tiny_run(words, folder, *overrides), "--deepspeed_config", str(folder / "ds.json")]


def add_up_64_micro_batches(options, extras=None):
    """The same micro-batch, so their gradients add up to 64 times its own."""
    ids = torch.randint(50, (1, 5))
    with join(get_rank_info()) as group:
        norms = []
        for passes in (1, 64):
            torch.manual_seed(0)
            config, optim = EngineConfig(**options), OptimConfig()
            setup = EngineSetup(config, optim, group.device, "bf16", 1, passes)
            setup = replace(setup, deepspeed_extras=extras or {})
            engine = create_engine(tiny_model(n_layer=1), setup)
            for number in range(1, passes + 1):
                engine.accumulate(on(ids, engine.model.empty_memory(1, 4)), last=number == passes)
            norms.append(float(engine.step(0.0)) / passes)
    assert (norms[1] == pytest.approx(norms[0], rel=1e-4)) == (extras is None), norms


@pytest.mark.parametrize(
    "options",
    [
        *({"zero_stage": stage} for stage in range(4)),
        *({"zero_stage": stage, "offload": "optimizer"} for stage in (1, 2, 3)),
        *({"zero_stage": stage, "name": "fairscale"} for stage in (1, 2)),
    ],
    ids=str,
)
def test_bf16_gradients_are_summed_in_fp32(options):
    on_ranks(1, add_up_64_micro_batches, options).ok()


def test_they_are_summed_in_bf16_on_request():
    on_ranks(1, add_up_64_micro_batches, {}, {"data_types": {"grad_accum_dtype": "bf16"}}).ok()


def test_a_users_own_loss_scale_is_used(words, tmp_path):
    settings = {"fp16": {"enabled": True, "loss_scale": 128}}
    arguments = with_deepspeed_settings(settings, words, tmp_path, "engine.precision=fp16")
    train(2, arguments, faults.allow_fp16).ok()
    assert set(logged(tmp_path, "optim/loss_scale").values()) == {128}
    fp32_losses, _, _ = plain_training(tiny_run(words, tmp_path))
    assert logged(tmp_path) == pytest.approx(fp32_losses, rel=5e-3)


def test_the_loss_scale_moves_as_deepspeeds_does(monkeypatch):
    from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler

    monkeypatch.setattr("deepspeed.comm.get_rank", lambda: 1)  # asked only to decide who logs
    monkeypatch.setattr(guard, "LOSS_SCALE_WINDOW", 3)
    theirs = DynamicLossScaler(2**16, 3, 1, 1, False, raise_error_at_min_scale=False)
    ours = guard.UpdateGuard(0.25, True, torch.device("cpu"))
    ours.attach(torch.optim.Adam([torch.zeros(1)]))
    overflows = [True] * 20 + (torch.rand(200) < 0.15).tolist()
    for overflow in overflows:
        ours.count(ours.prepare(torch.tensor(torch.inf if overflow else 1.0)))
        theirs.update_scale(overflow)
        assert ours.read().loss_scale == theirs.cur_scale
    assert ours.read().skipped == sum(overflows) and ours.read().loss_scale > 1


def on(ids, memory):
    batch = {"tokens": ids[:, :-1], "targets": ids[:, 1:]}
    return partial(Task(Config()).losses, batch=batch, memory=memory)


def note_the_order_of_work():
    events = []

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if "alltoall" in op.name():  # the reduce-scatter on a CPU
                events.append(f"reduce {args[1].dtype}")
            elif "layer_norm_backward" in op.name():
                events.append("backward")
            return op(*args, **(kwargs or {}))

    with join(get_rank_info()) as group:
        config = EngineConfig(reduce_dtype="auto")
        setup = EngineSetup(config, OptimConfig(), group.device, "bf16", 1, 1)
        engine = create_engine(tiny_model(n_layer=3), setup)
        with Noting():
            engine.accumulate(on(torch.ones(1, 5).long(), engine.model.empty_memory(1, 4)))
        engine.step(0.0)
    reduce = "reduce torch.bfloat16"
    assert events == ["backward", "backward", reduce] * 3 + [reduce]


def test_each_block_is_reduced_in_16_bits_before_the_next_ones_backward_pass():
    on_ranks(2, note_the_order_of_work).ok()


def follow_the_reference_curve():
    case = Case.named("adaptive_tied_projections")
    tgt_len, mem_len = case.lengths
    with join(get_rank_info()) as group:
        setup = EngineSetup(EngineConfig(zero_stage=2), OptimConfig(), group.device, "fp32", 2, 1)
        engine = create_engine(case.model(), setup)
        memory = engine.model.empty_memory(2, mem_len)
        own = case.tensors["train_tokens"].long().chunk(2)[group.rank]
        for step, segment in enumerate(own.unfold(1, tgt_len + 1, tgt_len).unbind(1)):
            losses, memory = engine.accumulate(on(segment, memory))
            norm, mean = engine.step(3e-3), sum(group.gather(losses["loss"].item())) / 2
            assert mean == pytest.approx(case.tensors["train_loss"][step].item(), abs=1e-4)
            assert norm == pytest.approx(case.tensors["train_grad_norm"][step].item(), abs=1e-4)


def test_the_authors_curve_through_deepspeed_on_two_ranks():
    on_ranks(2, follow_the_reference_curve).ok()
