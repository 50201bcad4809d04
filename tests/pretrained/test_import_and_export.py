"""Models of transformers, on their way in and on their way back."""

import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import txl_dist
from tests.support.pretrained import save_pretrained, their_losses, write_records
from tests.support.ranks import command, train
from tests.support.samples import logged, prose, saved_weights
from txl_dist.checkpoint import format as model_format
from txl_dist.config import load_config
from txl_dist.data.corpus import SPLITS

LLAMA_3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA_3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}


def our_losses(folder, text, **settings):
    return torch.tensor([own.nll for own in txl_dist.load(folder, **settings).score_tokens(text)])


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"tie_word_embeddings": True, "rms_norm_eps": 1e-2}),
        ("llama", {"rope_parameters": LLAMA_3, "shard": "10KB", "dtype": torch.bfloat16}),
        ("mistral", {"sliding_window": 10}),
        ("mistral", {"sliding_window": None, "num_key_value_heads": 1}),
        ("qwen2", {}),
        ("qwen3", {"num_key_value_heads": 4}),
    ],
)
def test_each_token_has_the_loss_that_transformers_gives_it(
    family, settings, txl, tmp_path, monkeypatch
):
    theirs = save_pretrained(tmp_path / "source", family, **settings)
    txl("import", tmp_path / "source", "--out", tmp_path / "model").ok()
    ids = torch.randint(320, (65,))  # four segments, the last of which needs its sinks
    expected = their_losses(theirs, ids)
    torch.testing.assert_close(
        our_losses(tmp_path / "model", ids.numpy()), expected, rtol=0, atol=1e-4
    )

    monkeypatch.setattr(model_format, "FILE_BYTES", 20_000 if "shard" in settings else 1 << 28)
    txl("export", tmp_path / "model", "--format", "hf", "--out", tmp_path / "back").ok()
    back = AutoModelForCausalLM.from_pretrained(tmp_path / "back")
    assert type(back) is type(theirs)
    written = json.loads((tmp_path / "back/config.json").read_text())
    rope = {"rope_type": "default", "rope_theta": written["rope_theta"]}
    assert rope | (written["rope_scaling"] or {}) == theirs.config.rope_parameters
    assert (tmp_path / "back/model.safetensors").exists() != ("shard" in settings)
    torch.testing.assert_close(their_losses(back, ids), expected, rtol=0, atol=1e-5)


def test_beyond_its_view_a_token_sees_the_first_tokens_and_the_latest(txl, tmp_path):
    theirs = save_pretrained(tmp_path / "source", num_hidden_layers=1)  # its rows are embeddings
    txl("import", tmp_path / "source", "--out", tmp_path / "model").ok()
    ids = torch.randint(320, (41,))
    ours = our_losses(tmp_path / "model", ids.numpy(), tgt_len=8, mem_len=6)
    for start in range(0, 40, 8):
        seen = sorted({*range(4), *range(max(start - 6, 0), start + 9)})
        expected = their_losses(theirs, ids[seen])[-8:]
        torch.testing.assert_close(ours[start : start + 8], expected, rtol=0, atol=1e-4)


def test_a_text_begins_with_the_token_that_the_model_expects(imported, tmp_path):
    source = imported.with_name("source")
    theirs, ours = AutoModelForCausalLM.from_pretrained(source), txl_dist.load(imported)
    text = "w1 w2 w3 w1"
    ids = AutoTokenizer.from_pretrained(source)(text).input_ids
    expected = their_losses(theirs, ids).numpy()
    assert ids[0] == 0 and ours.prompt_ids(text) == ours.prompt_ids(f"<s>{text}") == ids
    score = ours.score(text)
    assert score.nats == pytest.approx(expected.sum(), abs=1e-4) and score.bytes == len(text)
    assert ours.loglikelihood("", text) == pytest.approx(-expected.sum(), abs=1e-4)
    last = expected[len(ours.prompt_ids("w1 w2 w3")) - 1 :].sum()
    assert ours.loglikelihood("w1 w2 w3", " w1") == pytest.approx(-last, abs=1e-4)
    twice = ours.score(write_records(tmp_path / "a.jsonl", [{"text": text}] * 2))
    assert (twice.tokens, twice.bpb) == pytest.approx((2 * score.tokens, score.bpb))
    (line,) = ours.score_lines([text])
    assert line.text == text and line.nll == pytest.approx(ours.score(f"{text}\n").nats, abs=1e-4)
    greedy = theirs.generate(
        torch.tensor([ids]), do_sample=False, min_new_tokens=30, max_new_tokens=30
    )
    drawn = ours.generate_ids(text, 30, txl_dist.Sampling(temperature=0))
    assert drawn.tolist() == greedy[:, len(ids) :].tolist()


