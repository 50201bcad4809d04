"""Keeps a second job out of a live run folder."""

import errno
import fcntl
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from txl_dist import console
from txl_dist.errors import UserError

GRACE_S = 3.0  # for a job that is just now dying


@contextmanager
def claim(folder: Path) -> Iterator[str]:
    """Holds a lock that the system frees when this process ends, however it ends.

    Yields the holder's description, which it also writes to the lock file.
    """
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
    try:
        _lock(descriptor, folder)
        holder = f"process {os.getpid()} on {socket.gethostname()}"
        os.ftruncate(descriptor, 0)
        os.write(descriptor, holder.encode())
        os.fsync(descriptor)
        yield holder
    finally:
        os.close(descriptor)


def is_claimed_by(folder: Path, holder: str) -> bool:
    lock = folder / ".lock"
    return lock.is_file() and lock.read_text() == holder


def _lock(descriptor: int, folder: Path) -> None:
    deadline = time.monotonic() + GRACE_S
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            if time.monotonic() > deadline:
                holder = os.pread(descriptor, 200, 0).decode(errors="replace")
                raise UserError(
                    f"{folder} is in use by another job ({holder}). "
                    "Stop that job, or choose another run.dir."
                ) from None
            time.sleep(0.1)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            console.warn(f"{folder} is on a file system without locks: start only one job there.")
            return
