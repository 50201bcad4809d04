"""What is noted of each document as it is read: a digest, its length and where it comes from."""

import codecs
import hashlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from txl_dist.data.prepare.splits import BLANK, Plan, Role, plan_splits
from txl_dist.data.prepare.tokenize import document_pieces
from txl_dist.data.sources.documents import Document
from txl_dist.data.sources.split_names import Mark, declared_splits, marks_in
from txl_dist.data.tokenizers import Tokenizer
from txl_dist.data.tokenizers.base import own_length


class Source(NamedTuple):
    """Something that the user named, and the split that they named it for."""

    name: str
    role: Role = Role.TRAIN


class Catalog:
    """The documents of one pass over `sources`, in 21 bytes each. Empty ones are not counted."""

    def __init__(self, reader: Tokenizer, sources: Sequence[Source], by_names: bool = True) -> None:
        self.sources = sources
        self._reader = reader
        self._by_names = by_names
        self._digests = array("Q")
        self._lengths = array("q")
        self._origins = array("i")
        self._have_prompts = array("b")
        self._origin_numbers: dict[tuple[int, tuple[Mark, ...]], int] = {}
        self._first_files: list[str] = []  # of each origin: a source and the marks of a path

    @property
    def lengths(self) -> np.ndarray:
        """In bytes of text, samples or ids."""
        return np.frombuffer(self._lengths, np.int64) // self._reader.dtype.itemsize

    @property
    def source_numbers(self) -> np.ndarray:
        return self._by_document([source for source, _ in self._origin_numbers])

    def read(self, documents: Iterable[Document]) -> Iterator[Iterator[bytes]]:
        """Each document's pieces. A document is noted once they have all been read."""
        place = None
        origin = 0
        for document in documents:
            if place != (document.source, document.file):
                place = (document.source, document.file)
                key = (document.source, marks_in(document.file) if self._by_names else ())
                origin = self._origin_numbers.setdefault(key, len(self._origin_numbers))
                self._first_files += [document.file] * (origin == len(self._first_files))
            yield self._pieces(document, origin)

    def plan(self) -> Plan:
        digests = np.frombuffer(self._digests, np.uint64)
        declared = self._declared()
        validated = {mark.data_set for mark in declared if mark and mark.split == "valid"}
        is_named = any(source.role == Role.VALID for source in self.sources)
        has_valid = [is_named or bool(mark and mark.data_set in validated) for mark in declared]
        given = self._by_document(self._given_roles())
        stay_whole = np.frombuffer(self._have_prompts, bool)
        return plan_splits(
            digests, self.lengths, given, self._by_document(has_valid) > 0, stay_whole
        )

    def held_out_by_name(self) -> list[str]:
        """The first file of each kind whose name has made it validation or test text."""
        origins = zip(self._origin_numbers, self._given_roles(), self._first_files, strict=True)
        return [
            file
            for (source, _), role, file in origins
            if role in (Role.VALID, Role.TEST) and self.sources[source].role == Role.TRAIN
        ]

    def _pieces(self, document: Document, origin: int) -> Iterator[bytes]:
        is_text = self._reader.content == "text"
        digest = hashlib.blake2b(digest_size=8)
        length = 0
        is_blank = True
        for piece in document_pieces(document, self._reader):
            content = piece
            if is_text:  # a copy may have other line ends, or a byte-order mark
                content = piece if length else piece.removeprefix(codecs.BOM_UTF8)
                content = content.translate(None, b" \t\r\n")
            digest.update(content)
            is_blank &= not (content and own_length(piece))
            length += own_length(piece)
            yield piece
        if document.exchange and document.exchange.whole_chat:  # they then count as copies
            digest = hashlib.blake2b(document.exchange.whole_chat, digest_size=8)
        if length:
            self._have_prompts.append(document.exchange is not None)
            self._digests.append(BLANK if is_blank else int.from_bytes(digest.digest()))
            self._lengths.append(length)
            self._origins.append(origin)

    def _given_roles(self) -> list[Role]:
        """For each origin. `--valid` and `--test` replace a data set's own split of that name."""
        named = {source.role for source in self.sources} - {Role.TRAIN}
        roles = []
        for (source, _), mark in zip(self._origin_numbers, self._declared(), strict=True):
            own = Role[mark.split.upper()] if mark else Role.TRAIN
            if self.sources[source].role != Role.TRAIN:
                roles.append(self.sources[source].role)
            else:
                roles.append(Role.LEFT_OUT if own in named else own)
        return roles

    def _declared(self) -> list[Mark | None]:
        sizes = np.bincount(
            np.frombuffer(self._origins, np.int32), self.lengths, len(self._origin_numbers)
        )
        sizes = sizes * [
            self.sources[source].role == Role.TRAIN for source, _ in self._origin_numbers
        ]
        return declared_splits([marks for _, marks in self._origin_numbers], sizes.tolist())

    def _by_document(self, by_origin: Sequence[int]) -> np.ndarray:
        return np.array(by_origin, np.int32)[np.frombuffer(self._origins, np.int32)]
