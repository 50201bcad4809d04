"""Two hosts in network namespaces of the test's own, joined by one link."""

import json
import os
import shutil
import subprocess
from contextlib import ExitStack

import psutil
import pytest

from tests.support.ranks import TIMEOUT_S, command, steps_logged, train, wait_for_checkpoint
from tests.support.samples import ROOT, assert_same_run, tiny_run
from txl_dist.bench.network import ADDRESSES, two_hosts

pytestmark = pytest.mark.slow


@pytest.fixture
def hosts():
    if os.geteuid() or not shutil.which("tc"):
        pytest.skip("needs root and iproute2, to make network namespaces")
    with two_hosts() as names:
        yield names


def start_on_each(hosts, hostfile, arguments, stack):
    def end(process):
        if process.poll() is None:
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
            process.kill()

    launchers = []
    for node, host in enumerate(hosts):
        words = ["ip", "netns", "exec", host, "env", f"SLURMD_NODENAME={host}"]
        words += ["deepspeed", f"--hostfile={hostfile}", "--no_ssh"]
        words += [f"--node_rank={node}", f"--master_addr={ADDRESSES[0]}"]
        words += [ROOT / "launch/train.py", *arguments]
        launchers.append(subprocess.Popen(words, stderr=subprocess.PIPE, text=True))
        stack.callback(end, launchers[-1])
    return launchers


def test_a_cut_link_ends_both_and_the_restart_is_exact(hosts, words, tmp_path):
    hostfile, folder = tmp_path / "hostfile", tmp_path / "run"
    hostfile.write_text("".join(f"{address} slots=1\n" for address in ADDRESSES))
    settings = ["train.steps=1000000", "checkpoint.every=4"]
    with ExitStack() as stack:
        arguments = tiny_run(words, folder, *settings, "run.timeout_s=10")
        launchers = start_on_each(hosts, hostfile, arguments, stack)
        wait_for_checkpoint(folder)
        command("ip", "-n", hosts[1], "link", "set", "wire", "down").ok()
        for launcher in launchers:
            _, err = launcher.communicate(timeout=15 + 15)
            assert launcher.returncode == 1 and "lost contact" in err

        command("ip", "-n", hosts[1], "link", "set", "wire", "up").ok()
        settings.append(f"train.stop_at={steps_logged(folder) + 5}")
        launchers = start_on_each(hosts, hostfile, tiny_run(words, folder, *settings), stack)
        errors = [launcher.communicate(timeout=TIMEOUT_S)[1] for launcher in launchers]
        assert [launcher.returncode for launcher in launchers] == [0, 0], errors
        assert "Resuming from step" in errors[0]
    train(2, tiny_run(words, tmp_path / "straight", *settings)).ok()
    assert_same_run(folder, tmp_path / "straight")


def test_the_scaling_benchmark_limits_the_link(hosts, tmp_path):
    small = ["model.n_layer=1", "train.batch_size=2", "train.tgt_len=8", "train.sync_every=6"]
    options = ["--mbit=40", "--rounds=1", "--json", "--out", tmp_path / "plot.png", "log.every=4"]
    done = command("txl", "bench", "scaling", *small, *options).ok()
    rows = {(row["mode"], row["mbit_per_s"]): row for row in map(json.loads, done.out.splitlines())}
    assert rows.keys() == {(m, r) for m in ("exact", "replicas", "ddp") for r in (None, 40)}
    # A megabyte of gradients cannot cross that link faster, however fast the machine is.
    assert min(rows[mode, 40]["step_ms"] for mode in ("exact", "ddp")) > 150
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_run_on_a_slow_link_says_so_once(hosts, tmp_path):
    hostfile = tmp_path / "hostfile"
    hostfile.write_text("".join(f"{address} slots=1\n" for address in ADDRESSES))
    for host in hosts:
        limit = ["root", "tbf", "rate", "20mbit", "burst", "64kb", "latency", "400ms"]
        command("tc", "-n", host, "qdisc", "add", "dev", "wire", *limit).ok()
    settings = ["model.n_layer=1", "train.batch_size=2", "train.tgt_len=8", "train.steps=4"]
    settings += ["log.every=1", "eval.every=0", f"run.dir={tmp_path / 'run'}"]
    with ExitStack() as stack:
        launchers = start_on_each(hosts, hostfile, settings, stack)
        err, _ = (launcher.communicate(timeout=TIMEOUT_S)[1] for launcher in launchers)
    assert err.count("is spent communicating") == 1 and "train.replicas=nodes" in err
