"""Corpora of prompts and answers, in which only the answers count."""

import csv
import json
import re
from itertools import groupby

import pyarrow as pa
import pytest
import torch
from pyarrow import parquet
from transformers import AutoModelForCausalLM

import txl_dist
from tests.support.pretrained import CHAT_TEMPLATE, chat_tokenizer, their_losses, write_records
from tests.support.ranks import train
from tests.support.samples import assert_same_run, documents_of, logged, prose, tiny_model, tiny_run
from txl_dist import Corpus, LaneLoader
from txl_dist.config import load_config
from txl_dist.data.prepare import pipeline

PAIRS = [{"prompt": f"Größe w{i % 7} {i}: ", "completion": f"w{i % 5} né {i}"} for i in range(60)]
ROLES = ("system", "user", "assistant", "user", "assistant")
CHATS = [
    {"messages": [{"role": role, "content": f"w{i} é{turn}"} for turn, role in enumerate(ROLES)]}
    for i in range(40)
]


def runs(corpus, counted):
    """The texts of all stretches of tokens that count, or of all that do not."""
    texts = []
    for split in map(corpus.split, corpus.manifest["splits"]):
        pairs = zip(split.read(0, len(split)).tolist(), split.counts(0, len(split)), strict=True)
        for counts, own in groupby(pairs, key=lambda pair: pair[1]):
            if counts == counted:
                texts.append(corpus.tokenizer.decode([token for token, _ in own]).decode())
    return sorted(texts)


def prepare(folder, records, *options, **keywords):
    path = write_records(folder / "records.jsonl", records)
    return txl_dist.prepare(path, out=folder / "corpus", overwrite=True, **keywords).corpus


@pytest.mark.parametrize(
    ("tokenizer", "answer"), [("byte", "{}"), ("char", "{}"), ("word", "{}\n"), ("bpe", " {}")]
)
def test_only_completions_count_with_every_tokenizer(tokenizer, answer, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "CHUNK_TOKENS", 37)
    pairs = [own | {"completion": own["completion"][:5]} for own in PAIRS]  # no unknown words
    corpus = prepare(tmp_path, pairs, tokenizer=tokenizer)
    # A subword that begins with the prompt's last space is the answer's.
    assert runs(corpus, True) == sorted(answer.format(own["completion"]) for own in pairs)


