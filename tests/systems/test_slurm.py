"""deploy/slurm/job.sh, as it is shipped, on a real Slurm."""

import os
import random
import re
import signal
import sys
import time
from pathlib import Path

import pytest

from bench.testbed import Cluster, until
from slurm import Slurm
from training_log import Training

JOB = Path(__file__).parents[2] / "deploy/slurm/job.sh"
LAUNCHERS = {
    "torchrun": ["--ntasks-per-node=1", JOB, "torchrun", "--nproc-per-node=1"],
    "srun": ["--ntasks-per-node=2", JOB, sys.executable],
}


@pytest.fixture(scope="module")
def slurm(request, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("slurm")) as cluster:
        yield Slurm(cluster, *getattr(request, "param", ()))


class Job(Training):
    """Each of its faults leads to one more launch."""

    def __init__(self, slurm, launcher, folder, last=None, nodes=2):
        super().__init__(folder, last)
        self.nodes = nodes
        self.slurm, self.launcher = slurm, launcher
        self.submit()

    def submit(self):
        self.id = self.slurm.submit(
            "--time=60", f"--nodes={self.nodes}", *LAUNCHERS[self.launcher], *self.arguments
        )

    def time_limit(self):
        """Slurm looks at the time twice a minute, and warns up to a minute early."""
        restarts = self.slurm.show(self.id, "RestartCnt")
        minutes = int(self.slurm.show(self.id, "TimeUsed").split(":")[0]) + 3
        self.slurm("scontrol", "update", f"JobId={self.id}", f"TimeLimit={minutes}")
        until(lambda: self.slurm.show(self.id, "RestartCnt") != restarts, "the warning", 200)
        self.slurm("scontrol", "update", f"JobId={self.id}", "TimeLimit=60")

    def warning(self):
        self.slurm("scancel", "--batch", "--signal=USR1", self.id)

    def warning_to_the_step(self):
        self.slurm("scancel", "--signal=USR1", self.id)

    def preemption(self):
        self.slurm.submit("--partition=high", "--exclusive", "--wrap=true")

    def requeue(self):
        self.slurm("scontrol", "requeue", self.id)

    def scancel(self):
        self.slurm("scancel", self.id)
        assert self.slurm.await_end(self.id) == "CANCELLED"
        self.submit()

    def scancel_kills_a_long_step(self):
        (self.folder / "hold").touch()
        self.slurm("scancel", self.id)
        assert self.slurm.await_end(self.id) == "CANCELLED"
        (self.folder / "hold").unlink()
        self.submit()

    def kill_first_rank(self):
        os.kill(self.pid(0), signal.SIGKILL)

    def kill_other_rank(self):
        os.kill(self.pid(1), signal.SIGKILL)


def goes_through(slurm, launcher, folder, faults):
    job = Job(slurm, launcher, folder / "broken")
    for number, fault in enumerate(faults, 1):
        job.await_launch(number)
        fault(job)
    job.await_launch(len(faults) + 1)
    job.end_soon()
    unbroken = Job(slurm, launcher, folder / "unbroken", job.last)
    for one in (job, unbroken):
        assert slurm.await_end(one.id) == "COMPLETED", slurm.output(one.id)
    for fault, repeats in zip(faults, job.repeats(), strict=True):
        has_time = fault in (Job.time_limit, Job.warning, Job.warning_to_the_step)
        assert repeats in ((0,) if has_time else (0, 1)), fault.__name__
    assert job.weights() == unbroken.weights()
    # The two have shared their nodes.
    assert not re.search("srun|slurm|tiepoint:|Warning", slurm.output(unbroken.id))


def test_a_short_run(slurm, tmp_path):
    goes_through(slurm, "torchrun", tmp_path, [Job.kill_other_rank, Job.warning, Job.scancel])


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_training_goes_through_every_end_of_a_job(slurm, launcher, tmp_path):
    ends = [Job.time_limit, Job.preemption, Job.scancel, Job.requeue, Job.warning_to_the_step]
    kills = [Job.kill_first_rank, Job.kill_other_rank, Job.scancel_kills_a_long_step]
    goes_through(slurm, launcher, tmp_path, [*ends, *kills])


def test_without_the_wrapper_a_job_is_told_that_it_cannot_be_rescued(slurm, tmp_path):
    script = f"import tiepoint; tiepoint.Checkpointer({str(tmp_path)!r}, rescue=True).close()"
    job = slurm.submit(f'--wrap=srun {sys.executable} -c "{script}"')
    assert slurm.await_end(job) == "COMPLETED"
    assert slurm.output(job).count("start it as `tiepoint run") == 1


@pytest.mark.parametrize(("command", "tries"), [("no-such-program", 1), ("false", 3)])
def test_a_command_that_always_fails_ends_the_job(slurm, command, tries):
    job = slurm.submit("--nodes=1", JOB, command)
    assert slurm.await_end(job) == "FAILED"
    assert slurm.output(job).count("Exited with exit code") == tries


def test_a_task_of_an_array_is_requeued_alone(slurm, tmp_path):
    script = f"cd {tmp_path}; echo >>$SLURM_ARRAY_TASK_ID; "
    script += "case $SLURM_ARRAY_TASK_ID,$SLURM_RESTART_COUNT in 1,*) sleep 5;; 2,) exit 75; esac"
    slurm.submit("--nodes=1", "--array=1-2", JOB, "sh", "-c", script)
    until(lambda: not slurm("squeue", "-h"), "the array")
    assert [(tmp_path / task).read_text() for task in "12"] == ["\n", "\n\n"]


@pytest.mark.parametrize("slurm", [("linuxproc",)], indirect=True)
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_signals_may_go_to_every_process(slurm, launcher, tmp_path):
    goes_through(slurm, launcher, tmp_path, [Job.warning, Job.scancel, Job.kill_other_rank])


@pytest.mark.parametrize("slurm", [("cgroup", 5)], indirect=True)
def test_whole_nodes_are_lost_at_random(slurm, tmp_path):
    """Four nodes of five train. The first to go has the batch script and the coordinator."""
    chance = random.Random(0)
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/hosts").touch()
    job = Job(slurm, "torchrun", tmp_path / "broken", nodes=4)
    job.await_launch(1)
    for number, moment in enumerate(["a step", "a rescue", "a step", "a rescue"]):
        names = slurm("scontrol", "show", "hostnames", slurm.show(job.id, "NodeList")).split()
        node = next(one for one in slurm.nodes if one.name == names[number])
        time.sleep(chance.random())
        if moment == "a rescue":
            os.kill(job.pid(chance.randrange(4)), signal.SIGKILL)
            time.sleep(chance.random() * 0.1)
        slurm.fail(node)
        job.await_launch(number + 2)
        slurm.repair(node)
    job.end_soon()
    assert slurm.await_end(job.id) == "COMPLETED", slurm.output(job.id)
    unbroken = Job(slurm, "torchrun", tmp_path / "unbroken", job.last, nodes=4)
    assert slurm.await_end(unbroken.id) == "COMPLETED", slurm.output(unbroken.id)
    assert len(job.repeats()) == 4 and set(job.repeats()) <= {0, 1, 2}, job.launches()
    assert job.weights() == unbroken.weights()
