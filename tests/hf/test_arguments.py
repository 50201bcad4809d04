"""Each argument of a stock causal model works as it does there, or is refused by name."""

import inspect
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from transformers import (
    AutoModelForCausalLM,
    DynamicCache,
    GPT2LMHeadModel,
    LlamaForCausalLM,
    Trainer,
    TrainingArguments,
)

import txl_dist.hf  # noqa: F401
from tests.support.samples import tiny_model
from txl_dist import CompressConfig, LanguageModel, TxlError
from txl_dist.cli import main
from txl_dist.data.tokenizers import ByteTokenizer

IDS = torch.randint(256, (2, 41), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module", params=[None, CompressConfig(cmem_len=4, rate=2)], ids=bool)
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hf")
    torch.manual_seed(0)
    model = LanguageModel(tiny_model(request.param, vocab_size=256), ByteTokenizer())
    model.save(folder / "own", tgt_len=4, mem_len=6)
    assert main(["export", str(folder / "own"), "--format=hf", f"--out={folder}/hf"]) == 0
    return folder / "hf"


@pytest.fixture
def model(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize("name", ["cache", "past_key_values"])
@pytest.mark.parametrize("training", [False, True])
def test_the_memory_is_carried_however_a_padded_text_is_cut(name, training, model):
    mask = torch.ones_like(IDS)
    mask[1, :3] = 0
    expected = [model(IDS[:1]).logits[0], model(IDS[1:, 3:]).logits[0]]
    model.train(training)
    cache, pieces = None, []
    for start, stop in pairwise([0, 5, 6, 16, 27, 41]):
        output = model(IDS[:, start:stop], mask[:, :stop], **{name: cache})
        cache = getattr(output, name)
        pieces.append(output.logits)
        if training:  # each call has a backward pass of its own
            output.logits[:, -1, 0].sum().backward()
    found = torch.cat(pieces, 1)
    torch.testing.assert_close([found[0], found[1, 3:]], expected, rtol=0, atol=1e-5)
    assert cache.get_seq_length() == 41


def test_the_arguments_that_work(model):
    whole = model(IDS, labels=IDS)
    loss = F.cross_entropy(whole.logits[:, :-1].transpose(1, 2), IDS[:, 1:])
    torch.testing.assert_close(whole.loss, loss)
    torch.testing.assert_close(model(IDS, labels=IDS, num_items_in_batch=160).loss, loss / 2)
    torch.testing.assert_close(model(IDS[:, :-1], shift_labels=IDS[:, 1:]).loss, loss)
    torch.testing.assert_close(model(IDS, logits_to_keep=3).logits, whole.logits[:, -3:])
    assert model(IDS, position_ids=torch.arange(7, 48)[None]).logits.equal(whole.logits)
    (logits,) = model(IDS, use_cache=False, return_dict=False)
    assert logits.equal(whole.logits)


def test_every_other_argument_is_refused(model):
    stock = [inspect.signature(kind.forward) for kind in (GPT2LMHeadModel, LlamaForCausalLM)]
    names = {name for own in stock for name in own.parameters}
    names -= {*inspect.signature(type(model).forward).parameters, "kwargs"}
    wrong = dict.fromkeys([*names, "position_ids", "cache_position"], torch.zeros_like(IDS))
    wrong |= {"past_key_values": DynamicCache()}
    wrong |= {"output_attentions": True, "output_hidden_states": True, "unheard_of": 1}
    assert {"inputs_embeds", "position_ids", "token_type_ids"} <= wrong.keys()
    for name, value in wrong.items():
        with pytest.raises(TxlError, match=name):
            model(IDS, **{name: value})
    with pytest.raises(TxlError, match="cache_implementation"):
        model.generate(IDS, max_new_tokens=1, cache_implementation="static")


def test_a_cache_that_does_not_fit_is_refused(model):
    padded = torch.ones_like(IDS)
    padded[0, -1] = 0
    with pytest.raises(TxlError, match="ends in padding"):
        model(IDS, cache=model(IDS, padded).cache)
    cache = model(IDS).cache
    with pytest.raises(TxlError, match="2 rows"):
        model(IDS[:1], cache=cache)
    with pytest.raises(TxlError, match="position_ids starts again"):
        model(IDS, cache=cache, position_ids=torch.arange(41)[None])
    with pytest.raises(TxlError, match="train"):
        model.train()(IDS, cache=cache)


def trainer_of(folder, out, **options):
    rows = [
        {"input_ids": row, "labels": row.masked_fill(row < 99 * n, -100)}
        for n, row in enumerate(IDS)
    ]
    settings = {"use_cpu": True, "report_to": [], "save_strategy": "no", "max_steps": 1}
    settings |= {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0}
    arguments = TrainingArguments(out, **settings, **options)
    model = AutoModelForCausalLM.from_pretrained(folder)
    return Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)


def test_trainer_learns_the_next_token_with_label_smoothing_and_with_accumulation(folder, tmp_path):
    plain = trainer_of(folder, tmp_path, per_device_train_batch_size=2)
    before = plain.evaluate()["eval_loss"]
    plain.train()
    assert plain.evaluate()["eval_loss"] < before
    assert plain.model.eval()(IDS).cache is not None
    for options in [
        {"per_device_train_batch_size": 2, "label_smoothing_factor": 1e-7},
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2},
    ]:
        other = trainer_of(folder, tmp_path, **options)
        other.train()
        weights = (trainer.model.state_dict() for trainer in (other, plain))
        torch.testing.assert_close(*weights, rtol=0, atol=1e-5)