@pytest.mark.parametrize("books", [1, 2])
def test_text_cut_from_a_book_begins_with_that_token_too(books, imported, tmp_path):
    texts = [{"text": prose(300, seed)} for seed in range(books)]
    source = write_records(tmp_path / "books.jsonl", texts)
    corpus, _ = txl_dist.prepare(source, out=tmp_path / "data", vocab=imported)
    spelled = 0
    for name in SPLITS:
        split = corpus.split(name)
        ids, starts = split.read(0, len(split)), split.starts(0, len(split))
        assert starts.sum() == books and (starts == (ids == 0)).all()
        assert (starts != split.counts(0, len(split))).all()
        size = len(corpus.tokenizer.decode(ids[~starts].tolist()))
        assert name == "train" or txl_dist.load(imported).score(split).bytes == pytest.approx(size)
        spelled += size
    assert spelled == sum(len(own["text"]) for own in texts)


def test_a_book_that_spells_that_token_itself_gives_the_same_ids(imported, tmp_path):
    ids = []
    for name, text in {"plain": prose(300), "spelled": f"<s>{prose(300)}"}.items():
        (tmp_path / f"{name}.txt").write_text(text)
        corpus, _ = txl_dist.prepare(tmp_path / f"{name}.txt", out=tmp_path / name, vocab=imported)
        ids.append([own.read(0, len(own)).tolist() for own in map(corpus.split, SPLITS)])
    assert ids[0] == ids[1]


def test_a_lane_that_begins_within_a_book_has_that_token_before_it(imported, tmp_path):
    (tmp_path / "book.txt").write_text(prose(2000))
    corpus, _ = txl_dist.prepare(tmp_path / "book.txt", out=tmp_path / "data", vocab=imported)
    keys = [f"run.init_from={imported}", f"data.path={corpus.folder}", f"run.dir={tmp_path}/run"]
    keys += ["train.batch_size=2", "train.tgt_len=8", "train.mem_len=16", "train.steps=3"]
    train(1, ["finetune", *keys, "optim.lr=0", "log.every=1", "eval.every=0"]).ok()

    loader = txl_dist.LaneLoader(load_config(tmp_path / "run"), corpus, range(2), None)
    batches = [loader.batch(step) for step in (1, 2, 3)]
    lanes = torch.cat([batches[0]["tokens"][:, :1], *(own["targets"] for own in batches)], 1)
    assert (lanes != 0).all()
    theirs = AutoModelForCausalLM.from_pretrained(imported.with_name("source"))
    losses = torch.stack([their_losses(theirs, [0, *lane.tolist()])[1:] for lane in lanes])
    expected = losses.view(2, 3, 8).mean((0, 2)).tolist()
    assert list(logged(tmp_path / "run").values()) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "change",
    [
        {"model_type": "gpt2"},
        {"architectures": ["LlamaForSequenceClassification"]},
        {"hidden_act": "gelu"},
        {"attention_bias": True},
        {"mlp_bias": True},
        {"quantization_config": {"quant_method": "gptq"}},
        {"auto_map": {"AutoConfig": "own.Config"}},
        {"use_sliding_window": True, "model_type": "qwen2", "architectures": None},
        {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "rope_theta": 1e4}},
        {"rope_scaling": {"type": "linear", "factor": 2.0}, "rope_parameters": None},
        {"partial_rotary_factor": 0.5},
    ],
    ids=lambda change: next(iter(change)),
)
def test_any_other_architecture_or_setting_is_refused_by_name(change, imported, txl, tmp_path):
    source = shutil.copytree(imported.with_name("source"), tmp_path / "source")
    (source / "own.py").write_text("raise SystemExit('this must never run')")
    config = json.loads((source / "config.json").read_text()) | change
    (source / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v}))
    key = next(iter(change))
    txl("import", source, "--out", tmp_path / "out").refused("rope_type" if "rope" in key else key)
    assert not (tmp_path / "out").exists()


