"""Real ranks that meet on loopback. They fork from one import of torch, which saves seconds."""

import itertools
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from txl_dist.cli import main

TIMEOUT_S = 480  # only for hangs: a cold compiler on a busy machine takes minutes

_context = multiprocessing.get_context("forkserver")
_PRELOADED = ["txl_dist.train.run", "txl_dist.train.engines.fairscale_engine", "pytest"]
if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
    _PRELOADED += [
        "txl_dist.train.engines.deepspeed_engine",
        # What DeepSpeed imports only when an engine starts.
        "deepspeed.runtime.engine",
        "deepspeed.runtime.zero.muon.muon_optimizer",
    ]
else:  # importing DeepSpeed starts CUDA, which does not survive a fork
    _PRELOADED += ["torch._inductor.compile_fx"]
multiprocessing.set_forkserver_preload(_PRELOADED)


# Below the ports that the system hands out, and apart for each of pytest's workers.
_ports = itertools.count(10_000 + 2000 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]))


def free_port():
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", port := next(_ports))):
            return port


@dataclass
class Outcome:
    statuses: list
    out: str
    err: str

    def ok(self, status=0):
        assert set(self.statuses) == {status}, f"{self.statuses}\n{self.err}"
        return self

    def refused(self, *mentions, status=2):
        """Every rank left with `status`, after one message that holds each of `mentions`."""
        self.ok(status)
        messages = [line for line in self.err.splitlines() if line.startswith("error: ")]
        assert len(messages) == 1 and "Traceback" not in self.err, self.err
        for mention in mentions:
            assert str(mention) in messages[0], messages[0]
        return self


def _rank_main(env, folder, target, arguments, patch):
    os.environ.update(env)
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_APPEND), descriptor)
    if patch:
        patch()
    sys.exit(target(*arguments))


class Job:
    """`target(*arguments)` on each rank, after `patch()`, which can plant a fault."""

    def __init__(self, size, target, *arguments, patch=None):
        self._scratch = tempfile.TemporaryDirectory()
        self._folder = Path(self._scratch.name)
        for name in ("out", "err"):
            (self._folder / name).touch()
        meeting = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1"}
        meeting |= {"MASTER_PORT": str(free_port()), "XDG_CACHE_HOME": os.environ["XDG_CACHE_HOME"]}
        self.processes = []
        for rank in map(str, range(size)):
            env = meeting | {"RANK": rank, "LOCAL_RANK": rank}
            process = _context.Process(
                target=_rank_main, args=(env, self._folder, target, arguments, patch), daemon=True
            )
            process.start()
            self.processes.append(process)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()
        self._scratch.cleanup()

    def signal(self, rank, number):
        os.kill(self.processes[rank].pid, number)

    def kill(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()

    def wait(self, ranks=None):
        waited = self.processes if ranks is None else [self.processes[rank] for rank in ranks]
        deadline = time.monotonic() + TIMEOUT_S
        for process in waited:
            process.join(max(deadline - time.monotonic(), 0))
        out, err = ((self._folder / name).read_text() for name in ("out", "err"))
        return Outcome([process.exitcode for process in waited], out, err)


def on_ranks(size, target, *arguments, patch=None):
    with Job(size, target, *arguments, patch=patch) as job:
        return job.wait()


def start_training(size, arguments, patch=None):
    return Job(size, main, ["train", *arguments], patch=patch)


def train(size, arguments, patch=None):
    return on_ranks(size, main, ["train", *arguments], patch=patch)


def command(*words, **options):
    done = subprocess.run(
        list(map(str, words)), capture_output=True, text=True, timeout=TIMEOUT_S, **options
    )
    return Outcome([done.returncode], done.stdout, done.stderr)


def wait_until(condition, what):
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.005)


def steps_logged(folder):
    metrics = folder / "metrics.jsonl"
    return metrics.read_bytes().count(b'"train/loss"') if metrics.exists() else 0


def wait_for_step(folder, step):
    wait_until(lambda: steps_logged(folder) >= step, f"step {step}")


def wait_for_checkpoint(folder):
    wait_until(lambda: any(folder.glob("checkpoints/step-*")), "a checkpoint")
