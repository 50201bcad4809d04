"""Opens a URL for reading: over HTTP with urllib3, or in an object store with fsspec."""

import logging
import re
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote, urlsplit

import urllib3
from urllib3 import BaseHTTPResponse

from txl_dist.console import log
from txl_dist.errors import RunError, UserError, one_line
from txl_dist.urls import is_ambiguous, public_url, without_credentials

TIMEOUT_S = 60
_NO_CREDENTIALS = (
    " No run stores a password or token. Give the whole URL again, in the command or in the "
    "variable TXL_DATA_URLS."
)


class _AnnouncedRetry(urllib3.Retry):
    def sleep(self, response: BaseHTTPResponse | None = None) -> None:
        if response and (seconds := self.get_retry_after(response)):
            log.info(f"The server is busy, and asks to wait for {seconds:,.0f} s.")
        super().sleep(response)


# It pauses for 15 s in all, or for as long as a Retry-After header says.
RETRY: urllib3.Retry = _AnnouncedRetry(
    total=None, connect=5, read=5, status=5, other=1, redirect=10, backoff_factor=0.5,
    status_forcelist=[408, 429, *range(500, 600)],
)  # fmt: skip


def _drop_credentials(record: logging.LogRecord) -> bool:
    record.msg, record.args = without_credentials(record.getMessage()), ()
    return True


# It logs each try with the URL's query, and a user's program may show that log.
logging.getLogger("urllib3.connectionpool").addFilter(_drop_credentials)


def check_unambiguous(url: str) -> None:
    if is_ambiguous(url):
        raise UserError(
            "The URL has an @ after one of / ? #, so its login cannot be told from its path. In a "
            "password or a token, write / ? # @ as %2F %3F %23 %40."
        )


@contextmanager
def http_reply(url: str, headers: dict[str, str]) -> Iterator[BaseHTTPResponse]:
    """The reply to a GET, with its body unread. A login follows redirects only on its own host."""
    try:
        address, login = _without_login(url)
        # WikiText's host refuses a library's own name.
        headers = headers | urllib3.make_headers(user_agent="txl_dist", basic_auth=login)
        reply = _pool_for(address).request(
            "GET", address, headers=headers, retries=RETRY, timeout=TIMEOUT_S,
            preload_content=False, decode_content=False,
        )  # fmt: skip
    except ValueError:  # its text could quote a credential
        raise UserError(f"{url} is not a valid address.") from None
    except urllib3.exceptions.MaxRetryError as error:
        raise RunError(f"{url} could not be fetched: {error.reason}.") from None
    with reply:
        if reply.status not in (200, 206, 416):  # all of it, a range of it, or no such range
            advice = _NO_CREDENTIALS * (reply.status in (401, 403) and url == public_url(url))
            raise UserError(f"{url} could not be fetched: {reply.status} {reply.reason}.{advice}")
        yield reply


def _without_login(url: str) -> tuple[str, str | None]:
    parts = urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    # urllib3 encodes a login as Latin-1, and servers expect UTF-8.
    return parts._replace(netloc=host).geturl(), unquote(login).encode().decode("latin-1") or None


def _pool_for(url: str) -> urllib3.PoolManager:
    """Through the proxy that `https_proxy` or the like names, as many clusters require."""
    parts = urlsplit(url)
    proxy = urllib.request.getproxies().get(parts.scheme)
    if not proxy or urllib.request.proxy_bypass(parts.netloc):
        return urllib3.PoolManager()
    address, login = _without_login(proxy if "://" in proxy else f"http://{proxy}")
    return urllib3.ProxyManager(address, proxy_headers=urllib3.make_headers(proxy_basic_auth=login))


@contextmanager
def object_store(url: str) -> Iterator[tuple[Any, str]]:
    """An fsspec file system, and the URL's path in it. A fault worth a retry raises `OSError`."""
    import fsspec

    try:
        yield fsspec.url_to_fs(url)
    except UserError:
        raise
    except Exception as error:  # each store raises its own
        reason = one_line(error)
        for secret in set(re.split(r"[:@?&=/]", url)) - set(re.split(r"[:/]", public_url(url))):
            reason = reason.replace(secret, "***") if len(secret) > 3 else reason
        if type(error).__name__ == "NoCredentialsError":
            raise UserError(
                f"{url} needs credentials, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. "
                "For a public bucket, set FSSPEC_S3_ANON=true."
            ) from None
        if isinstance(error, FileNotFoundError):
            raise UserError(f"{url} could not be read: there is no such file ({reason}).") from None
        if isinstance(error, ImportError | ValueError | PermissionError):
            raise UserError(f"{url} could not be read ({reason}).") from None
        raise OSError(reason) from None