def test_a_folder_that_does_not_match_its_config_is_refused(txl, tmp_path):
    source = tmp_path / "source"
    save_pretrained(source, shard="10KB")
    arguments = ["import", source, "--out", tmp_path / "out"]
    config = json.loads((source / "config.json").read_text())
    for change, mention in (
        ({"num_hidden_layers": 3}, "lacks the weight model.layers.2"),
        ({"num_hidden_layers": 1}, "unknown weight model.layers.1"),
        ({"intermediate_size": 41}, "calls for [41, 24]"),
        ({"vocab_size": 200}, "the model only 200"),
    ):
        (source / "config.json").write_text(json.dumps(config | change))
        txl(*arguments).refused(mention)
    (source / "config.json").write_text(json.dumps(config))
    txl("import", source, "model.n_layer=1", *arguments[2:]).refused("its own shape")
    shard = min(source.glob("model-*"))
    shard.write_bytes(shard.read_bytes()[:-9])
    txl(*arguments).refused(shard.name, "damaged")
    shard.unlink()
    txl(*arguments).refused(shard.name, "Download it again")
    assert not (tmp_path / "out").exists()


def test_pickled_weights_are_read_too(imported, txl, tmp_path):
    source = shutil.copytree(imported.with_name("source"), tmp_path / "source")
    torch.save(load_file(source / "model.safetensors"), source / "pytorch_model.bin")
    (source / "model.safetensors").unlink()
    txl("import", source, "--out", tmp_path / "out").ok()
    torch.testing.assert_close(saved_weights(tmp_path / "out"), saved_weights(imported))


@pytest.mark.parametrize(("ranks", "options"), [(1, "optim.name=muon"), (2, "engine.zero_stage=3")])
def test_compressors_train_alone_and_are_left_behind(ranks, options, imported, txl, tmp_path):
    (tmp_path / "text.txt").write_text(prose(200))
    txl("prepare", tmp_path / "text.txt", "--vocab", imported, "--out", tmp_path / "data").ok()
    run = tmp_path / "run"
    settings = f"""finetune run.init_from={imported} data.path={tmp_path}/data run.dir={run}
        train.steps=12 train.batch_size=2 train.tgt_len=8 train.mem_len=8 compress.cmem_len=4
        compress.rate=2 optim.only_compressors=true optim.lr=1e-2 optim.weight_decay=0.1
        optim.warmup_steps=0 eval.every=0 log.every=1 {options}"""
    train(ranks, settings.split()).ok()
    before, after = saved_weights(imported), saved_weights(run)
    torch.testing.assert_close({name: after[name] for name in before}, before, rtol=0, atol=0)
    assert after["compressors.0.strided.bias"].abs().min() > 0
    assert logged(run, "auxiliary/compression")[12] > 0 == logged(run, "optim/grad_norm")[1]
    exported = txl("export", run, "--format", "hf", "--out", tmp_path / "back").ok()
    assert "leaves out" in exported.err and "compressors" in exported.err


@pytest.mark.slow
def test_smollm2_from_the_hub_and_back_without_this_package(txl, tmp_path):
    name, text = "HuggingFaceTB/SmolLM2-135M", txl_dist.LanguageModel.__doc__
    txl("import", name, "--out", tmp_path / "model").ok()
    ids = AutoTokenizer.from_pretrained(name)(text).input_ids
    theirs = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = their_losses(theirs, ids)
    ours = our_losses(tmp_path / "model", text, tgt_len=64)
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-4)

    short = {"tgt_len": 32, "mem_len": 32}
    with_sinks = our_losses(tmp_path / "model", text, **short).mean()
    assert with_sinks < our_losses(tmp_path / "model", text, **short | {"mem_len": 0}).mean() - 0.1

    txl("export", tmp_path / "model", "--format", "hf", "--out", tmp_path / "back").ok()
    program = """if True:
        import sys
        sys.modules["txl_dist"] = None
        from transformers import AutoModelForCausalLM, AutoTokenizer
        ids = AutoTokenizer.from_pretrained(sys.argv[1])(sys.argv[2], return_tensors="pt").input_ids
        print(AutoModelForCausalLM.from_pretrained(sys.argv[1])(ids, labels=ids).loss.item())"""
    printed = command(sys.executable, "-c", program, tmp_path / "back", text).ok().out
    assert float(printed) == pytest.approx(expected.mean().item(), abs=1e-5)
