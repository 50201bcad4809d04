"""A prepared corpus: tokens by offset, a vocabulary and a fingerprint. It hides the shards."""

import threading
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from txl_dist import files
from txl_dist.cluster.progress import PROGRESS
from txl_dist.data.shards import Chunk, open_shard
from txl_dist.data.tokenizers import VOCAB_FILE, Tokenizer, load_tokenizer
from txl_dist.errors import DamagedError, UserError, did_you_mean

SPLITS = ("train", "valid", "test")
OPEN_SHARDS = 512  # each holds a file descriptor, and the usual limit is 1,024

UNRECORDED = "unrecorded"  # a split's `byte_share` before version 3
LEAVES_TEXT_OUT = "the tokens leave out some of the text, such as its spacing or letter case"

_Stamp = tuple[int, ...]


def migrate(manifest: dict[str, Any], folder: Path) -> None:
    """Adds the keys that a manifest lacks, because it is older or had no use for them."""
    for split in manifest["splits"].values():
        absent = {"unknown": 0, "separator_tokens": 0, "byte_share": UNRECORDED, "counted": None}
        split.update({key: value for key, value in absent.items() if key not in split})


CORPUS = files.Format("txl_dist corpus", version=3, migrate=migrate)


class MissingCorpusError(UserError):
    pass


class Tokens(ABC):
    """A stream of token ids. Reads wrap around its end."""

    byte_share = 1.0  # see `Tokenizer.byte_share`
    separator_share = 0.0  # of the tokens that count
    has_prompts = False  # or opening tokens; both are read, but neither trained on nor scored
    no_bpb: str | None = None  # why the text's bytes cannot be counted, if they cannot

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _chunk_at(self, offset: int) -> tuple[Chunk, int]:
        """The chunk that holds `offset`, and the place within it."""

    @property
    def what_is_left_out(self) -> str:
        return (
            "some of the text, such as a prompt, is not scored"
            if self.has_prompts
            else LEAVES_TEXT_OUT
        )

    def read(self, offset: int, count: int) -> np.ndarray:
        parts = [chunk.tokens[start:stop] for chunk, start, stop in self._spans(offset, count)]
        return np.concatenate([np.empty(0, np.int64), *parts], dtype=np.int64)

    def starts(self, offset: int, count: int) -> np.ndarray:
        """For the same tokens as `read`, whether each is the first of a document."""
        marks = np.zeros(count, bool)
        done = 0
        for chunk, start, stop in self._spans(offset, count):
            first, last = chunk.starts.searchsorted([start, stop])
            marks[chunk.starts[first:last].astype(np.int64) - start + done] = True
            done += stop - start
        return marks

    def counts(self, offset: int, count: int) -> np.ndarray:
        """For the same tokens as `read`, whether each is outside any prompt."""
        if not self.has_prompts:
            return np.ones(count, bool)
        parts = [chunk.counted[start:stop] for chunk, start, stop in self._spans(offset, count)]
        return np.concatenate([np.empty(0, bool), *parts])

    def start_of_document(self, offset: int) -> int:
        """Where the document that holds this token begins."""
        while offset > 0:
            chunk, place = self._chunk_at(offset)
            if len(earlier := chunk.starts[chunk.starts <= place]):
                return offset - place + int(earlier[-1])
            offset -= place + 1
        return 0

    def _spans(self, offset: int, count: int) -> Iterator[tuple[Chunk, int, int]]:
        while count > 0:
            chunk, start = self._chunk_at(offset % len(self))
            length = min(count, len(chunk.tokens) - start)
            yield chunk, start, start + length
            offset = offset + length
            count = count - length


class ArrayTokens(Tokens):
    """Tokens held in one array."""

    def __init__(
        self,
        tokens: np.ndarray,
        starts: np.ndarray | None = None,
        counted: np.ndarray | None = None,
    ) -> None:
        self._chunk = Chunk(tokens, np.zeros(1, np.int64) if starts is None else starts, counted)
        self.has_prompts = counted is not None

    def __len__(self) -> int:
        return len(self._chunk.tokens)

    def _chunk_at(self, offset: int) -> tuple[Chunk, int]:
        return self._chunk, offset


