"""Reading text, and writing folders atomically: aside, checksummed, synced, then renamed.

Prepared corpora, checkpoints and exported models are such folders. Each holds a
`manifest.json` that names its format and version, and the size and hash of every other file.
"""

import codecs
import hashlib
import io
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO, Any, TypedDict

from txl_dist.errors import DamagedError, UserError, explain_os_error

MANIFEST = "manifest.json"
PARTIAL = ".partial-"
_BOMS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


class FileDigest(TypedDict):
    """A file's size and checksum, as a manifest lists them."""

    bytes: int
    sha256: str


def user_path(path: str | Path) -> Path:
    """The path with `~` expanded. Unlike `Path.expanduser`, it keeps an unknown `~name`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def output_path(path: str | Path) -> Path:
    """A place to write to. A URL is refused, since it would become a folder named `s3:`."""
    if re.match(r"[a-zA-Z][a-zA-Z0-9+.:-]+:/", str(path)):  # a `Path` has lost the second slash
        scheme = str(path).partition(":/")[0]
        raise UserError(
            f"Results cannot be written to a URL ({scheme}://). Name a local or shared folder, "
            "and copy the result from there."
        )
    return user_path(path)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "txl_dist"


def sync(path: str | Path, dir_fd: int | None = None) -> None:
    descriptor = os.open(path, os.O_RDONLY, dir_fd=dir_fd)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def digest(path: Path, algorithm: str = "sha256") -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def json_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> FileDigest:
    """Syncs a finished file, and returns its entry for a manifest."""
    sync(path)
    return {"bytes": path.stat().st_size, "sha256": digest(path)}


def verify_size(path: Path, expected: FileDigest) -> None:
    if not path.is_file():
        raise DamagedError(f"{path} is missing.")
    if (size := path.stat().st_size) != expected["bytes"]:
        raise DamagedError(f"{path} is damaged: it has {size:,} bytes, not {expected['bytes']:,}.")


def verify(path: Path, expected: FileDigest) -> None:
    verify_size(path, expected)
    if digest(path) != expected["sha256"]:
        raise DamagedError(f"{path} is damaged: its checksum differs from the manifest's.")


def partial_name(path: Path) -> Path:
    """A fresh name beside `path` that no reader takes for finished work."""
    return path.with_name(f".{path.name}{PARTIAL}{secrets.token_hex(4)}")


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """A temporary folder on the disk that `path` will be on, since /tmp is often small."""
    folder = partial_name(path.resolve())
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        raise explain_os_error(OSError(error.errno, error.strerror, str(path))) from None
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def commit(partial: Path, path: Path) -> None:
    sync(partial)
    partial.replace(path)
    sync(path.parent)


def replace_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file to fill, which takes the place of `path` only if the block ends well."""
    partial = partial_name(path)
    try:
        with partial.open("wb") as file:
            yield file
        commit(partial, path)
    finally:
        partial.unlink(missing_ok=True)


