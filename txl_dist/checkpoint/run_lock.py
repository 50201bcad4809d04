"""Keeps a job out of a folder that is another job's.

The lock is an `fcntl` one, since GPFS keeps `flock` within a node. Lustre can be mounted to keep
both kinds so, or to have none. The owner therefore also touches the file every second.
"""

import errno
import fcntl
import os
import re
import socket
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from txl_dist.errors import UserError

LOCK_FILE = ".lock"
GRACE_S = 3.0  # for a job that is just now dying
SECONDS_BETWEEN_TOUCHES = 1.0
SECONDS_WATCHED = 5.0  # for a touch by an owner on another host
LONG_DEAD_S = 600.0  # more than the hosts' clocks differ by
_WHOLE_FILE = struct.pack("hhqqi", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)  # a `struct flock`


@contextmanager
def lock_run_dir(folder: Path) -> Iterator[str]:
    """Holds a lock that the system frees when this process ends, however it ends.

    Yields the owner's description, which it also writes to the lock file.
    """
    folder.mkdir(parents=True, exist_ok=True)
    host = socket.gethostname()
    with os.fdopen(os.open(folder / LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o666), "r+b", 0) as file:
        has_locks = _lock(file.fileno(), folder)
        earlier = _owner(folder)
        may_be_alive = earlier and not (has_locks and earlier.endswith(f" on {host}"))
        if may_be_alive and _is_being_touched(folder / LOCK_FILE):
            raise _in_use(folder)
        owner = f"process {os.getpid()} on {host}"
        file.truncate(0)
        file.write(owner.encode())
        os.fsync(file.fileno())
        released = threading.Event()
        toucher = threading.Thread(target=_touch, args=(file.fileno(), released), daemon=True)
        toucher.start()
        try:
            yield owner
        finally:
            released.set()
            toucher.join()
            with suppress(OSError):
                file.truncate(0)


def is_in_use(folder: Path) -> bool:
    """Whether a job is running there. It takes no lock, so it cannot disturb one that starts."""
    lock = folder / LOCK_FILE
    if not (lock.is_file() and (owner := _owner(folder))):
        return False
    with lock.open("rb") as file, suppress(OSError):
        found = fcntl.fcntl(file, fcntl.F_OFD_GETLK, _WHOLE_FILE)
        if found[:2] != struct.pack("h", fcntl.F_UNLCK):
            return True
        if owner.endswith(f" on {socket.gethostname()}"):
            return False
    return _is_being_touched(lock)


def is_locked_by(folder: Path, owner: str) -> bool:
    return (folder / LOCK_FILE).is_file() and _owner(folder) == owner


def try_lock(descriptor: int) -> None:
    """Raises `BlockingIOError` if it is taken. Unlike `lockf`'s, it outlasts other opens."""
    fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _WHOLE_FILE)


def _owner(folder: Path) -> str:
    return (folder / LOCK_FILE).read_text(errors="replace")


def is_our_lock(folder: Path) -> bool:
    """Whether the lock file is as this module leaves it, and not another tool's."""
    return (folder / LOCK_FILE).is_file() and bool(
        re.fullmatch(r"(process \d+ on .*)?", _owner(folder))
    )


def _lock(descriptor: int, folder: Path) -> bool:
    """Takes the lock. Returns false if the file system has none."""
    deadline = time.monotonic() + GRACE_S
    while True:
        try:
            try_lock(descriptor)
            return True
        except (BlockingIOError, PermissionError):
            if time.monotonic() > deadline:
                raise _in_use(folder) from None
            time.sleep(0.1)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL):
                raise
            return False


def _is_being_touched(path: Path) -> bool:
    def touched_at() -> float:
        with path.open("rb") as file:  # opening it makes NFS ask the server
            return os.fstat(file.fileno()).st_mtime

    first = touched_at()
    deadline = time.monotonic() + (SECONDS_WATCHED if time.time() - first < LONG_DEAD_S else 0)
    while touched_at() == first:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


def _touch(descriptor: int, released: threading.Event) -> None:
    while not released.wait(SECONDS_BETWEEN_TOUCHES):
        with suppress(OSError):
            os.utime(descriptor)


def _in_use(folder: Path) -> UserError:
    return UserError(
        f"{folder} is in use by another job ({_owner(folder)}). "
        "Stop that job, or choose another run.dir."
    )
