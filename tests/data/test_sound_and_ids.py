"""Sound and arrays of ids, from their files through training to a generated file."""

import io
import json

import numpy as np
import pytest
import soundfile
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import txl_dist
from tests.support.ranks import train
from tests.support.samples import documents_of, prose, tiny_run
from txl_dist.data.sources.sound import to_codes, to_samples

SMALL = ["model.cutoffs=[]", "model.div_val=1", "train.steps=4", "eval.every=4"]


def tone(rate, seconds=0.5):
    return 0.5 * np.sin(2 * np.pi * 200 * np.arange(round(rate * seconds)) / rate)


def encoded(samples, rate=8000, kind="WAV", width="PCM_16"):
    soundfile.write(buffer := io.BytesIO(), samples, rate, width, format=kind)
    return buffer.getvalue()


# It starts with noise, so that a guess of its length from the first frame is far too short.
MP3 = encoded(
    np.append(np.random.default_rng(0).uniform(-0.5, 0.5, 44100), tone(44100, 4)),
    44100, "MP3", "MPEG_LAYER_III",
)  # fmt: skip


def prepare_sound(txl, source, out, *options):
    return txl("prepare", source, "--out", out, "--tokenizer=mulaw", "--sample-rate=8000", *options)


def all_ids(folder):
    splits = map(txl_dist.Corpus(folder).split, ("train", "valid", "test"))
    return np.concatenate([split.read(0, len(split)) for split in splits])


def test_the_mu_law():
    assert to_codes(np.array([-2, -1, 0, 15 / 255, 1])).tolist() == [0, 0, 128, 191, 255]
    assert (to_codes(to_samples(np.arange(256))) == np.arange(256)).all()


