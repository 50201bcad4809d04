"""Keeps a job out of a folder that is another job's, or not a run's at all."""

import errno
import fcntl
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from txl_dist.console import log
from txl_dist.errors import UserError
from txl_dist.files import MANIFEST

GRACE_S = 3.0  # for a job that is just now dying


@contextmanager
def lock_run_dir(folder: Path) -> Iterator[str]:
    """Holds a lock that the system frees when this process ends, however it ends.

    Yields the owner's description, which it also writes to the lock file.
    """
    _refuse_if_foreign(folder)
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
    try:
        _lock(descriptor, folder)
        owner = f"process {os.getpid()} on {socket.gethostname()}"
        os.ftruncate(descriptor, 0)
        os.write(descriptor, owner.encode())
        os.fsync(descriptor)
        yield owner
    finally:
        os.close(descriptor)


def is_locked_by(folder: Path, owner: str) -> bool:
    lock = folder / ".lock"
    return lock.is_file() and lock.read_text() == owner


def _refuse_if_foreign(folder: Path) -> None:
    """A run overwrites and truncates these files, so they must be a run's own."""
    is_a_run = (folder / ".lock").exists() or (folder / "checkpoints").exists()
    for name in (MANIFEST, *(() if is_a_run else ("config.yaml", "metrics.jsonl", "tensorboard"))):
        if (folder / name).exists():
            raise UserError(
                f"{folder} is not a run folder, and has a {name}. Choose another run.dir."
            )


def _lock(descriptor: int, folder: Path) -> None:
    deadline = time.monotonic() + GRACE_S
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            if time.monotonic() > deadline:
                owner = os.pread(descriptor, 200, 0).decode(errors="replace")
                raise UserError(
                    f"{folder} is in use by another job ({owner}). "
                    "Stop that job, or choose another run.dir."
                ) from None
            time.sleep(0.1)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            log.warning(f"{folder} is on a file system without locks: start only one job there.")
            return
