"""Opens what `data.path` names: a prepared folder, its URL, or the text that comes with Python."""

import os
import platform
import shlex
import sysconfig
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate, pairwise
from pathlib import Path

from filelock import FileLock

from txl_dist import files
from txl_dist.config import DataConfig
from txl_dist.console import log
from txl_dist.data.corpus import CORPUS, SPLITS, Corpus, MissingCorpusError
from txl_dist.data.mixture import Mixture
from txl_dist.data.prepare.pipeline import prepare
from txl_dist.data.prepare.splits import held_out_size
from txl_dist.data.prepare.vocabulary import FixedVocabulary
from txl_dist.data.remote import RemoteCorpus
from txl_dist.data.sources.documents import Document
from txl_dist.data.tokenizers.basic import ByteTokenizer
from txl_dist.errors import UserError
from txl_dist.urls import hide, is_url, public_url

BUILTIN = "builtin:python"

# Installed packages, generated tables, and parts that some distributions leave out.
_LEFT_OUT = {"site-packages", "dist-packages", "encodings", "pydoc_data", "test", "tests"}
_LEFT_OUT |= {"idlelib", "tkinter", "turtledemo", "lib2to3", "distutils", "ensurepip"}


def open_data(data: DataConfig, lanes: int) -> Corpus:
    """What a run trains on: the corpus at `data.path`, or the mixture."""
    if not data.mix:
        return open_corpus(data)
    each = {path: data.model_copy(update={"path": path, "dataset": None}) for path in data.mix}
    return Mixture({open_corpus(each[path]): weight for path, weight in data.mix.items()}, lanes)


def open_corpus(data: DataConfig) -> Corpus:
    if data.path is None:
        raise UserError("data.path is not set. Point it at a folder made by `txl prepare`.")
    if data.path == BUILTIN:
        return _python_corpus()
    if is_url(data.path):
        chosen = data.cache_dir or os.environ.get("TXL_SHARD_CACHE")
        cache = files.output_path(chosen) if chosen else files.cache_folder() / "shards"
        return RemoteCorpus(_with_credentials(data.path), cache, data.cache_gib * 2**30)
    try:
        return Corpus(data.path)
    except MissingCorpusError as error:
        source, out = data.dataset or "YOUR_FILES", shlex.quote(data.path)
        if Path(data.path).exists():  # it is probably the text itself
            source, out = out, "FOLDER"
        raise MissingCorpusError(
            f"{error} Make it with: txl prepare {source} --out {out}"
        ) from None


def _with_credentials(url: str) -> str:
    """The URL as given, or else the one in `TXL_DATA_URLS` that adds credentials to it."""
    known = os.environ.get("TXL_DATA_URLS", "").split()
    url = next((own for own in known if public_url(own).rstrip("/") == url.rstrip("/")), url)
    hide(url)
    return url


def absolute(path: str) -> str:
    """`path` in a form that means the same from any working directory."""
    return path if path == BUILTIN or is_url(path) else str(files.user_path(path).absolute())


def _python_corpus() -> Corpus:
    folder = files.cache_folder() / f"python-{platform.python_version()}-v{CORPUS.version}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not CORPUS.holds(folder):
            log.info(f"Preparing the Python standard library's text in {folder}")
            # Shuffled by name, so that the held-out end is a fair sample.
            documents = sorted(_python_documents(), key=lambda doc: zlib.crc32(doc.name.encode()))
            prepare(_as_a_benchmark(documents), FixedVocabulary(ByteTokenizer()), folder)
    return Corpus(folder)


def _as_a_benchmark(documents: list[Document]) -> dict[str, list[Document]]:
    """The text cut at fixed places, since a run must find the same splits in every release."""
    texts = [b"".join(document.blocks) for document in documents]
    starts = [0, *accumulate(map(len, texts))]
    total = starts.pop()
    edges = [0, total - 2 * held_out_size(total), total - held_out_size(total), total]
    return {
        split: [
            Document(split, [text[max(first - at, 0) : max(last - at, 0)]])
            for at, text in zip(starts, texts, strict=True)
        ]
        for split, (first, last) in zip(SPLITS, pairwise(edges), strict=True)
    }


def _python_documents() -> Iterator[Document]:
    library = Path(sysconfig.get_path("stdlib"))
    packages = (path for path in library.iterdir() if path.is_dir() and path.name not in _LEFT_OUT)
    for path in [*library.glob("*.py"), *(p for pkg in packages for p in pkg.rglob("*.py"))]:
        name = path.relative_to(library)
        if _LEFT_OUT.isdisjoint(name.parts) and not path.name.startswith("_sysconfigdata"):
            yield Document(str(name), [path.read_bytes()])
    with suppress(ImportError):  # minimal builds of Python ship without them
        from pydoc_data.topics import topics

        yield from (Document(name, [topic.encode()]) for name, topic in topics.items())