@dataclass(frozen=True)
class Format:
    """One kind of folder, at the newest version that this release reads and writes."""

    name: str
    version: int
    migrate: Callable[[dict[str, Any], Path], None] | None = None  # completes what `read` finds

    def write(self, folder: Path, content: dict[str, Any]) -> None:
        replace_text(folder / MANIFEST, self.text_of(content))

    def text_of(self, content: dict[str, Any]) -> str:
        manifest = {"format": self.name, "version": self.version, **content}
        manifest["sha256"] = json_digest(manifest)
        return json.dumps(manifest, indent=1) + "\n"

    def read(self, folder: Path) -> dict[str, Any]:
        path = folder / MANIFEST
        try:
            manifest = json.loads(path.read_bytes())
            name = manifest["format"]
            version = manifest["version"]
            checksum = manifest["sha256"]
        except FileNotFoundError:
            raise DamagedError(f"{path} is missing.") from None
        except (ValueError, KeyError, TypeError):
            raise DamagedError(f"{path} is damaged, or is not from txl_dist.") from None
        del manifest["sha256"]
        if checksum != json_digest(manifest):
            raise DamagedError(f"{path} is damaged: it does not match its own checksum.")
        if name != self.name:
            raise UserError(f"{folder} holds a {name}, not a {self.name}.")
        if version > self.version:
            raise UserError(
                f"{folder} has format version {version}, and this release reads up to "
                f"{self.version}. Upgrade txl_dist."
            )
        if any(Path(file).name != file for file in manifest["files"]):
            raise DamagedError(f"{path} lists a file outside its folder.")
        if self.migrate:
            self.migrate(manifest, folder)
        return manifest

    def holds(self, folder: Path) -> bool:
        try:
            return json.loads((folder / MANIFEST).read_bytes())["format"] == self.name
        except (OSError, ValueError, KeyError, TypeError):
            return False

    def check_free(self, out: Path, overwrite: bool) -> bool:
        """Refuses an `out` that must not be replaced. Returns whether something is there."""
        occupied = out.exists() and (not out.is_dir() or any(out.iterdir()))
        if occupied and not self.holds(out):
            raise UserError(f"{out} exists and is not a {self.name}. Choose another --out.")
        if occupied and not overwrite:
            raise UserError(f"{out} already holds a {self.name}. Pass --overwrite to replace it.")
        if occupied:
            own = {MANIFEST, *json.loads((out / MANIFEST).read_bytes()).get("files", ())}
            if other := next((path for path in out.iterdir() if path.name not in own), None):
                raise UserError(f"Replacing {out} would delete {other.name}. Move that first.")
        if out.resolve() == Path.cwd() or out.is_mount():
            raise UserError(f"The result takes the place of {out}, so name a new folder within it.")
        return occupied

    @contextmanager
    def create(self, out: Path, overwrite: bool = False) -> Iterator[Path]:
        """A folder to fill, which becomes `out` only if the block ends well."""
        out = out.resolve()
        self.check_free(out, overwrite)
        with scratch_beside(out) as partial:
            yield partial
            earlier = partial_name(out)
            try:
                if self.check_free(out, overwrite):
                    out.rename(earlier)
                commit(partial, out)
            finally:
                if earlier.exists() and not out.exists():  # interrupted between the two renames
                    earlier.rename(out)
                shutil.rmtree(earlier, ignore_errors=True)


def read_text(path: Path) -> str:
    """A small UTF-8 file, such as a vocabulary."""
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8. Convert it: --encoding does not apply.") from None


def decode(
    blocks: Iterable[bytes], name: str, encoding: str | None = None, lenient: bool = False
) -> Iterator[str]:
    """A user's text, block by block, without a byte-order mark and with `\\n` line ends.

    If `lenient`, NULs stay and bad bytes become lone surrogates, for the caller to deal with.
    """
    encoding = encoding or "utf-8"
    inner = codecs.getincrementaldecoder(encoding)("surrogateescape" if lenient else "strict")
    decoder = io.IncrementalNewlineDecoder(inner, translate=True)
    problem = f"{name} is not {encoding} text"
    fix = "Convert it to UTF-8, or name its --encoding (utf-16, utf-16-le, utf-32, cp1252...)"
    line = 1
    for number, block in enumerate(chain(filter(None, blocks), [b""])):
        if number == 0 and any(block.startswith(m) and _garbles(encoding, m) for m in _BOMS):
            raise UserError(f"{problem}: its byte-order mark says otherwise. {fix}.")
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeError as error:
            line += block.count(b"\n", 0, getattr(error, "start", 0))
            raise UserError(f"{problem}: line {line:,} does not decode. {fix}.") from None
        if "\0" in text and not lenient:  # UTF-16 is often valid UTF-8, but for its NULs
            line += text.count("\n", 0, text.index("\0"))
            raise UserError(f"{problem}: line {line:,} holds a NUL character. {fix}.")
        if text := text if number else text.removeprefix("\ufeff"):
            yield text
        line += text.count("\n")


def _garbles(encoding: str, mark: bytes) -> bool:
    return mark.decode(encoding, "ignore") not in ("", "\ufeff")
