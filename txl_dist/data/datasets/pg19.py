"""PG-19: one file for each book, in a public bucket. It has no published checksums."""

import base64
import json
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from txl_dist import console
from txl_dist.console import log
from txl_dist.data.datasets.obtain import Copy
from txl_dist.data.download import Checksum, download, fetch
from txl_dist.data.sources.archives import ExpansionLimit, members
from txl_dist.errors import RunError, UserError

HOST = "https://storage.googleapis.com"
BUCKET = "deepmind-gutenberg"
FOLDERS = {"train": "train", "valid": "validation", "test": "test"}
BOOKS = {"train": 28_602, "valid": 50, "test": 100}
WORDS = {"valid": 3_007_061, "test": 6_966_499}  # the benchmark's fixed denominators
_BOOK = re.compile(r"(train|validation|test)/\w+\.txt")


def download_books(folder: Path, mirror: str | None) -> Path:
    host = (mirror or HOST).rstrip("/")
    log.info(f"Fetching {host}/{BUCKET} into {folder}")
    books = [book for book in _listing(host) if _BOOK.fullmatch(book["name"])]

    def get(book: dict[str, Any]) -> None:
        url = f"{host}/{BUCKET}/{book['name']}"
        md5 = base64.b64decode(book["md5Hash"]).hex()
        if not download(url, folder / book["name"], Checksum("md5", md5), int(book["size"])):
            raise RunError(f"{url} does not match the checksum in the bucket's listing.")

    with console.progress("books", len(books)) as bar, ThreadPoolExecutor(16) as pool:
        for _ in pool.map(get, books):
            bar.advance()
    return folder


def _listing(host: str) -> Iterator[dict[str, Any]]:
    query: dict[str, str] = {}
    while True:
        url = f"{host}/storage/v1/b/{BUCKET}/o?{urlencode(query)}"
        try:
            page = json.loads(fetch(url))
        except ValueError:
            raise RunError(f"{url} did not give a listing of books.") from None
        yield from page.get("items", [])
        if "nextPageToken" not in page:
            return
        query = {"pageToken": page["nextPageToken"]}


def find_books(sources: list[Path], scratch: Path) -> Copy:
    for archive in filter(Path.is_file, sources):
        limit = ExpansionLimit(archive)
        for member, stream in members(archive, limit):
            if _BOOK.fullmatch(name := "/".join(member.parts[-2:])):
                (scratch / name).parent.mkdir(exist_ok=True)
                limit.copy(stream, scratch / name)
    copy = Copy({}, [])
    for split, name in FOLDERS.items():
        found = (book for root in (*sources, scratch) for book in root.glob(f"**/{name}/[!.]*.txt"))
        copy.files[split] = books = sorted(found, key=lambda book: book.name)
        if not books:
            raise UserError(f"There is no {name}/*.txt in {', '.join(map(str, sources))}.")
        if len(books) != BOOKS[split]:
            copy.flaws.append(f"it has {len(books):,} {split} books instead of {BOOKS[split]:,}")
    return copy
