"""The real script on a real Slurm."""

import os
import pty
import shutil
import subprocess
import sys
import time
from contextlib import suppress

import pytest

from tests.support.ranks import steps_logged, train, wait_for_step, wait_until
from tests.support.samples import assert_same_run, logged, tiny_run
from tests.support.slurm import private_slurm
from txl_dist.checkpoint.store import open_model

pytestmark = [
    pytest.mark.slow,
    pytest.mark.slurm,
    pytest.mark.xdist_group("slurm"),
    pytest.mark.skipif(
        not (shutil.which("slurmctld") and shutil.which("munged") and os.geteuid() == 0),
        reason="needs root, and Slurm and munge installed (.ci/run does that)",
    ),
]
ENDLESS = "train.steps=1000000"


@pytest.fixture(scope="module")
def cluster():
    with private_slurm() as cluster:
        yield cluster


@pytest.fixture
def slurm(cluster):
    yield cluster
    cluster.print_logs()  # pytest shows them if the test failed
    cluster.clear()


def test_the_job_survives_its_time_limit_and_preemption(slurm, words, tmp_path):
    folder, config = tmp_path / "a run; $(with) odd 'words'", tmp_path / "config.yaml"
    config.write_text("checkpoint: {every: 0}")
    job = slurm.submit(config, *tiny_run(words, folder, ENDLESS))

    def expect_requeue(restarts, signal):
        wait_until(lambda: slurm.show(job, "Restarts") == str(restarts), "the requeue")
        assert slurm.wait_while_running(job) == "PENDING"
        step = open_model(folder).training["step"]
        assert step == steps_logged(folder)
        assert f"Stopped at step {step:,} on {signal}" in slurm.output(job)
        return step

    wait_for_step(folder, 3)
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=2")  # so the warning is now due
    first = expect_requeue(1, "SIGUSR1")

    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    slurm.skip_requeue_delay(job)
    wait_for_step(folder, first + 3)
    slurm("sbatch", "--partition=urgent", "--nodes=3", "--exclusive", "--wrap=true")
    second = expect_requeue(2, "SIGTERM")

    config.write_text(f"train: {{stop_at: {second + 3}}}")
    slurm.skip_requeue_delay(job)
    assert slurm.wait_while_running(job) == "COMPLETED"
    assert f"Resuming from step {second:,}" in slurm.output(job)
    train(2, [str(config), *tiny_run(words, tmp_path / "straight", ENDLESS)]).ok()
    assert_same_run(folder, tmp_path / "straight")


@pytest.fixture
def idle_ranks(slurm, tmp_path, monkeypatch):
    """Submits a job whose ranks only sleep, and returns once they do."""
    slow_python = tmp_path / "python"
    slow_python.write_text('#!/bin/sh\ntouch "$0.$SLURM_PROCID"\nexec sleep 600\n')
    slow_python.chmod(0o755)
    monkeypatch.setitem(slurm.env, "TXL_PYTHON", str(slow_python))
    job = slurm.submit()
    wait_until(lambda: len(list(tmp_path.glob("python.*"))) == 2, "both ranks")
    return job


@pytest.mark.parametrize(
    "event",
    [
        ["scancel", "--batch", "--signal=USR1", "--name=txl"],
        ["sbatch", "--partition=urgent", "--nodes=3", "--exclusive", "--wrap=true"],
    ],
    ids=["time limit", "preemption"],
)
def test_a_job_whose_ranks_cannot_listen_yet_is_requeued_too(event, slurm, idle_ranks):
    slurm(*event)
    assert slurm.wait_while_running(idle_ranks) == "PENDING"


def test_scancel_saves_and_does_not_requeue(slurm, words, tmp_path):
    job = slurm.submit("demo", *tiny_run(words, tmp_path, ENDLESS))
    wait_for_step(tmp_path, 3)
    slurm("scancel", job)
    assert slurm.wait_while_running(job) == "CANCELLED"
    assert open_model(tmp_path).training["step"] == steps_logged(tmp_path)


