"""A private three-node Slurm on loopback."""

import os
import re
import socket
import struct
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.ranks import command, free_port, wait_until
from tests.support.samples import ROOT

RESOURCES = "CPUs=2 RealMemory=1000 Gres=gpu:2"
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
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
GresTypes=gpu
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
KillWait=5
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} {resources}
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} {resources}
NodeName=n3 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[3]} {resources}
PartitionName=usual Nodes=n1,n2,n3 Default=YES PriorityTier=1 GraceTime=60
PartitionName=urgent Nodes=n1,n2,n3 PriorityTier=2 PreemptMode=OFF
"""


class Slurm:
    def __init__(self, folder):
        self.folder = folder
        self.nodes = {}
        self.env = os.environ | {"SLURM_CONF": f"{folder}/slurm.conf", "TXL_PYTHON": sys.executable}

    def __call__(self, *words):
        time.sleep(0.1)  # callers poll
        return command(*words, env=self.env, cwd=self.folder).ok().out.strip()

    def submit(self, *arguments, nodes=2, script="txl_large.sh", options=()):
        resources = [f"--nodes={nodes}", "--ntasks-per-node=1", "--cpus-per-task=1", "--gres=none"]
        path = ROOT / "slurm" / script
        return self("sbatch", "--parsable", *resources, *options, path, *arguments)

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
        """Returns once this private cluster has no job, and all nodes are ready."""
        self("scancel", "--user=root")
        for node, daemon in self.nodes.items():
            if daemon.poll() is not None:
                self("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=off")
                self.nodes[node] = self.start("slurmd", "-D", "-c", "-N", node)
        wait_until(lambda: self("sinfo", "--noheader", "--format=%T") == "idle", "all nodes")

    def power_off(self, node):
        """Kills the node's daemon and all that it started, and tells nobody."""
        doomed = [psutil.Process(self.nodes[node].pid)]
        for steps in (self.folder / f"spool-{node}").glob(f"{node}_*"):  # a socket for each
            with socket.socket(socket.AF_UNIX) as step, suppress(OSError):
                step.connect(str(steps))
                (pid,) = struct.unpack(
                    "i", step.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4)
                )
                doomed += [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
        for process in doomed:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.nodes[node].wait()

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
        ports = [free_port() for _ in range(4)]
        (folder / "slurm.conf").write_text(
            CONF.format(host=host, folder=folder, ports=ports, resources=RESOURCES)
        )
        # Slurm wants a device file for each GPU, and opens none.
        (folder / "gres.conf").write_text(
            "".join(f"Name=gpu File=/dev/{n}\n" for n in ("null", "zero"))
        )
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))

        def start(*words):
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            daemon = stack.enter_context(subprocess.Popen(words, env=slurm.env, **quiet))
            stack.callback(daemon.terminate)
            return daemon

        own_files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *own_files)
        wait_until((folder / "munge.socket").exists, "munge")
        start("slurmctld", "-D", "-c")
        slurm.start = start
        slurm.nodes = {node: start("slurmd", "-D", "-N", node) for node in ("n1", "n2", "n3")}
        slurm.clear()
        stack.callback(slurm.clear)
        yield slurm
