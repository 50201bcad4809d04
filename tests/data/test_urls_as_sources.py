"""`txl prepare` reads URLs as it reads files, and a transfer outlasts a busy or faulty server."""

import base64
import gzip
import shutil
import sys
import time

import pytest

from tests.support.ranks import command
from tests.support.samples import assert_same_run, documents_of, prose, tiny_run
from tests.support.server import serving
from txl_dist import Corpus
from txl_dist.data.download import fetch
from txl_dist.errors import RunError, UserError


def test_a_url_is_read_as_its_file_would_be(site, txl, tmp_path):
    site.files["train.csv.gz?key=secret"] = gzip.compress(b"id,text\n1,one and\n2,two\n")
    site.files["test.txt"] = b"three"
    site.faults["train.csv.gz?key=secret"].extend(["busy", "cut", "no ranges"])
    urls = [f"{site.url}/train.csv.gz?key=secret", f"{site.url}/test.txt"]
    outcome = txl("prepare", *urls, "--valid", urls[1], "--out", tmp_path / "out").ok()
    corpus = Corpus(tmp_path / "out")
    assert documents_of(corpus) == ["one and", "two"] and documents_of(corpus, "valid") == ["three"]
    assert "secret" not in outcome.out + outcome.err

    out = ["--out", tmp_path / "no"]
    txl("prepare", urls[0], "--text-field=body", *out).refused(f"{site.url}/train.csv.gz is a")
    txl("prepare", f"{site.url}/absent", *out).refused("404")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_retry_after_is_honoured_and_the_tries_are_few(site, monkeypatch):
    pauses = []
    monkeypatch.setattr(time, "sleep", pauses.append)
    site.files["a"] = b"content"
    site.faults["a"].append((429, {"Retry-After": "40"}))
    assert fetch(f"{site.url}/a") == b"content" and 40 in pauses
    site.faults["a"].extend(["busy"] * 6)
    with pytest.raises(RunError, match="503"):
        fetch(f"{site.url}/a")


def test_a_transfer_is_whole_or_fails(site):
    site.files["a"] = b"all of the content"
    for fault in ("short range", (416, {}), (206, {"Content-Range": "bytes 3-9/18"})):
        site.faults["a"].extend(["cut", fault])
        assert fetch(f"{site.url}/a") == b"all of the content"
    site.faults["a"].append((300, {}))
    with pytest.raises(UserError, match="300"):
        fetch(f"{site.url}/a")


def test_a_login_follows_a_redirect_only_on_its_own_host(site):
    with serving() as other:
        other.files["c"] = b"content"
        site.faults["a"].append((302, {"Location": "/b"}))
        site.faults["b"].append((302, {"Location": f"{other.url}/c"}))
        assert fetch(site.url.replace("//", "//me:%E2%82%AC@") + "/a") == b"content"
        login = "Basic " + base64.b64encode("me:€".encode()).decode()
        assert site.logins == [login, login] and other.logins == [None]


def test_a_proxy_is_used(site, monkeypatch):
    with serving() as origin:
        site.files[f"{origin.url}/a"] = b"through the proxy"
        monkeypatch.setenv("http_proxy", site.url)
        monkeypatch.setenv("no_proxy", "")
        assert fetch(f"{origin.url}/a") == b"through the proxy"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS (.ci/run installs it)")
def test_a_real_s3_server(tmp_path, tmp_path_factory):
    from tests.support.s3 import private_s3

    with private_s3(tmp_path_factory.mktemp("s3")) as (store, env):

        def txl(*words, **changes):
            return command(
                sys.executable, "-m", "txl_dist", *words, env=env | changes, cwd=tmp_path
            )

        (tmp_path / "text/more").mkdir(parents=True)
        for number, name in enumerate(["a.txt", "more/b c.txt", ".hidden"]):
            (tmp_path / "text" / name).write_text(prose(300, number))
        store.put(str(tmp_path / "text"), "bucket/text", recursive=True)
        sources = {
            "local": "text",
            "folder": "s3://bucket/text/",
            "glob": "s3://bucket/text/**/*.txt",
        }
        for out, source in sources.items():
            txl("prepare", source, "--tokenizer=word", "--out", out).ok()
            assert Corpus(tmp_path / out).manifest == Corpus(tmp_path / "local").manifest
        txl("prepare", "s3://bucket/absent", "--out=no").refused("no file")
        txl("prepare", sources["folder"], "--out=no", AWS_SECRET_ACCESS_KEY="x").refused(
            "signature"
        )

        store.put(str(tmp_path / "local"), "bucket/corpus", recursive=True)
        txl("train", *tiny_run("s3://bucket/corpus", "from-s3")).ok()
        txl("train", *tiny_run("local", "from-disk")).ok()
        assert_same_run(tmp_path / "from-s3", tmp_path / "from-disk")
