"""Takes whole hosts from jobs, keeper and all, and checks what each next job resumes from.

usage: unshare --map-root-user --net python host_chaos.py FOLDER ROUNDS SEED folder|daemon|apart

A host is a network namespace. With "apart" it has a boot id of its own too, so that the leases of
its dead processes seem alive to the others. Every rank is forked from this process, which never
connects to anything, and the keepers become its children too.
"""

import collections
import contextlib
import ctypes
import itertools
import mmap
import os
import random
import signal
import sys
import threading
import time
import traceback
import uuid
import warnings
from pathlib import Path

import numpy as np

import tiepoint
from bench.network import PORT, Network
from tiepoint._core.model import Model

HOSTS, ROWS, COLUMNS, STEP_SECONDS = 8, 840, 1500, 0.1
# What each rank tells this process. From TAKEN on, there is a place for each of its job's steps.
PHASE, RESUMED, IN_MEMORY, FINISHED, SAVED, SAVING, LAGGED, TAKEN = range(8)
# What such a place holds.
SKIPPED, ALONE, BESIDE_SAVE, SAVE = range(4)
# The step of a job at which it waits for the earlier job's rescue. Until then it has one buffer.
SETTLED_AT = 3
STARTING, WAITING, LOADING, TRAINING, COPYING = range(5)
MOMENTS = ["a step", "a copy", "the parity", "a save", "a rescue", "a load", "two of a group"]
PR_SET_CHILD_SUBREAPER = 36
BASE = np.arange(ROWS * COLUMNS).reshape(ROWS, COLUMNS)


def own_values(step, rank):
    """Too large to go with the plain values."""
    return np.full(9000, step * 100 + rank)


class Told(tiepoint.Checkpointer):
    def load(self, info, **state):
        self.told[PHASE], self.told[IN_MEMORY] = LOADING, info.in_memory
        self.loaded = super().load(info, **state)
        return self.loaded

    def snapshot(self, name, **state):
        self.told[PHASE] = COPYING
        kind = BESIDE_SAVE if self.told[SAVING] > self.told[SAVED] else ALONE
        with self.watching_for_lag():
            is_taken = super().snapshot(name, **state)
        self.note(state["step"], kind if is_taken else SKIPPED)

    def save_async(self, name, **state):
        step = self.told[SAVING] = state["step"]
        with self.watching_for_lag():
            saved = super().save_async(name, **state)
        saved.add_done_callback(lambda _: saved.exception() or self.told.put(SAVED, step))
        self.note(step, SAVE)

    @contextlib.contextmanager
    def watching_for_lag(self):
        """Without parity, a call waits a second at most for the last snapshot to be protected."""
        (timer := threading.Timer(0.9, self.told.put, (LAGGED, 1))).start()
        yield
        timer.cancel()

    def note(self, step, kind):
        self.told[TAKEN + step - self.told[RESUMED]] = kind
        self.told[FINISHED], self.told[PHASE] = step, TRAINING


