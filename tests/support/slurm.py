"""A private two-node Slurm on loopback."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.ranks import command, free_port, wait_until
from tests.support.samples import ROOT

CONF = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser=root
SlurmdUser=root
AuthInfo=socket={folder}/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/linear
SlurmdParameters=config_overrides
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmdLogFile={folder}/slurmd-%n.log
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
ReturnToService=2
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=1
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=1
PartitionName=usual Nodes=n1,n2 Default=YES PriorityTier=1 GraceTime=60
PartitionName=urgent Nodes=n1,n2 PriorityTier=2 PreemptMode=OFF
"""


class Slurm:
    def __init__(self, folder):
        self.folder = folder
        self.env = os.environ | {"SLURM_CONF": f"{folder}/slurm.conf", "TXL_PYTHON": sys.executable}

    def __call__(self, *words):
        time.sleep(0.1)  # callers poll
        return command(*words, env=self.env, cwd=self.folder).ok().out.strip()

    def submit(self, *arguments):
        resources = ["--nodes=2", "--ntasks-per-node=1", "--cpus-per-task=1", "--gres=none"]
        return self("sbatch", "--parsable", *resources, ROOT / "slurm/txl_large.sh", *arguments)

    def show(self, job, field):
        return re.search(rf"\b{field}=(\S+)", self("scontrol", "show", "job", job))[1]

    def output(self, job):
        return (self.folder / f"slurm-{job}.out").read_text()

    def skip_requeue_delay(self, job):
        # A launch in the very second in which the requeue revoked the job's credential is refused.
        time.sleep(1.1)
        self("scontrol", "update", f"JobId={job}", "StartTime=now")
        wait_until(lambda: self.show(job, "JobState") != "PENDING", f"job {job} to start again")

    def clear(self):
        """Returns once this private cluster has no job, and both nodes are ready."""
        self("scancel", "--user=root")
        wait_until(lambda: self("sinfo", "--noheader", "--format=%T") == "idle", "both nodes")

    def print_logs(self):
        for log in sorted([*self.folder.glob("*.out"), *self.folder.glob("*.log")]):
            print(f"--- {log.name}", *log.read_text().splitlines()[-30:], sep="\n")

    def wait_while_running(self, job):
        """Returns the job's state once it has ended or is queued again."""

        def settled():
            state = self.show(job, "JobState")
            if state == "PENDING":
                return self.show(job, "Restarts") != "0" and self.show(job, "Reason") == "BeginTime"
            return state not in ("RUNNING", "COMPLETING", "CONFIGURING")

        wait_until(settled, f"job {job}")
        return self.show(job, "JobState")


@contextmanager
def private_slurm():
    with ExitStack() as stack:
        # Not under pytest's folder: a socket's path must be short.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        slurm, host = Slurm(folder), socket.gethostname().partition(".")[0]
        ports = [free_port() for _ in range(3)]
        (folder / "slurm.conf").write_text(CONF.format(host=host, folder=folder, ports=ports))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))

        def start(*words):
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            daemon = stack.enter_context(subprocess.Popen(words, env=slurm.env, **quiet))
            stack.callback(daemon.terminate)

        own_files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *own_files)
        wait_until((folder / "munge.socket").exists, "munge")
        start("slurmctld", "-D", "-c")
        start("slurmd", "-D", "-N", "n1")
        start("slurmd", "-D", "-N", "n2")
        slurm.clear()
        stack.callback(slurm.clear)
        yield slurm