def test_every_kind_of_file_and_any_field_names_give_the_same_corpus(imported, txl, tmp_path):
    expected = prepare(tmp_path, PAIRS, vocab=imported)
    assert runs(expected, True) == sorted(f" {own['completion']}<|end|>" for own in PAIRS)
    assert runs(expected, False) == sorted(f"<s>{own['prompt'][:-1]}" for own in PAIRS)
    parquet.write_table(pa.Table.from_pylist(PAIRS), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w", encoding="utf-8-sig", newline="") as file:
        rows = [["Prompt", "Completion"], *(own.values() for own in PAIRS)]
        csv.writer(file, delimiter=";").writerows(rows)
    renamed = [{"q": own["prompt"], "a": {"text": own["completion"]}} for own in PAIRS]
    (tmp_path / "a.json").write_text(json.dumps(renamed))
    for name, *options in (
        ["a.parquet"],
        ["a.csv"],
        ["a.csv", "--prompt-field", "prompt"],
        ["a.json", "--prompt-field", "q", "--text-field", "a.text"],
    ):
        out = ["--out", tmp_path / "other", "--overwrite", "--vocab", imported]
        assert (
            "of them targets of the loss"
            in txl("prepare", tmp_path / name, *options, *out).ok().out
        )
        assert Corpus(tmp_path / "other").fingerprint == expected.fingerprint


def test_a_chat_has_the_ids_of_its_template_and_counts_the_assistant(imported, tmp_path):
    corpus = prepare(tmp_path, CHATS, vocab=imported)
    said = (m["content"] for chat in CHATS for m in chat["messages"] if m["role"] == "assistant")
    assert runs(corpus, True) == sorted(f"{content}<|end|>" for content in said)
    path = write_records(tmp_path / "one.jsonl", CHATS[:1])
    tokens = txl_dist.load(imported).tokens(path)
    ids = chat_tokenizer().apply_chat_template(CHATS[0]["messages"])["input_ids"]
    assert tokens.read(0, len(tokens)).tolist() == ids[:-1]  # all but the last line end

    parquet.write_table(pa.Table.from_pylist(CHATS), tmp_path / "chats.parquet")
    again = txl_dist.prepare(tmp_path / "chats.parquet", vocab=imported, out=tmp_path / "again")
    assert again.corpus.fingerprint == corpus.fingerprint
    split = [{"prompt": own["messages"][:4], "completion": own["messages"][4:]} for own in CHATS]
    assert len(runs(prepare(tmp_path, split, vocab=imported), True)) == len(CHATS)


def test_a_template_that_rewrites_earlier_turns_gives_each_answer_its_own_prompt(tmp_path):
    thinking = "{% if loop.last and m.role == 'assistant' %}Hm. {% endif %}{{ m.content }}"
    template = CHAT_TEMPLATE.replace("{{ m.content }}", thinking)
    chat_tokenizer(template).save_pretrained(tmp_path / "vocab")
    corpus = prepare(tmp_path, CHATS, vocab=tmp_path / "vocab")
    assert {*runs(corpus, True)} <= {f"Hm. w{i} é{t}<|end|>" for i in range(40) for t in (2, 4)}
    trained, held_out = (
        {*re.findall(r"w\d+", str(documents_of(corpus, s)))} for s in ("train", "valid")
    )
    assert held_out and not trained & held_out and len(documents_of(corpus)) == 2 * len(trained)
    assert not any("Hm." in prompt for prompt in runs(corpus, False))


def test_an_answer_follows_the_system_message_and_the_tools_that_it_would_in_use(tmp_path):
    template = (  # like Mistral's, it has those only while a user's message is the last
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[{% if loop.last %}"
        "{{ tools | tojson }}"
        "{{ messages[0].content }}: {% endif %}{{ m.content }}]{% else %} {{ m.content }}<|end|>"
        "{% endif %}{% endfor %}"
    )
    chat_tokenizer(template).save_pretrained(tmp_path / "vocab")
    texts = (("French", f"Hi {i}", "e") for i in range(20))
    chats = [[{"role": r, "content": c} for r, c in zip(ROLES, own, strict=False)] for own in texts]
    records = [{"messages": chat, "tools": '[{"name": "f"}]'} for chat in chats]
    parquet.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    corpus = txl_dist.prepare(tmp_path / "a.parquet", vocab=tmp_path / "vocab", out=tmp_path / "a")[
        0
    ]
    assert runs(corpus, True) == [" e<|end|>"] * 20
    assert runs(corpus, False) == sorted(f'[[{{"name": "f"}}]French: Hi {i}]' for i in range(20))


def test_a_long_exchange_is_never_cut_from_its_prompt(tmp_path):
    pairs = [{"prompt": prose(90, seed), "completion": f"={seed}"} for seed in range(8)]
    corpus = prepare(tmp_path, pairs)
    documents = [text for name in corpus.manifest["splits"] for text in documents_of(corpus, name)]
    assert sorted(documents) == sorted(own["prompt"] + own["completion"] for own in pairs)


def test_a_corpus_without_the_models_special_tokens_is_refused(txl, tmp_path):
    chat_tokenizer().save_pretrained(tmp_path / "vocab")
    corpus = prepare(tmp_path, PAIRS, vocab=tmp_path / "vocab/tokenizer.json")
    model = txl_dist.LanguageModel(
        tiny_model(vocab_size=len(corpus.tokenizer)),
        prepare(tmp_path / "vocab", PAIRS, vocab=tmp_path / "vocab").tokenizer,
    )
    model.save(tmp_path / "model", tgt_len=4, mem_len=4)
    keys = [
        f"run.init_from={tmp_path}/model",
        f"data.path={corpus.folder}",
        f"run.dir={tmp_path}/r",
    ]
    txl("train", "finetune", *keys, "--dry-run").refused("special tokens", "--vocab")


@pytest.mark.parametrize(
    ("bad", "mention"),
    [
        ({"messages": CHATS[0]["messages"][:2]}, "no message of the assistant"),
        ({"messages": [{"role": "user", "content": 3}]}, "content is not text"),
        ({"messages": [{"role": "user", "content": "a"}, "b"]}, "without a role"),
        ({"prompt": "a", "completion": " "}, "'completion' is empty"),
        ({"prompt": None, "completion": "b"}, "null in 'prompt'"),
    ],
)
def test_a_bad_record_is_named_or_skipped(bad, mention, imported, txl, tmp_path):
    path = write_records(tmp_path / "a.jsonl", [*CHATS, bad])
    arguments = ["prepare", path, "--out", tmp_path / "out"]
    txl(*arguments).refused("line 1 ", "chat template", "--text-field messages.content")
    txl(*arguments, "--vocab", imported).refused("line 41", mention)
    assert "Skipped 1 bad" in txl(*arguments, "--vocab", imported, "--skip-bad-records").ok().err


def test_evaluation_scores_the_answers_as_transformers_does(imported, txl, tmp_path):
    theirs = AutoModelForCausalLM.from_pretrained(imported.with_name("source"))
    tokenizer, expected = chat_tokenizer(), []
    for own in PAIRS:
        ids = tokenizer(f"{own['prompt']}{own['completion']}<|end|>").input_ids
        prompt = tokenizer(own["prompt"][:-1]).input_ids
        expected += their_losses(theirs, ids)[len(prompt) - 1 :].tolist()
    path = write_records(tmp_path / "a.jsonl", PAIRS)
    options = ["--json", "eval.lanes=3", "--per-token", tmp_path / "each.jsonl"]
    report = json.loads(txl("eval", imported, "--text", path, *options).ok().out)
    assert report["tokens"] == len(expected) and "bpb" not in report
    assert report["loss"] == pytest.approx(sum(expected) / len(expected), abs=1e-5)
    each = [json.loads(line)["nll"] for line in (tmp_path / "each.jsonl").read_text().splitlines()]
    assert each == pytest.approx(expected, abs=1e-4)


def test_training_counts_the_answers_on_any_number_of_ranks(txl, tmp_path):
    pairs = [{"prompt": prose(3, seed), "completion": f"={seed}"} for seed in range(60)]
    corpus = prepare(tmp_path, pairs)
    settings = ["train.batch_size=3", "model.dropout=0", "model.dropatt=0", "train.steps=30"]
    settings += ["eval.every=30", "model.cutoffs=[]"]

    def run(name, ranks, *more):
        train(ranks, tiny_run(corpus.folder, tmp_path / name, *settings, *more)).ok()
        return logged(tmp_path / name)

    losses = run("one", 1)
    assert 10 < len(losses) < 30  # some steps have only prompts
    assert run("two", 2, "train.micro_batch_size=1") == pytest.approx(losses, abs=1e-4)
    run("again", 1, "train.stop_at=9"), run("again", 1)
    assert_same_run(tmp_path / "again", tmp_path / "one")

    config = load_config(tmp_path / "one")
    torch.manual_seed(config.run.seed)
    model, loader = txl_dist.TransformerXL(config.model), LaneLoader(config, corpus, range(3), None)
    batch = loader.batch(1)
    nll = model(batch["tokens"], batch["targets"], model.empty_memory(3, 9)).nll
    answers = batch["targets"][batch["target_weights"] > 0]
    assert 0 < len(answers) < nll.numel() and set(bytes(answers.tolist())) <= set(b"=0123456789")
    assert losses[1] == pytest.approx(nll[batch["target_weights"] > 0].mean().item(), abs=1e-5)

    report = json.loads(txl("eval", tmp_path / "one", "--json").ok().out)
    assert report["tokens"] == corpus.manifest["splits"]["valid"]["counted"]
    assert report["loss"] == pytest.approx(logged(tmp_path / "one", "valid/loss")[30], abs=1e-5)
    trained = txl_dist.load(tmp_path / "one")
    assert trained.score("w1 w2 w1 w3").loss > report["loss"] + 1  # it never learnt the prompts


def test_generate_asks_a_chat_model_through_its_template(imported, txl):
    options = ["--greedy", "--tokens=9", "--stop=<|end|>"]
    whole = "<s><|turn|>user\nw1<|end|>\n<|turn|>assistant\n"
    asked = txl("generate", imported, "--chat", "--prompt=w1", *options).ok().out
    assert asked == txl("generate", imported, f"--prompt={whole}", *options).ok().out
    assert asked != txl("generate", imported, "--prompt=w1", *options).ok().out
