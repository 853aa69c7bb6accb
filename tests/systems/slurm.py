"""A Slurm cluster: the controller on h1, and nodes from h2 on."""

import contextlib
import os
import signal
import time
import uuid
from pathlib import Path

from bench.testbed import until

CONFIGURATION = """
ClusterName=test
SlurmctldHost=h1
SlurmUser=root
AuthInfo=socket=/run/munge.sock,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir=/run/slurmd
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
ProctrackType=proctrack/{tracking}
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MessageTimeout=60
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=h[2-{last}] CPUs=32 RealMemory=4000
PartitionName=low Nodes=ALL Default=YES PriorityTier=1 GraceTime=60
PartitionName=high Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""
CGROUPS = "CgroupPlugin=cgroup/v1\nCgroupMountpoint=/run/cgroup\nCgroupAutomount=no\n"


class Slurm:
    def __init__(self, cluster, tracking="cgroup", size=2):
        """With the tracking "cgroup" Slurm signals only a task's first process, and with
        "linuxproc" all of them."""
        self.folder = folder = cluster.folder
        (folder / "slurm.conf").write_text(
            CONFIGURATION.format(folder=folder, tracking=tracking, last=size + 1)
        )
        (folder / "cgroup.conf").write_text(CGROUPS)
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "key").chmod(0o400)
        self.environment = os.environ | {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "GLOO_SOCKET_IFNAME": "eth0",
            "OMP_NUM_THREADS": "1",
        }
        self.controller, *self.nodes = (cluster.add_host() for _ in range(size + 1))
        self._start_munge(self.controller)
        self.controller.service("slurmctld", "slurmctld-wlm", "-D", env=self.environment)
        for node in self.nodes:
            if tracking == "cgroup":
                _give_freezer(node)
            self._boot(node)
        cluster.callback(self._cancel_all)
        idle = f"{size} idle"
        until(lambda: self("sinfo", "-hp", "low", "-o%D %t", check=False) == idle, "the nodes")

    def _start_munge(self, host):
        files = [f"--{kind}=/run/munge.{kind}" for kind in ("pid-file", "seed-file")]
        key = f"--key-file={self.folder}/key"
        host.run("rm", "-f", "/run/munge.sock")
        host.service("munged", "munged", "-F", "-f", key, "--socket=/run/munge.sock", *files)
        host.run("sh", "-c", "until [ -S /run/munge.sock ]; do sleep 0.1; done")

    def _boot(self, node):
        self._start_munge(node)
        node.service(
            "slurmd", "slurmd-wlm", "-Dc", "-d/usr/sbin/slurmstepd-wlm", env=self.environment
        )

    def fail(self, node):
        """All its processes end at once. It is then set down, as after SlurmdTimeout."""
        pids = [int(path.name) for path in Path("/proc").glob("[0-9]*")]
        holder = int(node.namespaces.parent.name)
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in pids:
                with contextlib.suppress(OSError):
                    if pid != holder and node.has(pid):
                        os.kill(pid, number)
        self("scontrol", "update", f"NodeName={node.name}", "State=DOWN", "Reason=lost")

    def repair(self, node):
        self._boot(node)
        self("scontrol", "update", f"NodeName={node.name}", "State=RESUME", check=False)

    def __call__(self, *command, **options):
        return self.controller.run(*command, env=self.environment, **options).strip()

    def submit(self, *words):
        return self("sbatch", "--parsable", "--nodes=2", f"--output={self.folder}/%j.out", *words)

    def show(self, job, field):
        return self("squeue", "-h", "--states=all", "-j", job, f"--Format={field}")

    def await_end(self, job):
        """Returns the job's last state."""
        ends = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")
        until(lambda: time.sleep(0.5) or self.show(job, "State") in ends, f"job {job}", 300)
        return self.show(job, "State")

    def output(self, job):
        return (self.folder / f"{job}.out").read_text()

    def _cancel_all(self):
        self("scancel", "--user=root")
        until(lambda: not self("squeue", "-h"), "the jobs to end")


def _give_freezer(node):
    """The node gets a cgroup of its own for a root, below that of this process."""
    groups = dict(line.split(":")[1:] for line in Path("/proc/self/cgroup").read_text().split())
    own = Path(f"/sys/fs/cgroup/freezer{groups['freezer']}/tiepoint-{uuid.uuid4().hex}")
    own.mkdir()
    node.cluster.callback(_remove_cgroup, own)
    node.run("mount", "--mkdir", "--bind", own, "/run/cgroup/freezer")


def _remove_cgroup(root):
    for folder, _, _ in os.walk(root, topdown=False):
        os.rmdir(folder)
