import os
from functools import partial

import fsspec
import pytest
from filelock import FileLock

from tests.support import samples
from tests.support.ranks import train, wait_until
from tests.support.samples import assert_same_run, tiny_run
from txl_dist.config import DataConfig
from txl_dist.data.corpus import Corpus
from txl_dist.data.locate import open_corpus
from txl_dist.data.prepare import pipeline
from txl_dist.errors import DamagedError, UserError
from txl_dist.urls import public_url


@pytest.fixture
def local(site, tmp_path, monkeypatch):
    """A corpus of 40 shards of 240 tokens, also served."""
    monkeypatch.setattr(pipeline, "CHUNK_TOKENS", 30)
    monkeypatch.setattr(pipeline, "CHUNKS_PER_SHARD", 8)
    folder = samples.prepared(tmp_path, "word")
    site.files |= {f"c/{path.name}": path.read_bytes() for path in folder.iterdir()}
    return Corpus(folder)


def remote(site, local, tmp_path, shards):
    size = local.manifest["files"]["train-000000.tar"]["bytes"]
    cache = {"cache_dir": str(tmp_path / "shards"), "cache_gib": shards * size / 2**30}
    return open_corpus(DataConfig(path=f"{site.url}/c/", **cache)), shards * size


def fetched(site):
    return {path for path, _ in site.requests if path.endswith(".tar")}


def test_a_lane_fetches_only_its_shard_and_then_the_next_ahead_of_time(site, local, tmp_path):
    text = remote(site, local, tmp_path, 4)[0].split("train")
    text.read(245, 10)
    assert fetched(site) == {"c/train-000001.tar"}
    text.read(430, 10)
    wait_until(lambda: "c/train-000002.tar" in fetched(site), "the prefetch")


@pytest.mark.parametrize("always_prefetched", [False, True])
def test_the_cache_stays_within_its_bound(always_prefetched, site, local, tmp_path):
    corpus, bound = remote(site, local, tmp_path, 4)
    for number, name in enumerate(2 * corpus.manifest["splits"]["train"]["shards"][:20]):
        if always_prefetched:
            corpus.will_need(name)
            wait_until(corpus._path(name).exists, "the prefetch")
        ours, expected = (c.split("train").read(number % 20 * 240, 240) for c in (corpus, local))
        assert (ours == expected).all() and len(corpus._open) <= 5
        with FileLock(tmp_path / "shards/eviction.lock"):
            assert sum(path.stat().st_size for path in tmp_path.glob("shards/*.shard")) <= bound
    with pytest.raises(UserError, match="cache_gib"):
        corpus.expect_readers(3)


def test_damage_on_the_way_or_in_the_cache_is_mended_and_at_the_source_is_named(
    site, local, tmp_path
):
    expected = local.split("train").read(0, 99).tolist()
    site.faults["c/train-000000.tar"].extend(["cut", "corrupt"])
    assert remote(site, local, tmp_path, 9)[0].split("train").read(0, 99).tolist() == expected
    for path in (tmp_path / "shards").glob("*.shard"):
        path.write_bytes(b"spoilt")
    text = remote(site, local, tmp_path, 9)[0].split("train")
    assert text.read(0, 99).tolist() == expected
    site.files["c/train-000005.tar"] = site.files["c/train-000006.tar"]
    with pytest.raises(DamagedError, match=r"train-000005\.tar"):
        text.read(1200, 1)


def test_training_from_a_url_is_training_from_the_folder(site, local, tmp_path):
    one_cluster = "model.cutoffs=[]"  # ordering clusters would read all of so small a corpus
    train(2, tiny_run(f"{site.url}/c", tmp_path / "remote", one_cluster)).ok()
    train(2, tiny_run(local.folder, tmp_path / "local", one_cluster)).ok()
    assert_same_run(tmp_path / "remote", tmp_path / "local")
    shard_requests = [path for path, _ in site.requests if path.endswith(".tar")]
    assert len(shard_requests) == len(set(shard_requests)) <= 16  # the ranks share one cache


@pytest.mark.parametrize(("path", "mention"), [("{}/absent", "404"), ("nowhere://c", "nowhere")])
def test_a_bad_url(path, mention, site):
    with pytest.raises(UserError, match=mention):
        open_corpus(DataConfig(path=path.format(site.url)))


def test_an_object_store_is_read_through_the_checksummed_cache(local, tmp_path):
    store = fsspec.filesystem("memory")
    url = f"memory://{tmp_path.name}"
    store.pipe({f"{url}/{path.name}": path.read_bytes() for path in local.folder.iterdir()})
    store.pipe(f"{url}/train-000005.tar", store.cat(f"{url}/train-000006.tar"))
    text = open_corpus(DataConfig(path=url, cache_dir=str(tmp_path / "shards"))).split("train")
    assert (text.read(0, 500) == local.split("train").read(0, 500)).all()
    with pytest.raises(DamagedError, match=r"train-000005\.tar"):
        text.read(1200, 1)


@pytest.mark.parametrize("password", ["secret", "se cret'\"),;@secret", "secret%2F%23secret"])
def test_credentials_reach_no_file_log_or_message(password, site, local, txl, tmp_path):
    site.files = {f"{name}?key=secret": content for name, content in site.files.items()}
    url = site.url.replace("//", f"//me:{password}@") + "/c?key=secret"
    run = tmp_path / "run"
    from_the_environment = partial(set_data_urls, f"{site.url}/other {site.url}/c?key=secret")
    outcomes = [
        train(1, tiny_run(url, run, "train.steps=3", "train.stop_at=1", "eval.every=1")).ok(),
        train(1, [str(run)]).refused("403", "TXL_DATA_URLS"),
        train(1, [str(run), f"data.path={url}", "train.stop_at=2"]).ok(),
        train(1, [str(run)], from_the_environment).ok(),
        txl("train", run, f"data.path={url}", "--dry-run").ok(),
        txl("train", run, f"data.path={url.replace('/c?', '/absent?')}").refused("404"),
        txl("train", run, f"data.mix={url}").refused("data.mix"),
        txl("train", run, f"data.pth={url}").refused("data.pth"),
        txl("eval", run, "--data", url).ok(),
        txl("eval", run, "--unheard-of", url).ok(2),
        txl("status", run, "--json").ok(),
        txl("export", run, "--out", tmp_path / "model").ok(),
    ]
    assert not any("cret" in outcome.out + outcome.err for outcome in outcomes)
    written = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(b"cret" in path.read_bytes() or "cret" in str(path) for path in written)


def set_data_urls(urls):
    os.environ["TXL_DATA_URLS"] = urls


@pytest.mark.parametrize("mark", [*"/?#", "/a?b="])
def test_a_password_that_makes_its_url_ambiguous_is_refused_unseen(mark, site, txl, tmp_path):
    url = site.url.replace("//", f"//me:secret{mark}secret@") + "/c"
    outcome = txl("train", *tiny_run(url, tmp_path / "run")).refused("%2F")
    assert "secret" not in outcome.out + outcome.err and not site.requests


def test_an_at_sign_in_a_path_is_no_credential():
    assert public_url("https://example.org/set@main/c?key=a@b") == "https://example.org/set@main/c"


def test_an_azure_container_is_no_credential():
    url = "abfs://corpora@account.dfs.core.windows.net/wiki"
    assert public_url(f"{url}?sig=secret") == url
