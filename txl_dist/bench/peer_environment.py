"""Installs the peer apart, since it needs older libraries than this project does."""

import site
import subprocess
import sys
import venv
import zlib

from filelock import FileLock

from txl_dist import console, files
from txl_dist.errors import RunError

PEER_VERSION = "4.37.2"  # the last release of transformers whose Transformer-XL runs


def peer_python() -> str:
    """An interpreter with the peer. It borrows all else, torch included, from this one."""
    owner = zlib.crc32(sys.prefix.encode())
    folder = files.cache_folder() / f"transformers-{PEER_VERSION}-{owner:08x}"
    python, ready = str(folder / "bin" / "python"), folder / "ready"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not ready.exists():
            console.say(f"Installing transformers {PEER_VERSION} in {folder}")
            venv.create(folder, clear=True, with_pip=True)
            borrowed = [f"import site; site.addsitedir({p!r})\n" for p in site.getsitepackages()]
            (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text(
                "".join(borrowed)
            )
            command = [python, "-m", "pip", "install", f"transformers=={PEER_VERSION}"]
            installed = subprocess.run(command, capture_output=True, text=True)
            if installed.returncode:
                reason = installed.stderr.strip().rpartition("\n")[2]
                raise RunError(f"pip could not install the peer ({reason}). Try --no-peer.")
            ready.touch()
    return python