def train(job, rank):
    told, size = job.told[rank], len(job.told)
    box = [slice(None), slice(None)]
    if job.layout != "replicas":
        axis = job.layout == "columns"
        box[axis] = slice(BASE.shape[axis] * rank // size, BASE.shape[axis] * (rank + 1) // size)
    base, offset = BASE[tuple(box)], [one.start or 0 for one in box]
    local = np.zeros_like(base)
    model = Model({"w": tiepoint.Shard(local, BASE.shape, offset)})
    model.replicas = {"w"} if job.layout == "replicas" else set()
    own = tiepoint.PerRank(own_values(0, rank), on_resize="keep")
    extra = {"step": 0, "own": own}
    with Told(job.target, rank=rank, world_size=size, **job.options) as ckpt:
        ckpt.told, ckpt.loaded, told[PHASE] = told, None, WAITING
        while not job.may_go[0]:
            time.sleep(0.001)
        for step in ckpt.steps(10**9, model, extra=extra):
            if told[RESUMED] < 0:
                assert extra["step"] == step - 1 and (step == 1 or (local == base + step - 1).all())
                if ckpt.loaded and ckpt.loaded.info.world_size == size:
                    assert (own.value == own_values(step - 1, rank)).all()
                told[FINISHED] = told[RESUMED] = step - 1
            if step == told[RESUMED] + SETTLED_AT:
                ckpt.latest()
            np.add(base, step, out=local)
            extra["step"], own.value = step, own_values(step, rank)
            time.sleep(STEP_SECONDS)
            # In place of training's own collectives.
            while job.told[:, FINISHED].min() < step - 1:
                time.sleep(0.002)


def processes():
    """The living children of this process, each with its name and its host's namespace."""
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            pid, name, state, parent = path.read_text().split()[:4]
            if parent == str(os.getpid()) and state != "Z":
                yield int(pid), name, os.readlink(path.with_name("ns") / "net")


def signal_all(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def until(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, what
        time.sleep(0.001)


class Job:
    ports = itertools.count(20000)

    def __init__(self, target, hosts, chance):
        self.target, self.hosts = target, hosts
        places = [host for host in hosts for _ in range(chance.choice([1, 1, 2]))]
        self.layout = chance.choice(["rows", "rows", "columns", "replicas"])
        self.options = {
            "rescue": True if self.layout == "replicas" and chance.random() < 0.7 else "hosts",
            "job_id": uuid.uuid4().hex,
            "save_every": 13,
            "keep_last": 2,
            "timeout": 60,
        }
        if "://" not in target:
            self.options["coordinator"] = f"{hosts[0].address}:{next(self.ports)}"
        self.told = np.frombuffer(mmap.mmap(-1, len(places) << 16), np.int64)
        self.told = self.told.reshape(len(places), -1)
        self.told[:, RESUMED], self.may_go = -1, mmap.mmap(-1, 1)
        self.ranks = [self.fork(rank, host) for rank, host in enumerate(places)]
        self.watch(lambda: self.told[:, PHASE].min() >= WAITING, "the job has not started")

    def fork(self, rank, host):
        if pid := os.fork():
            return pid
        try:
            for kind in ("net", "mnt"):
                with (host.namespaces / kind).open() as namespace:
                    os.setns(namespace.fileno())
            train(self, rank)
        except (tiepoint.AbortedError, tiepoint.UnavailableError, tiepoint.OutcomeUnknownError):
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        os._exit(1)

    def watch(self, condition, what):
        def holds():
            for pid in self.ranks:
                assert not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT), what
            return condition()

        until(holds, what)

    def has_resumed(self):
        return self.told[:, RESUMED].min() >= 0

    def taken(self):
        """From SETTLED_AT on, the steps whose snapshot all ranks have finished, and its kind."""
        kinds, first = self.told[:, TAKEN + SETTLED_AT :], self.told[0, RESUMED] + SETTLED_AT
        return {first + at: kinds[:, at].max() for at in np.flatnonzero(kinds.all(axis=0))}

    def end(self):
        signal_all(self.ranks, signal.SIGKILL)
        for pid in self.ranks:
            assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) in (0, -signal.SIGKILL)
        self.ranks = []

    def bounds(self):
        """The least and the most that the next job may resume from, if a host is lost."""
        told = self.told
        # A snapshot is taken only once the one before it is protected, but beside a save it takes
        # that one's buffer, unless that is the save's own. A save does not wait for parity.
        protected = [
            step
            for (step, kind), (_, following) in itertools.pairwise(self.taken().items())
            if following == ALONE or (kind, following) == (SAVE, BESIDE_SAVE)
        ]
        if self.options["rescue"] is True and told[:, LAGGED].any():
            protected = []
        return max([told[0, RESUMED], *told[:, SAVED], *protected]), told[:, FINISHED].max() + 1


def lose(hosts, is_silent):
    """A silent one closes no connection, as when its power fails."""
    places = {os.readlink(host.namespaces / "net") for host in hosts}
    pids = [pid for pid, name, at in processes() if at in places and name != "(cat)"]
    signal_all(pids, signal.SIGSTOP)
    for host in hosts if is_silent else ():
        host.set_connected(False)
    signal_all(pids, signal.SIGKILL)


def strike(job, moment, chance, start_next):
    """Returns the hosts that are lost, and the next job if that has been started and lives."""
    lost, following = [chance.choice(job.hosts)], None
    is_silent = chance.random() < 0.1 and moment != "two of a group"
    if moment == "a load":
        following = start_next(lost * (chance.random() < 0.5))
    time.sleep(chance.random() * STEP_SECONDS * 2)
    if moment in ("a copy", "the parity"):
        job.watch(lambda: (job.told[:, PHASE] == COPYING).any(), "there is no copy")
        time.sleep(chance.random() * 0.03 * (moment == "the parity"))
    elif moment == "a save":
        before = job.told[:, SAVING].max()
        job.watch(lambda: job.told[:, SAVING].max() > before, "there is no save")
        time.sleep(chance.random() * STEP_SECONDS)
    elif moment == "a rescue":
        signal_all([chance.choice(job.ranks)], signal.SIGKILL)
        time.sleep(chance.random() * 0.15)
    elif moment == "a load":
        job.end()
        following.may_go[0] = 1
        following.watch(lambda: following.told[:, PHASE].max() >= LOADING, "there is no load")
        time.sleep(chance.random() * 0.02)
    elif moment == "two of a group":
        lost = job.hosts[:2] if chance.random() < 0.5 else job.hosts[-2:]
    lose(lost, is_silent)
    time.sleep(chance.random() * 0.02)
    job.end()
    if following is not None and lost[0] in following.hosts:
        following.end()
        following = None
    return lost, following


def main(network, target, writers, rounds, chance):
    hosts, seen = [network.add_host() for _ in range(HOSTS)], collections.Counter()
    for host in hosts if sys.argv[4:] == ["apart"] else ():
        (boot_id := Path(f"{target}-{host.address}")).write_text(str(uuid.uuid4()))
        host.start("mount", "--bind", boot_id, "/proc/sys/kernel/random/boot_id").wait()

    def start_next(without):
        usable = [host for host in hosts if host not in without]
        return Job(target, chance.sample(usable, chance.choice([4, 4, 4, 5, 6])), chance)

    def keepers():
        return [pid for pid, name, _ in processes() if "tiepointd" in name and pid not in daemons]

    daemons = {pid for pid, _, _ in processes()}
    job = start_next([])
    job.may_go[0] = 1
    for number in range(rounds):
        # Then the last job's rescue has ended, and this job has used both of its buffers.
        job.watch(lambda job=job: len(job.taken()) >= 2, "the job takes no snapshots")
        moment = MOMENTS[number % len(MOMENTS)]
        # A rescue this small would mostly be committed before the next job asks for it.
        signal_all(writers if chance.random() < 0.7 else (), signal.SIGSTOP)
        lost, following = strike(job, moment, chance, start_next)
        following = following or start_next(lost)
        following.may_go[0] = 1
        thaw = time.monotonic() + 1
        following.watch(lambda it=following, at=thaw: it.has_resumed() or time.monotonic() > at, "")
        signal_all(writers, signal.SIGCONT)
        following.watch(following.has_resumed, "it has not resumed")
        for host in lost:
            host.set_connected(True)

        (resumed,), (least, most) = set(following.told[:, RESUMED]), job.bounds()
        context = f"round {number}, {moment}: resumed {resumed} after\n{job.told[:, :TAKEN]}"
        if moment == "two of a group":
            commits = job.told[0, RESUMED], job.told[:, SAVED].max(), job.told[:, SAVING].max()
            assert resumed in commits and resumed >= max(commits[:2]), context
        else:
            # A job that was lost in its load may have made a step of its own.
            assert least <= resumed <= most + (moment == "a load") * 2, f"{context} {job.taken()}"
            # Skipped snapshots and a pending save can each make that more than two.
            seen[f"{max(job.told[:, FINISHED].min() - resumed, 0)} behind"] += 1
        seen[moment] += 1
        seen["from memory"] += int(following.told[0, IN_MEMORY])
        seen["on fewer hosts"] += len(following.hosts) < len(job.hosts)
        job = following
    job.end()
    until(lambda: not keepers(), "a keeper is left")
    # Snapshots lie in memory files, which go with the last process that has them.
    left = {name for pid, name, _ in processes() if pid not in daemons}
    assert not left, left
    for pid in daemons:
        links = [os.path.realpath(fd) for fd in Path(f"/proc/{pid}/fd").iterdir()]
        assert "tiepoint-snapshot" not in Path(f"/proc/{pid}/maps").read_text() + "".join(links)
    print(dict(sorted(seen.items())))


warnings.simplefilter("ignore")
os.environ["TIEPOINT_TOKEN"] = "secret"
# With a loopback address there, the ranks would take themselves for one host.
os.environ.pop("MASTER_ADDR", None)
assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
try:
    with Network() as network:
        folder = target = sys.argv[1]
        writers = []
        if sys.argv[4:] == ["daemon"]:
            address = f"{(server := network.add_host()).address}:{PORT}"
            for port, role in enumerate(["--coordinate-only", f"--writer-of={address}"], PORT):
                daemon = server.start(
                    "tiepointd", f"--root={folder}", f"--listen=0.0.0.0:{port}", role
                )
                daemon.stdout.readline()
            target, writers = f"grpc://{address}/run", [daemon.pid]
        main(network, target, writers, int(sys.argv[2]), random.Random(int(sys.argv[3])))
finally:
    signal_all([pid for pid, _, _ in processes()], signal.SIGKILL)