@pytest.mark.parametrize(
    ("rate", "kind", "width", "channels"),
    [
        (8000, "WAV", "PCM_16", 1),
        (44100, "WAV", "PCM_24", 2),
        (4000, "WAV", "FLOAT", 6),
        (11025, "WAV", "PCM_U8", 1),
        (48000, "FLAC", "PCM_16", 2),
    ],
)
def test_any_rate_width_and_channels_give_the_same_sound(
    rate, kind, width, channels, txl, tmp_path
):
    samples = tone(rate, 2)[:, None] + 0.2 * (np.arange(channels) - (channels - 1) / 2) / channels
    (tmp_path / f"a.{kind}").write_bytes(encoded(samples, rate, kind, width))
    (tmp_path / "notes.txt").write_text("not sound")
    assert "notes.txt" in prepare_sound(txl, tmp_path, tmp_path / "out").ok().err
    found = to_samples(all_ids(tmp_path / "out"))
    assert found[200:-200] == pytest.approx(tone(8000, 2)[200:-200], abs=0.025)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("empty.wav", b""),
        ("silent.wav", encoded(np.zeros(0))),
        ("header.wav", encoded(tone(8000))[:30]),
        ("cut.wav", encoded(tone(8000))[:3000]),
        ("cut.flac", encoded(tone(8000, 3), kind="FLAC")[:-900]),
        ("cut.mp3", MP3[: len(MP3) // 2]),
        ("cut.ogg", encoded(tone(8000, 9), kind="OGG", width="VORBIS")[:-500]),
        ("loud.wav", encoded(tone(8000) * 32768, width="FLOAT")),
        ("loud.ogg", encoded(tone(8000) * 20, kind="OGG", width="VORBIS")),
        ("stale.wav", (wav := encoded(tone(8000)))[:40] + (100).to_bytes(4, "little") + wav[44:]),
        ("hole.mp3", MP3[:9000] + bytes(3000) + MP3[12000:]),
        ("joined.flac", 2 * encoded(tone(8000), kind="FLAC")),
        ("nan.wav", encoded(np.full(99, np.nan), width="FLOAT")),
        ("page.wav", b"<html>404</html>"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_or_empty_sound_file_is_named(name, content, txl, tmp_path):
    (tmp_path / "good.wav").write_bytes(encoded(tone(8000)))
    (tmp_path / name).write_bytes(content)
    prepare_sound(txl, tmp_path, tmp_path / "out").refused(name)
    assert not (tmp_path / "out").exists()
    skipping = prepare_sound(txl, tmp_path, tmp_path / "out", "--skip-bad-records").ok()
    assert name in skipping.err and len(all_ids(tmp_path / "out")) == 4000


def without_length(flac):
    return flac[:21] + bytes([flac[21] & 0xF0]) + bytes(20) + flac[42:]


ID3 = b"ID3\3\0\0\0\0\1\0" + bytes(128)
WHOLE = {
    "piped.flac": (without_length(encoded(tone(8000, 5), kind="FLAC")), 5),
    "a.mp3": (ID3 + MP3 + b"TAG" + bytes(125), 5),
    "piped.mp3": (MP3[MP3.index(MP3[:2], 100) :], 5),  # without its first frame, the length's
    "padded.mp3": (bytes(99) + MP3 + bytes(2000), 5),
    "tagged.flac": (encoded(tone(8000, 5), kind="FLAC") + b"TAG" + bytes(125), 5),
    "joined.mp3": (2 * (ID3 + MP3), 10),
    "joined.ogg": (b"".join(encoded(tone(8000, 3), 8000, "OGG", "VORBIS") for _ in "ab"), 6),
}


@pytest.mark.parametrize("name", WHOLE)
def test_a_recording_is_read_to_its_real_end(name, txl, tmp_path):
    content, seconds = WHOLE[name]
    (tmp_path / name).write_bytes(content)
    prepare_sound(txl, tmp_path / name, tmp_path / "out").ok()
    found = to_samples(all_ids(tmp_path / "out"))
    assert len(found) / 8000 == pytest.approx(seconds, abs=0.1)
    assert found[-3000:-1000].std() == pytest.approx(tone(8000).std(), rel=0.1)


def test_a_model_of_sound_trains_scores_and_plays(txl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.wav").write_bytes(encoded(tone(16000), 16000))
    txl("prepare", "a.wav", "--out", "data").refused("a.wav", "--tokenizer")
    prepare_sound(txl, "a.wav", "data").ok()
    train(2, tiny_run(tmp_path / "data", tmp_path / "run", *SMALL, "compress.cmem_len=4")).ok()
    (clip,) = EventAccumulator("run/tensorboard").Reload().Audio("sample")
    assert soundfile.read(io.BytesIO(clip.encoded_audio_string))[1] == 8000

    report = json.loads(txl("eval", "run", "--text", "a.wav", "--json").ok().out)
    assert report["tokens"] == 3999 and report["bits_per_sample"] == report["bpc"]
    assert "bpb" not in report
    for out in ("b.wav", "b.npy"):
        txl(
            "generate", "run", "--prompt-file", "a.wav", "--tokens=50", "--seed=1", "--out", out
        ).ok()
    samples, rate = soundfile.read("b.wav")
    assert rate == 8000 and (to_codes(samples) == np.load("b.npy")).all()
    txl("generate", "run").refused("--out")
    txl("generate", "run", "--prompt", "hello", "--out", "b.wav").refused("--prompt-file")
    txl("generate", "run", "--prompt-file", "a.wav", "--out", "a.wav").refused("overwrite")


def test_rows_of_ids_are_documents_and_come_back_as_an_array(txl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images = np.random.default_rng(0).integers(300, size=(40, 4, 5))
    for array in (np.asfortranarray(images.astype(">i2")), images):
        np.save("a.npy", array)
        txl("prepare", "a.npy", "--tokenizer", "ids", "--out", "data", "--overwrite").ok()
        assert sorted(all_ids("data").reshape(40, 20).tolist()) == sorted(
            images.reshape(40, 20).tolist()
        )
    assert txl_dist.Corpus("data").split("train").starts(0, 50).nonzero()[0].tolist() == [0, 20, 40]

    train(1, tiny_run(tmp_path / "data", tmp_path / "run", *SMALL)).ok()
    np.save("start.npy", images[0, 0])
    options = ["--tokens", 7, "--samples", 2, "--greedy", "--out", "x.npy"]
    txl("generate", "run", "--prompt-file", "start.npy", *options).ok()
    expected = txl_dist.load("run").generate_ids(images[0, 0], 7, txl_dist.Sampling(temperature=0))
    assert np.load("x.npy").tolist() == 2 * expected.tolist()
    np.save("start.npy", [1, 999])
    txl("generate", "run", "--prompt-file", "start.npy").refused("999")


@pytest.mark.parametrize(
    "array", [[0.5] * 99, [-1] * 99, [2**40] * 99, np.zeros(0, int), np.array([{}] * 99)]
)
def test_an_array_that_is_no_ids_is_named(array, txl, tmp_path):
    np.save(tmp_path / "a.npy", array)
    txl("prepare", tmp_path / "a.npy", "--tokenizer=ids", "--out", tmp_path / "o").refused("a.npy")


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
def test_ids_without_a_header(dtype, txl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ids = (np.arange(2000) * 37 % 50257).astype(dtype)
    header = np.zeros(256, "<u4")
    header[:3] = {"uint16": 20240520, "uint32": 20240801}[dtype], 1, len(ids)
    for name, start in (("a.bin", b""), ("a.npy", b""), ("llm.c.bin", header.tobytes())):
        (tmp_path / name).write_bytes(start + ids.tobytes())
        txl("prepare", name, "--tokenizer=ids", "--out=no").refused(name, "--dtype")
        txl("prepare", name, "--dtype", dtype, "--out=data", "--overwrite").ok()
        assert all_ids("data").tolist() == ids.tolist()
    other = {"uint16": "uint32", "uint32": "uint16"}[dtype]
    txl("prepare", "a.bin", "--dtype", other, "--out=no").refused("a.bin", "--dtype")
    ids.astype("int64").tofile("a.bin")
    txl("prepare", "a.bin", "--dtype=uint32", "--out=no").refused("np.save")
    (tmp_path / "a.bin").write_bytes(ids.tobytes()[:-1])
    txl("prepare", "a.bin", "--dtype", dtype, "--out=no").refused("cut short")


def test_ids_with_their_vocabulary_are_text(txl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = prose(200)
    (tmp_path / "a.txt").write_text(text)
    txl("prepare", "a.txt", "--tokenizer=bpe", "--separator=<end>", "--out=words").ok()
    tokenizer = txl_dist.Corpus("words").tokenizer
    tokenizer.encode(text).astype("uint16").tofile("train.bin")
    tokenizer.encode("w1 w2<end>w3").astype("uint16").tofile("val.bin")
    txl("prepare", "train.bin", "val.bin", "--dtype=uint16", "--vocab=words", "--out=data").ok()
    corpus = txl_dist.Corpus("data")
    assert documents_of(corpus) == [text]
    first = len(tokenizer.token_bytes(tokenizer.encode("w1 w2")[0]))
    assert corpus.split("valid").byte_share == pytest.approx((7 - first) / (12 - first))
    np.array([1, 60000] * 9, "uint16").tofile("train.bin")
    txl("prepare", "train.bin", "--dtype=uint16", "--vocab=words", "--out=no").refused("60,000")
