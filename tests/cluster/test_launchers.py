"""Each real launcher gives the same run."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest

from tests.support.ranks import (
    command,
    free_port,
    on_ranks,
    train,
    wait_for_step,
    wait_until,
)
from tests.support.samples import ROOT, TINY, assert_same_run, logged, tiny_run
from txl_dist.checkpoint.store import open_model
from txl_dist.cluster.group import join
from txl_dist.cluster.rank_info import RankInfo, discover, get_rank_info
from txl_dist.errors import UserError

SCRIPT = ROOT / "launch" / "train.py"


@pytest.fixture(scope="module")
def expected(words, tmp_path_factory):
    folder = tmp_path_factory.mktemp("expected")
    train(2, tiny_run(words, folder)).ok()
    return folder


def deepspeed(*options):
    return ["deepspeed", f"--master_port={free_port()}", *options]


@pytest.mark.skipif(not shutil.which("mpiexec"), reason="the test-mpi extra has an mpiexec")
def test_two_ranks_under_mpi(expected, words, tmp_path):
    outcome = command("mpiexec", "-n", 2, sys.executable, SCRIPT, *tiny_run(words, tmp_path)).ok()
    assert "2 rank(s)" in outcome.err and outcome.out.count("Trained 12 of 12") == 1
    assert_same_run(tmp_path, expected)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("mpirun.openmpi"), reason="needs Debian's openmpi-bin")
def test_open_mpi_passes_on_usr1_and_resumes_the_same_run(words, tmp_path):
    launch = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-n", "2"]
    launch += ["--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"]
    (library,) = Path("/usr/lib").glob("*/libmpi.so.40")  # in place of the mpich wheel's
    env = os.environ | {"MPI4PY_LIBMPI": str(library)}
    folder, endless = tmp_path / "run", ["train.steps=1000000", "checkpoint.every=0"]
    launch += [sys.executable, SCRIPT, *tiny_run(words, folder, *endless)]
    with subprocess.Popen(launch, env=env) as launcher:
        try:
            wait_for_step(folder, 3)
        finally:
            launcher.send_signal(signal.SIGUSR1)
    assert launcher.returncode == 75
    stop = f"train.stop_at={open_model(folder).training['step'] + 3}"
    assert "2 rank(s)" in command(*launch, stop, env=env).ok().err
    train(2, tiny_run(words, tmp_path / "straight", *endless, stop)).ok()
    assert_same_run(folder, tmp_path / "straight")


@pytest.mark.slow
def test_torchrun_restarts_a_killed_rank_and_the_run_is_the_same(txl, words):
    settings = [f"{key}={value}" for key, value in TINY.items()]
    options = ["--kills", 1, "--kill-every", 3, "--json", f"data.path={words}"]
    row = json.loads(txl("bench", "goodput", *options, *settings).ok().out)
    assert row["same_losses"] and row["kills"] == 1 and row["steps"] > 2
    assert 0 < row["restarting_s"] < row["disturbed_s"]
    assert row["goodput"] == pytest.approx(row["undisturbed_s"] / row["disturbed_s"])


def test_plain_python(expected, words, tmp_path):
    command(sys.executable, SCRIPT, *tiny_run(words, tmp_path)).ok()
    assert logged(tmp_path) == pytest.approx(logged(expected), abs=1e-4)


def test_a_mistake_under_the_deepspeed_launcher():
    command(*deepspeed("--num_gpus=2"), SCRIPT, "dmeo").refused("Did you mean 'demo'")


@pytest.mark.slow
def test_deepspeeds_ranks_save_the_same_run_when_their_launcher_is_killed(words, tmp_path):
    folder, hostfile = tmp_path / "run", tmp_path / "hostfile"
    hostfile.write_text("localhost slots=2\n")
    launch = deepspeed("--hostfile", hostfile, "--master_addr=127.0.0.1", "--no_ssh_check")
    endless = ["train.steps=1000000", "checkpoint.every=0"]
    with subprocess.Popen([*launch, SCRIPT, *tiny_run(words, folder, *endless)]) as launcher:
        try:
            wait_for_step(folder, 3)
        finally:
            orphans = psutil.Process(launcher.pid).children(recursive=True)
            launcher.kill()

    def running():
        for process in orphans:
            with suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_ZOMBIE:
                    yield process

    try:
        wait_until(lambda: not any(running()), "the ranks to leave")
    finally:
        for process in running():
            process.kill()
    step = open_model(folder).training["step"]
    train(2, tiny_run(words, tmp_path / "straight", *endless, f"train.stop_at={step}")).ok()
    assert_same_run(folder, tmp_path / "straight")


def give_rank_1_a_gpu_that_torch_cannot_use(variable):
    if os.environ["RANK"] == "1":
        os.environ |= {variable: "99", "CUDA_VISIBLE_DEVICES": "99"}


@pytest.mark.parametrize("variable", ["SLURM_STEP_GPUS", "SLURM_JOB_GPUS"])
def test_a_job_that_holds_gpus_does_not_train_on_cpus(variable, words, tmp_path):
    patch = partial(give_rank_1_a_gpu_that_torch_cannot_use, variable)
    train(2, tiny_run(words, tmp_path), patch).refused("driver")


def print_tritons_cache():
    from triton import knobs

    for inherited in ("TRITON_CACHE_DIR", "TRITON_HOME"):
        os.environ.pop(inherited, None)
    socket.gethostname = lambda: f"node-{os.environ['RANK']}"
    with join(get_rank_info()):
        os.write(1, f"{knobs.cache.dir}\n".encode())


def test_hosts_compile_kernels_apart():
    assert len(set(on_ranks(2, print_tritons_cache).ok().out.splitlines())) == 2


def test_a_batch_script_without_srun_is_one_process():
    assert discover({"SLURM_NTASKS": "32", "SLURM_PROCID": "0", "SLURM_JOB_ID": "7"}) == RankInfo()


def test_the_innermost_launcher_decides():
    srun = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3", "SLURM_LOCALID": "3", "PMI_SIZE": "4"}
    srun |= {"SLURM_STEP_NUM_NODES": "1", "SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0"}
    torchrun = {"RANK": "9", "WORLD_SIZE": "16", "MASTER_ADDR": "first", "MASTER_PORT": "5"}
    assert discover(srun) == RankInfo("srun", 3, 4, 3, "127.0.0.1", 20112)
    assert discover(srun | torchrun) == RankInfo("env", 9, 16, 0, "first", 5)


def test_an_incomplete_environment_is_explained():
    with pytest.raises(UserError, match="MASTER_ADDR"):
        discover({"RANK": "0", "WORLD_SIZE": "2"})


def test_a_run_leaves_no_frozen_objects(words, tmp_path):
    """Triton 3.9 would report them as leaked."""
    script = (
        "import atexit, gc, sys; from txl_dist.cli import main; "
        "atexit.register(lambda: print('frozen:', gc.get_freeze_count())); main(sys.argv[1:])"
    )
    arguments = tiny_run(words, tmp_path, "--dry-run")
    assert "frozen: 0" in command(sys.executable, "-c", script, "train", *arguments).ok().out
