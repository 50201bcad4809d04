"""Fetches files over HTTP or from object stores, with retries, resumption and checksums."""

import io
import math
import re
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path
from typing import IO, NamedTuple

from urllib3.exceptions import HTTPError, MaxRetryError, ProtocolError

from txl_dist import files
from txl_dist.data import connections
from txl_dist.errors import RunError, UserError
from txl_dist.urls import is_http

LARGEST_DOCUMENT = 1 << 28  # for `fetch`, which holds it in memory
BLOCK_BYTES = 1 << 20
MOST_COPIES = 6  # of a file that arrives with a wrong checksum

OnBytes = Callable[[int], None]  # gets the bytes so far


class Checksum(NamedTuple):
    algorithm: str
    value: str

    def matches(self, path: Path) -> bool:
        return path.is_file() and files.digest(path, self.algorithm) == self.value


def partial_download(path: Path) -> Path:
    return path.with_name(path.name + ".part")


def fetch(url: str) -> bytes:
    _Transfer(url, content := io.BytesIO(), LARGEST_DOCUMENT, lambda _: None).run()
    return content.getvalue()


def copy_to(url: str, path: Path, on_bytes: OnBytes, most_bytes: float = math.inf) -> None:
    """Completes the file at `path`, which may hold the start already."""
    with path.open("ab") as file:
        _Transfer(url, file, most_bytes, on_bytes).run()


def download(
    url: str,
    path: Path,
    checksum: Checksum,
    most_bytes: int,
    on_bytes: OnBytes = lambda total: None,
) -> bool:
    """Leaves the file at `path`, and returns whether it has the checksum.

    A wrong one is fetched again. Only the same wrong bytes twice running count as the server's own.
    """
    if checksum.matches(path):
        return True
    path.parent.mkdir(parents=True, exist_ok=True)
    part = partial_download(path)
    previous = None
    for _ in range(MOST_COPIES):
        copy_to(url, part, on_bytes, most_bytes)
        found = files.digest(part, checksum.algorithm)
        if found in (checksum.value, previous):
            files.commit(part, path)
            return found == checksum.value
        previous = found
        part.unlink()
    raise RunError(f"{url} arrived damaged each time. Try again later.")


class _Transfer:
    """Appends the rest of a URL's content to a file, and goes on where a connection breaks."""

    def __init__(self, url: str, file: IO[bytes], most_bytes: float, on_bytes: OnBytes) -> None:
        connections.check_unambiguous(url)
        self._url = url
        self._file = file
        self._most_bytes = most_bytes
        self._on_bytes = on_bytes
        self._version: dict[str, str] = {}  # makes a server start over if its file has changed

    def run(self) -> None:
        """urllib3 repeats a request that fails. Here its rule covers a body that breaks off too."""
        retry = connections.RETRY
        furthest = self._file.tell()
        while True:
            try:
                return self._over_http() if is_http(self._url) else self._from_store()
            except (OSError, HTTPError) as error:
                if getattr(error, "errno", None):  # the local disk's; a store's comes without one
                    raise
                if self._file.tell() > furthest:
                    retry, furthest = connections.RETRY, self._file.tell()
                try:
                    retry = retry.increment("GET", error=ProtocolError(error))
                except MaxRetryError:
                    raise RunError(f"{self._url} could not be fetched: {error}.") from None
                retry.sleep()

    def _over_http(self) -> None:
        have = self._file.tell()
        headers = {"Range": f"bytes={have}-", **self._version} if have else {}
        with connections.http_reply(self._url, headers) as reply:
            span = re.fullmatch(
                r"bytes (\d+|\*)(?:-\d+)?/(\d+)", reply.headers.get("Content-Range", "")
            )
            first, total = span.groups() if span else (None, None)
            if reply.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE and total == str(have):
                return
            if reply.status == HTTPStatus.OK:
                self._start_over()
            elif reply.status != HTTPStatus.PARTIAL_CONTENT or first != str(have):
                self._start_over()
                raise OSError("the server did not go on where the transfer had stopped")
            if version := reply.headers.get("ETag") or reply.headers.get("Last-Modified"):
                self._version = {"If-Range": version}
            self._append(reply.read1)
            if total and self._file.tell() < int(total):
                raise OSError("the server sent only a part")

    def _from_store(self) -> None:
        with connections.object_store(self._url) as (store, path), store.open(path, "rb") as source:
            source.seek(self._file.tell())
            self._append(source.read)

    def _append(self, read: Callable[[int], bytes]) -> None:
        while block := read(BLOCK_BYTES):
            self._file.write(block)
            self._on_bytes(self._file.tell())
            if self._file.tell() > self._most_bytes:
                self._start_over()
                raise UserError(
                    f"{self._url} is larger than the {self._most_bytes:,} bytes expected at most."
                )

    def _start_over(self) -> None:
        self._file.seek(0)
        self._file.truncate()