def test_an_error_does_not_requeue(slurm):
    job = slurm.submit("log.every=5")  # the default preset, whose data is not here
    assert slurm.wait_while_running(job) == "FAILED"
    assert slurm.show(job, "ExitCode") == "2:0"
    assert slurm.output(job).count("txl prepare enwik8") == 1


def test_a_job_that_loses_a_node_finishes_on_the_others(slurm, words, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text("checkpoint: {every: 5}")
    folder = tmp_path / "run"
    job = slurm.submit(config, *tiny_run(words, folder, ENDLESS), nodes=3)
    wait_for_step(folder, 12)
    slurm.power_off("n3")
    config.write_text(f"train: {{stop_at: {steps_logged(folder) + 10}}}")
    wait_until(
        lambda: "Trained" in slurm.output(job) or slurm.show(job, "JobState") != "RUNNING",
        "the end",
    )
    output = slurm.output(job)
    assert "lost contact with rank 2 on n3" in output and "Going on with 2 node(s): n1 n2" in output
    assert "3 rank(s)" in output and "2 rank(s)" in output and "Resuming from step" in output
    wait_until(lambda: slurm.show(job, "JobState") != "RUNNING", "the job's end")
    assert (slurm.show(job, "ExitCode"), slurm.show(job, "Restarts")) == ("0:0", "0")
    train(1, [str(config), *tiny_run(words, tmp_path / "straight", ENDLESS)]).ok()
    assert logged(folder) == pytest.approx(logged(tmp_path / "straight"), abs=1e-4)


def test_a_job_with_replicas_loses_a_node_and_goes_on(slurm, words, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text("checkpoint: {every: 5}")
    folder = tmp_path / "run"
    replicas = ["train.replicas=nodes", "train.sync_every=4", "train.sync_delay=2"]
    job = slurm.submit(config, *tiny_run(words, folder, ENDLESS, *replicas), nodes=3)
    wait_for_step(folder, 12)
    slurm.power_off("n3")
    config.write_text(f"train: {{stop_at: {(last := steps_logged(folder) + 10)}}}")
    wait_until(lambda: slurm.show(job, "JobState") not in ("RUNNING", "PENDING"), "the job's end")
    output = slurm.output(job)
    assert "Replicas: 3 of 1" in output and "It had 3 replicas" in output
    assert (slurm.show(job, "ExitCode"), slurm.show(job, "Restarts")) == ("0:0", "0")
    assert list(logged(folder)) == list(range(1, last + 1)) and open_model(folder).replicas == 2


@pytest.mark.parametrize(("status", "starts"), [("1", 3), ("$((3 * TXL_MARK_FINAL_ERRORS))", 1)])
def test_a_failure_is_retried_a_few_times_unless_it_is_final(
    status, starts, slurm, tmp_path, monkeypatch
):
    python = tmp_path / "python"
    python.write_text(
        f'#!/bin/sh\necho "started $OWN $MASTER_ADDR $TXL_SHARD_CACHE"\nexit {status}\n'
    )
    python.chmod(0o755)
    settings = {"TXL_PYTHON": str(python), "TXL_MAX_RESTARTS": "2", "TMPDIR": str(tmp_path)}
    settings["TXL_SRUN_ARGS"] = "--label --export=ALL,OWN=*"
    monkeypatch.setattr(slurm, "env", slurm.env | settings)
    job = slurm.submit()
    assert slurm.wait_while_running(job) == "FAILED" and slurm.show(job, "ExitCode") == "1:0"
    assert slurm.output(job).count(f"1: started * 127.0.0.1 {tmp_path}/txl_dist-0") == starts


def test_the_check_script(slurm, words, tmp_path):
    job = slurm.submit("demo", *tiny_run(words, tmp_path), script="check.sh")
    assert slurm.wait_while_running(job) == "COMPLETED"
    assert "All checks passed on 2 rank(s)" in slurm.output(job)


@pytest.fixture
def site_file(slurm, tmp_path):
    """A `txl_site.sh` whose ranks print what they were given, and wait while `hold` exists."""
    python = tmp_path / "python"
    python.write_text(
        '#!/bin/sh\necho "got $MODULE $MASTER_ADDR $SLURM_GPUS_ON_NODE GPUs $*"\n'
        f"while [ -e {tmp_path}/hold ]; do sleep 0.1; done\n"
    )
    python.chmod(0o755)
    path = slurm.folder / "txl_site.sh"
    path.write_text(f'export MODULE=loaded"$UNSET"\nTXL_PYTHON={python}\n')
    (tmp_path / "hold").touch()
    yield
    path.unlink()


@pytest.mark.parametrize(
    ("script", "options"),
    [
        ("txl_large.sh", "--account=lab --gpus-per-node=2 --mem-per-gpu=200 --export=NONE"),
        ("txl_large.sh", "--gres=gpu:2 --mem-per-cpu=200"),
        ("txl_large.sh", "--gpus=4 --mem=0"),
        ("check.sh", "--gpus-per-task=1 --mem-per-gpu=200 --export=NONE"),
    ],
)
def test_a_sites_ordinary_options(script, options, slurm, site_file, tmp_path):
    job = slurm.submit(script=script, options=["--ntasks-per-node=2", *options.split()])
    if script == "txl_large.sh":
        wait_until(lambda: "watch" in slurm("squeue", "--steps", "--format=%j"), "the watcher")
    (tmp_path / "hold").unlink()
    assert slurm.wait_while_running(job) == "COMPLETED"
    name = "check" if script == "check.sh" else "train"
    assert (
        slurm.output(job).count(f"got loaded 127.0.0.1 2 GPUs -m txl_dist {name} enwik8_24l") == 4
    )


def test_each_task_of_an_array_has_its_own_run_and_is_requeued_alone(slurm, site_file):
    array = slurm.submit("run.dir=runs/seed%a", "run.seed=%a", nodes=1, options=["--array=1-2"])
    first, last = f"{array}_1", f"{array}_2"  # the last one has the array's own id

    def has_started(task):
        with suppress(FileNotFoundError):
            return f"run.dir=runs/seed{task[-1]} run.seed={task[-1]}" in slurm.output(task)

    wait_until(lambda: has_started(first) and has_started(last), "both tasks")
    slurm("scancel", "--batch", "--signal=USR1", last)
    assert slurm.wait_while_running(last) == "PENDING"
    assert (slurm.show(first, "JobState"), slurm.show(first, "Restarts")) == ("RUNNING", "0")


def test_an_interactive_shell_runs_alone_and_can_start_a_step(slurm):
    report = f"{sys.executable} -c 'from txl_dist.cluster.rank_info import *; "
    report += 'print("world", get_rank_info().world_size)\''
    terminal, other_end = pty.openpty()
    words = ["srun", "--nodes=1", "--ntasks=2", "--pty", "bash", "--norc"]
    with subprocess.Popen(words, stdin=other_end, stdout=other_end, env=slurm.env):
        os.close(other_end)
        shown = b""
        while b"bash-" not in shown:  # the prompt
            shown += os.read(terminal, 4096)
        os.write(terminal, f"{report}; srun --overlap {report}; exit\n".encode())
        with suppress(OSError), os.fdopen(terminal, "rb", buffering=0) as output:  # EIO is its end
            while more := output.read(4096):
                shown += more
    assert (shown.count(b"world 1"), shown.count(b"world 2")) == (1, 2)


# Last, since Slurm may leave the revived node unused for 100 s.
def test_a_job_that_loses_the_node_of_its_script_is_requeued(slurm, idle_ranks):
    wait_until(lambda: "watch" in slurm("squeue", "--steps", "--format=%j"), "the watcher")
    time.sleep(1)  # for its task to start
    host = slurm.show(idle_ranks, "BatchHost")
    slurm.power_off(host)
    slurm("scontrol", "update", f"NodeName={host}", "State=DOWN", "Reason=silent")
    wait_until(lambda: slurm.show(idle_ranks, "Restarts") == "1", "the requeue")