class Split(Tokens):
    """The tokens of a corpus's train, valid or test split."""

    def __init__(self, corpus: "Corpus", description: dict[str, Any]) -> None:
        self._corpus = corpus
        self._length: int = description["tokens"]
        self._shards: list[str] = description["shards"]
        counted = description["counted"]
        self.has_prompts = counted is not None
        self.counted_share = (counted or self._length) / self._length
        self.separator_share = description["separator_tokens"] / (counted or self._length - 1)
        if description["byte_share"] == UNRECORDED:
            self.no_bpb = "the corpus does not record how many bytes this split's text has"
        elif description["byte_share"] is None:
            self.no_bpb = self.what_is_left_out
        else:
            self.byte_share = description["byte_share"] or 1.0

    def __len__(self) -> int:
        return self._length

    def _chunk_at(self, offset: int) -> tuple[Chunk, int]:
        shard, within_shard = divmod(offset, self._corpus.manifest["shard_tokens"])
        chunk, within_chunk = divmod(within_shard, self._corpus.manifest["chunk_tokens"])
        chunks = self._corpus.shard(self._shards[shard])
        if chunk >= len(chunks) - 2:
            self._corpus.will_need(self._shards[(shard + 1) % len(self._shards)])
        return chunks[chunk], within_chunk

    def check(self) -> None:
        """Verifies its shards."""
        for name in self._shards:
            self._corpus.shard(name)
            PROGRESS.mark()

    def announce(self, offset: int) -> None:
        """Says that a read will soon start here."""
        self._corpus.will_need(self._shards[offset // self._corpus.manifest["shard_tokens"]])


class Corpus:
    """A prepared corpus: the folder that `txl prepare` makes, with its splits and tokenizer.

    Args:
        folder: Where it is.

    Example:
        >>> corpus = Corpus("data/readme")
        >>> ids = corpus.split("train").read(offset=0, count=100)
        >>> text = corpus.tokenizer.decode(ids.tolist())
    """

    def __init__(self, folder: str | Path) -> None:
        self.location, self.manifest = self._find(folder)
        self._lock = threading.Lock()  # training reads ahead in a thread while validation reads
        self._open: OrderedDict[str, list[Chunk]] = OrderedDict()
        self._verified: dict[str, _Stamp] = {}

    @property
    def folder(self) -> Path:
        return Path(self.location)

    @property
    def fingerprint(self) -> str:
        """A hash of the vocabulary and of each split's tokens."""
        return self.manifest["fingerprint"]

    @property
    def dataset(self) -> dict[str, Any]:
        """For a benchmark: its name, whether it is canonical, and how its scores are counted."""
        return self.manifest["dataset"] or {}

    @property
    def caveat(self) -> str:
        """A note to print beside every score on this corpus, if it needs one."""
        notes = [f"{self.dataset['protocol']} protocol"] if "protocol" in self.dataset else []
        if not self.dataset.get("canonical", True):
            notes.append(f"not the canonical {self.dataset['name']}")
        return f" ({', '.join(notes)})" if notes else ""

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self._verified_file(VOCAB_FILE))

    def split(self, name: str) -> Split:
        """The "train", "valid" or "test" split.

        Its `read(offset, count)` gives an array of ids, and `starts(offset, count)` marks those
        that begin a document, for the model's `starts`.
        """
        if name not in self.manifest["splits"]:
            fix = f"Prepare it again with --{name} PATH."
            fix = fix if name in SPLITS else did_you_mean(name, SPLITS)
            raise UserError(f"{self.location} has no {name} split. {fix}")
        description = self.manifest["splits"][name]
        is_unrecorded = description["byte_share"] == UNRECORDED
        if name != "train" and is_unrecorded and self._spells_only_its_text(name):
            description["byte_share"] = 1.0
        return Split(self, description)

    def shard(self, name: str) -> list[Chunk]:
        chunks = self._open.get(name)
        # Without the lock, so that a read that stalls holds up no other.
        chunks = chunks or open_shard(self._verified_file(name), lambda: self._after_read(name))
        with self._lock:
            self._open[name] = chunks
            self._open.move_to_end(name)
            if len(self._open) > OPEN_SHARDS:
                self._open.popitem(last=False)
        return chunks

    def check_sizes(self, split: str, share: slice = slice(None)) -> None:
        """Refuses a split that has a shard missing or cut short. It reads none of them."""
        for name in self.manifest["splits"][split]["shards"][share]:
            with self._explaining_damage():
                files.verify_size(self.folder / name, self.manifest["files"][name])

    def expect_readers(self, lanes: int) -> None:
        """Refuses more lanes on this node than can be served. A local folder serves any number."""

    def will_need(self, name: str) -> None:
        """A hint that a shard is read soon. A local one needs no fetching."""

    def _spells_only_its_text(self, name: str) -> bool:
        """For a corpus before version 3: whether a split has no separator, and has lost no text."""
        if self.tokenizer.content != "text" or not self.tokenizer.keeps_any_text:
            return False
        shards = self.manifest["splits"][name]["shards"]
        starts = (chunk.starts for shard in shards for chunk in self.shard(shard))
        return bool(self.dataset) or not (next(starts).any() or any(map(len, starts)))

    def _find(self, location: str | Path) -> tuple[str, dict[str, Any]]:
        """The location in full, and its manifest."""
        folder = files.user_path(location).absolute()
        if not (folder / files.MANIFEST).is_file():
            raise MissingCorpusError(f"There is no prepared corpus at {location}.")
        return str(folder), CORPUS.read(folder)

    def _after_read(self, name: str) -> None:
        """Refuses what was just read, if the shard has changed."""
        self._verified_file(name)

    def _verified_file(self, name: str) -> Path:
        """Checks a file against the manifest when it is first used, and after any change."""
        path = self.folder / name
        stamp = _stamp(path)
        if not stamp or self._verified.get(name) != stamp:
            with self._explaining_damage():
                files.verify(path, self.manifest["files"][name])
            self._verified[name] = stamp
        return path

    @contextmanager
    def _explaining_damage(self) -> Iterator[None]:
        try:
            yield
        except DamagedError as error:
            raise DamagedError(
                f"{error} The corpus is incomplete, or has changed since it was opened. "
                "Copy or prepare it again."
            ) from None


def _stamp(path: Path) -> _Stamp:
    """What changes when a file does. It is empty if there is none."""
    try:
        found = path.stat()
    except FileNotFoundError:
        return ()
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
