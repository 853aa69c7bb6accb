"""Kills jobs that take a snapshot at every step, and checks what each next job resumes from.

usage: rescue_chaos.py TARGET ROUNDS SEED

Every rank is forked from this process, which itself never connects to anything. The keepers become
its children too, so it knows which they are.
"""

import collections
import ctypes
import mmap
import os
import random
import signal
import socket
import subprocess
import sys
import time
import traceback
import uuid
import warnings
from pathlib import Path

import numpy as np

import tiepoint

ROWS, COLUMNS = 12, 40_000
KEPT = 2
# What each rank tells this process.
RESUMED, FINISHED, SAVING, SAVED, RESCUED, DELIBERATE = range(6)
PR_SET_CHILD_SUBREAPER = 36


def values(step, begin, end):
    return np.arange(begin * COLUMNS, end * COLUMNS).reshape(-1, COLUMNS) + step * 1_000_003


def train(rank, size, told, options):
    begin, end = ROWS * rank // size, ROWS * (rank + 1) // size
    local = np.zeros((end - begin, COLUMNS), np.int64)
    model = {"w": tiepoint.Shard(local, (ROWS, COLUMNS), (begin, 0))}
    with tiepoint.Checkpointer(
        target, rank=rank, world_size=size, keep_last=KEPT, save_every=7, rescue=True, **options
    ) as ckpt:
        step = 0
        if ckpt.latest():
            loaded = ckpt.load("latest", model, extra={"step": None})
            step, told[RESCUED] = loaded.info.step, loaded.info.rescued
            assert loaded.extra["step"] == step and (local == values(step, begin, end)).all()
        told[DELIBERATE] = sum(not info.rescued for info in ckpt.list())
        told[FINISHED] = told[RESUMED] = step
        pending = None
        while True:
            step += 1
            local[:] = values(step, begin, end)
            state = {"model": model, "extra": {"step": step}, "step": step}
            # A save that was lost may have left a step to be done twice.
            name = f"step-{step}-{options['job_id']}"
            if not ckpt.should_save(step):
                ckpt.snapshot(name, **state)
            elif step % 2:
                ckpt.save(name, **state)
                told[SAVED] = step
            else:
                told[SAVING] = step
                pending = ckpt.save_async(name, **state)
            told[FINISHED] = step
            if pending and pending.done():
                told[SAVED], told[SAVING], pending = (
                    max(told[SAVED], pending.result().step),
                    0,
                    None,
                )


class Job:
    def __init__(self, size, keepers, timeout):
        """`keepers` are the addresses of sidecars, which the ranks take in turn."""
        self.told = np.frombuffer(mmap.mmap(-1, size * 64), np.int64).reshape(size, 8)
        self.told[:, RESUMED] = -1
        options = {"job_id": uuid.uuid4().hex[:8], "timeout": timeout}
        if target.startswith("s3://"):
            with socket.create_server(("127.0.0.1", 0)) as probe:
                options["coordinator"] = f"127.0.0.1:{probe.getsockname()[1]}"
        self.ranks = [self.fork(rank, size, keepers, options) for rank in range(size)]

    def fork(self, rank, size, keepers, options):
        if pid := os.fork():
            return pid
        if keepers:
            os.environ["TIEPOINT_KEEPER"] = keepers[rank % len(keepers)]
        try:
            train(rank, size, self.told[rank], options)
        except (tiepoint.AbortedError, tiepoint.UnavailableError, tiepoint.OutcomeUnknownError):
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        os._exit(1)

    def await_start(self):
        deadline = time.monotonic() + 120
        while self.told[:, RESUMED].min() < 0:
            assert time.monotonic() < deadline, "the job has not started"
            for pid in self.ranks:
                assert not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            time.sleep(0.002)
        assert len(set(self.told[:, RESUMED])) == 1
        return int(self.told[0, RESUMED])

    def end(self):
        for pid in self.ranks:
            os.kill(pid, signal.SIGKILL)
        for pid in self.ranks:
            assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) in (0, -signal.SIGKILL)
        self.ranks = []


def children(name):
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            pid, command, state, parent = path.read_text().split()[:4]
        except OSError:
            continue
        if parent == str(os.getpid()) and name in command and state != "Z":
            found.append(int(pid))
    return found


def start_sidecars():
    names = [f"@tiepoint-test-{uuid.uuid4().hex}" for _ in range(2)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return names, [subprocess.Popen(["tiepointd", "--keeper", name], **quiet) for name in names]


def main(rounds, chance):
    seen = collections.Counter()
    before, fault, frozen, hangs, saves, deliberate = None, None, [], False, 0, 0
    for number in range(rounds + 1):
        names, sidecars = start_sidecars() if chance.random() < 0.3 else ([], [])
        older = set(children("tiepointd")) - {one.pid for one in sidecars}
        job = Job(chance.randint(1, 3), names, timeout=4 if frozen else 60)
        resumed = job.await_start()
        if before is not None:
            before.end()
            told = before.told
            finished, saved = int(told[:, FINISHED].min()), int(told[:, SAVED].max())
            least = finished
            if fault or told[:, SAVING].any():
                least = max(saved, int(told[0, RESUMED]))
            context = f"round {number}, after {fault}: resumed {resumed} from\n{told}"
            assert least <= resumed <= told[:, FINISHED].max() + 1, context
            saves += saved > 0
            assert job.told[0, DELIBERATE] >= max(min(saves, KEPT), min(deliberate, KEPT)), context
            deliberate = job.told[0, DELIBERATE]
            seen[fault or ("ranks hang" if hangs else "ranks die")] += 1
            seen["rescued"] += int(job.told[0, RESCUED])
        # Its rescue now comes too late.
        for pid in frozen:
            os.kill(pid, signal.SIGCONT)
        keepers = sorted(set(children("tiepointd")) - older)
        time.sleep(chance.choice([0.005, 0.03, 0.1]) * chance.random() * (5 if frozen else 1))

        fault = chance.choices([None, "a keeper dies", "a keeper freezes"], [40, 5, 1])[0]
        fault, frozen = fault if number < rounds else None, []
        if fault == "a keeper dies":
            os.kill(chance.choice(keepers), signal.SIGKILL)
            time.sleep(0.02 * chance.random())
        elif fault:
            os.kill((frozen := [chance.choice(keepers)])[0], signal.SIGSTOP)
        victims = chance.sample(job.ranks, chance.randint(1, len(job.ranks)))
        hangs = fault is None and chance.random() < 0.3
        for pid in job.ranks:
            if pid in victims:
                os.kill(pid, signal.SIGKILL)
            elif hangs and pid != job.ranks[0]:
                os.kill(pid, signal.SIGSTOP)
        if not hangs:
            time.sleep(0.02 * chance.random())
            job.end()
        for sidecar in sidecars:
            sidecar.terminate()
        before = job
    before.end()
    deadline = time.monotonic() + 90
    while children("tiepointd"):
        assert time.monotonic() < deadline, "a keeper is left"
        time.sleep(0.05)
    print(dict(seen))


target = sys.argv[1]
warnings.simplefilter("ignore")
assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
try:
    main(int(sys.argv[2]), random.Random(int(sys.argv[3])))
finally:
    for child in children(""):
        os.kill(child, signal.SIGKILL)
