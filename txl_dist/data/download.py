"""Fetches files over HTTP or from object stores, with retries, resumption and checksums."""

import base64
import http.client
import re
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple, TypeVar
from urllib.parse import unquote, urlsplit

from txl_dist import files
from txl_dist.errors import RunError, UserError, one_line
from txl_dist.urls import is_ambiguous, is_http, public_url

T = TypeVar("T")

PAUSES_S = (0.5, 1, 2, 4, 8)  # between tries that bring nothing new
TIMEOUT_S = 60
LARGEST_DOCUMENT = 1 << 28  # for `fetch`, which holds it in memory
_NO_CREDENTIALS = (
    " No run stores a password or token. Give the whole URL again, in the command or in the "
    "variable TXL_DATA_URLS."
)


class Checksum(NamedTuple):
    algorithm: str
    value: str

    def matches(self, path: Path) -> bool:
        return path.is_file() and files.digest(path, self.algorithm) == self.value


def partial_download(path: Path) -> Path:
    return path.with_name(path.name + ".part")


def fetch(url: str) -> bytes:
    def attempt() -> bytes:
        if not is_http(url):
            with _open_in_store(url) as file:
                return file.read(LARGEST_DOCUMENT)
        with _open(url) as reply:
            content = reply.read(LARGEST_DOCUMENT)
            if reply.length:
                raise OSError("the reply was cut short, or is far too long")
            return content

    return _retrying(url, attempt, progress=lambda: 0)


def download(
    url: str,
    path: Path,
    checksum: Checksum,
    most_bytes: int,
    on_bytes: Callable[[int], None] = lambda total: None,
) -> bool:
    """Leaves the file at `path`, and returns whether it has the checksum.

    A wrong one is fetched again. Only the same wrong bytes twice running count as the server's own.
    """
    if checksum.matches(path):
        return True
    path.parent.mkdir(parents=True, exist_ok=True)
    part = partial_download(path)
    previous = None
    for _ in range(len(PAUSES_S) + 1):
        part.touch()
        _retrying(
            url, lambda: _continue(url, part, most_bytes, on_bytes), lambda: part.stat().st_size
        )
        found = files.digest(part, checksum.algorithm)
        if found in (checksum.value, previous):
            files.commit(part, path)
            return found == checksum.value
        previous = found
        part.unlink()
    raise RunError(f"{url} arrived damaged each time. Try again later.")


def _continue(url: str, part: Path, most_bytes: int, on_bytes: Callable[[int], None]) -> None:
    have = part.stat().st_size
    if not is_http(url):
        with _open_in_store(url) as source:
            source.seek(have)
            _append(source.read, url, part, "ab", most_bytes, on_bytes)
        return
    try:
        reply = _open(url, {"Range": f"bytes={have}-"} if have else {})
    except urllib.error.HTTPError as error:
        if error.code == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # there is no more
        raise
    with reply:
        # A server that ignores the range starts over.
        mode = "ab" if reply.status == http.HTTPStatus.PARTIAL_CONTENT else "wb"
        _append(reply.read1, url, part, mode, most_bytes, on_bytes)
        if reply.length:
            raise OSError("the reply was cut short")


def _append(
    read: Callable[[int], bytes],
    url: str,
    part: Path,
    mode: str,
    most_bytes: int,
    on_bytes: Callable[[int], None],
) -> None:
    with part.open(mode) as file:
        while block := read(1 << 20):
            file.write(block)
            on_bytes(file.tell())
            if file.tell() > most_bytes:
                part.unlink()
                raise UserError(f"{url} is larger than the {most_bytes:,} bytes expected at most.")


def _open(url: str, headers: dict[str, str] | None = None) -> http.client.HTTPResponse:
    # WikiText's host refuses urllib's own name.
    headers = {"User-Agent": "txl_dist", **(headers or {})}
    try:
        parts = urlsplit(url)
        login, _, host = parts.netloc.rpartition("@")
        request = urllib.request.Request(parts._replace(netloc=host).geturl(), headers=headers)
        if login:
            basic = base64.b64encode(unquote(login).encode()).decode()
            request.add_unredirected_header("Authorization", f"Basic {basic}")
        return urllib.request.urlopen(request, timeout=TIMEOUT_S)
    except (ValueError, http.client.InvalidURL):  # their text could quote a credential
        raise UserError(f"{url} is not a valid address.") from None


@contextmanager
def _open_in_store(url: str) -> Iterator[IO[bytes]]:
    """Opens a URL with fsspec. Faults worth a retry raise `OSError`, and others `UserError`."""
    import fsspec

    try:
        store, path = fsspec.url_to_fs(url)
        with store.open(path, "rb") as file:
            yield file
    except UserError:
        raise
    except Exception as error:  # each store raises its own
        reason = one_line(error)
        for secret in set(re.split(r"[:@?&=/]", url)) - set(re.split(r"[:/]", public_url(url))):
            reason = reason.replace(secret, "***") if len(secret) > 3 else reason
        if isinstance(error, ImportError | ValueError | FileNotFoundError | PermissionError):
            raise UserError(f"{url} could not be read ({reason}).") from None
        raise OSError(reason) from None


def _retrying(url: str, attempt: Callable[[], T], progress: Callable[[], int]) -> T:
    if is_ambiguous(url):
        raise UserError(
            "The URL has an @ after one of / ? #, so its login cannot be told from its path. In a "
            "password or a token, write / ? # @ as %2F %3F %23 %40."
        )
    failures = 0
    furthest = progress()
    while True:
        try:
            return attempt()
        except (OSError, http.client.HTTPException) as error:
            status = getattr(error, "code", 0)
            if 400 <= status < 500 and status not in (408, 429):
                advice = _NO_CREDENTIALS * (status in (401, 403) and url == public_url(url))
                raise UserError(f"{url} could not be fetched: {error}.{advice}") from None
            if progress() > furthest:
                failures = 0
                furthest = progress()
            if failures == len(PAUSES_S):
                reason = getattr(error, "reason", error)
                raise RunError(f"{url} could not be fetched: {reason}.") from None
            time.sleep(PAUSES_S[failures])
            failures += 1
