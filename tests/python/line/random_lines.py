"""Drives runs through random sequences of calls, and compares each with a NaiveRun at every step.

usage: random_lines.py FOLDER_OR_ADDRESS SEQUENCES [FIRST_SEED [LANES]]
"""

import collections
import concurrent.futures
import contextlib
import functools
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
import uuid
import warnings

import numpy as np
from naive_run import Entry, NaiveRun

import tiepoint

ODD = {"finite": 0, "nan": np.nan, "inf": np.inf}
_processes = multiprocessing.get_context("forkserver")


class Job:
    """The calls of one job. `w` is its state, of which the first element is the step."""

    def __init__(self, target, **options):
        self.ckpt = tiepoint.Checkpointer(target, **{"timeout": 120, "memory": 2**25} | options)
        self.w = np.zeros(2, np.float32)
        self.ckpt.latest()

    def take(self, how, name, step, kind, has_state, overwrite=False):
        self.w[:] = step, ODD[kind]
        extra = {"step": step} if has_state else None
        call = getattr(self.ckpt, how)
        result = call(name, {"w": self.w}, extra=extra, step=step, overwrite=overwrite)
        return result.result() if how == "save_async" else result

    def load(self, name):
        self.ckpt.load(name, {"w": self.w})

    def rollback(self, name):
        self.ckpt.rollback(name)

    def start_stepping(self):
        def step():
            while not self.rests.wait(0.05):
                self.ckpt.should_save(1)

        self.rests = threading.Event()
        self.stepper = threading.Thread(target=step)
        self.stepper.start()

    def stop_stepping(self):
        self.rests.set()
        self.stepper.join()

    def close(self):
        self.ckpt.close()


def serve(pipe):
    warnings.simplefilter("ignore")
    with contextlib.suppress(EOFError):
        while True:
            method, arguments, options = pipe.recv()
            try:
                if method == "open":
                    job, result = Job(*arguments, **options), None
                else:
                    result = getattr(job, method)(*arguments, **options)
            except tiepoint.Error as error:
                result = error
            pipe.send(result)


class Worker:
    """A process that runs one job after another, until it is killed."""

    def __init__(self):
        self.process = None

    def __call__(self, method, *arguments, **options):
        if self.process is None:
            self.pipe, theirs = _processes.Pipe()
            self.process = _processes.Process(target=serve, args=(theirs,), daemon=True)
            self.process.start()
            theirs.close()
        self.pipe.send((method, arguments, options))
        assert self.pipe.poll(240), f"no answer to {method}"
        if isinstance(result := self.pipe.recv(), Exception):
            raise result
        return result

    def kill(self):
        if self.process is not None:
            os.kill(self.process.pid, signal.SIGKILL)
            self.process.join()
        self.process = None


def until_quiet(commits):
    with contextlib.suppress(tiepoint.TimeoutError):
        yield from commits


@contextlib.contextmanager
def refused(kind, phrase=""):
    try:
        yield
    except kind as error:
        assert phrase in str(error), error
    else:
        raise AssertionError(f"it was not refused with {phrase!r}")


class Sequence:
    def __init__(self, seed, target, worker):
        self.random, self.target, self.worker = random.Random(seed), target, worker
        self.reader, self.copy = tiepoint.open(target), tiepoint.open(f"{target}-mirror")
        self.naive = NaiveRun(can_overwrite=not target.startswith("s3://"))
        self.keep_last = self.random.choice([None, 1, 2, 2, 3])
        self.history, self.steps, self.followed = [], 0, None
        # Of the job: whether it is open, a trainer and taken over, and its snapshot.
        self.is_open = self.trains = self.is_fenced = False
        self.snapshot = None

    def play(self):
        weights = {
            self.save: 34, self.take_snapshot: 14, self.end: 10, self.roll_back: 13, self.load: 3,
            self.make_copy: 5, self.pin: 5, self.delete: 5, self.second_trainer: 1.5,
        }  # fmt: skip
        count = 2 + int(self.random.expovariate(1 / 4.5))
        moves = self.random.choices(list(weights), list(weights.values()), k=count)
        for move in [self.save, *moves, self.end]:
            if move() is not False:
                self.compare()

    def note(self, *words):
        self.history.append(words)

    def open(self, trains=False):
        if not self.is_open:
            self.is_open, self.trains = True, trains or self.random.random() < 0.4
            self.note("open", self.trains)
            self.worker("open", self.target, keep_last=self.keep_last, rescue=self.trains)

    def new_state(self):
        self.steps += 1
        name = self.random.choice(
            ["a", "b", "c", "last", "last", f"s{self.steps}", f"s{self.steps}"]
        )
        kind = self.random.choices(list(ODD), [14, 5, 1])[0]
        return name, self.steps, kind, self.random.random() < 0.8

    def save(self):
        self.open()
        state, how = self.new_state(), self.random.choice(["save", "save_async"])
        overwrite = state[0] == "last"
        self.note(how, *state)
        if self.is_fenced or self.naive.refuses(state[0], overwrite):
            # A fenced job's asynchronous save would leave a snapshot.
            with refused(tiepoint.Error):
                self.worker("take", "save" if self.is_fenced else how, *state, overwrite)
            return self.note("refused")
        info = self.worker("take", how, *state, overwrite)
        new = self.naive.commit(*state, by_trainer=self.trains, keep_last=self.keep_last)
        assert info.name == (new.name or f"{new.stem}-commit-{info.sequence}")
        assert bool(info.diverged) == new.commit.judged_diverged
        if self.snapshot and not info.diverged and state[3] >= self.snapshot[3]:
            self.snapshot = None

    def take_snapshot(self):
        self.open(trains=True)
        if not self.trains or self.is_fenced:
            return False
        self.snapshot = self.new_state()
        self.note("snapshot", *self.snapshot)
        self.worker("take", "snapshot", *self.snapshot)

    def end(self):
        if not self.is_open:
            return False
        if self.trains and self.random.random() < 0.5:
            self.note("kill")
            self.worker.kill()
            Job(self.target).close()
        else:
            self.note("close")
            self.worker("close")
        if self.snapshot:
            self.naive.commit(*self.snapshot, by_trainer=True, keep_last=None, rescued=True)
            self.note("rescue")
        self.is_open = self.trains = self.is_fenced = False
        self.snapshot = None

    def pick(self):
        return self.random.choice(self.naive.listing()) if self.naive.entries else None

    def roll_back(self):
        if (entry := self.pick()) is None or self.is_fenced:
            return False
        self.note("rollback", entry.name)
        if self.trains and self.random.random() < 0.03:
            with refused(tiepoint.Error, "is being trained by"):
                self.reader.rollback(entry.name)
            return self.note("refused")
        if self.is_open:
            self.worker("rollback", entry.name)
        else:
            self.reader.rollback(entry.name)
        self.naive.roll_back(entry.commit)
        self.snapshot = None

    def load(self):
        if (entry := self.pick()) is None or not self.is_open:
            return False
        self.note("load", entry.name)
        self.worker("load", entry.name)
        self.snapshot = None

    def make_copy(self):
        if (entry := self.pick()) is None:
            return False
        name = f"copy-{len(self.history)}"
        self.note("copy", entry.name, name)
        tiepoint.copy(f"{self.target}/{entry.name}", self.target, name)
        self.naive.entries.append(Entry(name, entry.commit, is_copy=True))

    def pin(self):
        if (entry := self.pick()) is None:
            return False
        self.note("unpin" if entry.pinned else "pin", entry.name)
        (self.reader.unpin if entry.pinned else self.reader.pin)(entry.name)
        entry.pinned = not entry.pinned

    def delete(self):
        if (entry := self.pick()) is None:
            return False
        self.note("delete", entry.name)
        with refused(tiepoint.Error, "pinned") if entry.pinned else contextlib.nullcontext():
            self.reader.delete(entry.name)
            self.naive.entries.remove(entry)

    def second_trainer(self):
        if not self.trains or self.is_fenced:
            return False
        if self.random.random() < 0.3:
            self.note("second trainer is refused")
            self.worker("start_stepping")
            with (
                tiepoint.Checkpointer(self.target, save_every=1, timeout=5) as second,
                refused(tiepoint.TimeoutError, "is being trained by"),
            ):
                second.latest()
            return self.worker("stop_stepping")
        self.note("second trainer takes over")
        job = Job(self.target, save_every=1, timeout=5, keep_last=self.keep_last)
        self.is_fenced = True
        state = self.new_state()
        if self.random.random() < 0.5 and not self.naive.refuses(state[0], False):
            self.note("second trainer saves", *state)
            job.take("save", *state)
            new = self.naive.commit(*state, by_trainer=True, keep_last=self.keep_last)
            if not new.commit.judged_diverged:
                self.snapshot = None
        job.close()

    def flags(self, commit):
        naive = self.naive
        return commit.step, naive.is_abandoned(commit), naive.is_diverged(commit), commit.rescued

    def compare(self):
        # A slow prune goes on after its save has returned.
        for _ in range(200):
            if len(self.reader.list()) <= len(self.naive.entries):
                break
            time.sleep(0.1)
        self.compare_listing()
        for with_state in (False, True):
            found, wanted = self.reader.latest(with_state=with_state), self.naive.latest(with_state)
            assert (found and found.step) == (wanted and wanted.step), f"latest is {found}"
        self.compare_follower()
        self.compare_mirror()

    def compare_listing(self):
        infos, entries = self.reader.list(), self.naive.listing()
        # Copies of one commit are listed by name.
        entries.sort(key=lambda e: (self.naive.order(e.commit), not e.is_copy, e.name or e.stem))
        found = [(*flags_of(info), info.copied, info.pinned, info.damage) for info in infos]
        wanted = [(*self.flags(one.commit), one.is_copy, one.pinned, None) for one in entries]
        assert found == wanted, f"{found} is not {wanted}"
        for info, entry in zip(infos, entries, strict=True):
            name = entry.name or f"{entry.stem}-commit-{info.sequence}"
            # In an object store, a name goes back to its earlier owner when the later one goes.
            is_back = (
                not self.naive.can_overwrite and "-commit-" in name and name.startswith(info.name)
            )
            assert info.name == name or is_back, f"{info.name} is not {name}"
            entry.name = info.name

    def compare_follower(self):
        infos = list(until_quiet(self.reader.follow(self.followed, timeout=1e-3)))
        last = self.followed.step if self.followed else 0
        seen = next((i for i, one in enumerate(self.naive.commits) if one.step == last), -1)
        wanted = [one.step for one in self.naive.line() if self.naive.order(one) > seen]
        assert list(dict.fromkeys(info.step for info in infos)) == wanted, f"followed {infos}"
        for self.followed in infos:
            model = {"w": np.zeros(2, np.float32)}
            assert self.reader.load(self.followed, model).model["w"][0] == self.followed.step

    def compare_mirror(self):
        list(until_quiet(tiepoint.mirror(self.target, self.copy.target, timeout=1e-3)))
        by_step = {one.step: one for one in self.naive.commits}
        infos = self.copy.list()
        copied = [by_step[info.step] for info in infos]
        assert [*map(flags_of, infos)] == [*map(self.flags, copied)], f"the mirror has {infos}"
        assert set(self.naive.line()) <= set(copied), f"the mirror has only {infos}"
        # It also has what the run has lost since.
        wanted = max(filter(self.naive.is_sound, copied), key=self.naive.order, default=None)
        found = self.copy.latest()
        assert (found and found.step) == (wanted and wanted.step), f"the mirror's latest is {found}"


def flags_of(info):
    return info.step, info.abandoned, bool(info.diverged), info.rescued


@functools.cache
def _own_worker():
    warnings.simplefilter("ignore")
    _processes.set_forkserver_preload(["tiepoint"])
    return Worker()


def play(root, seed):
    """Returns how often each kind of step came up."""
    target, worker = f"{root}/line-{seed}-{uuid.uuid4().hex[:8]}", _own_worker()
    sequence = Sequence(seed, target, worker)
    try:
        sequence.play()
    except Exception as error:
        worker.kill()
        raise AssertionError(f"seed {seed} in {target}, after {sequence.history}") from error
    for folder in (target, f"{target}-mirror") if "://" not in root else ():
        shutil.rmtree(folder, ignore_errors=True)
    return collections.Counter(words[0] for words in sequence.history)


def main(root, sequences, first_seed=1, lanes=8):
    seeds = range(int(first_seed), int(first_seed) + int(sequences))
    os.environ["TIEPOINT_KEEPER"] = address = f"@tiepoint-test-{uuid.uuid4().hex}"
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    quiet = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["tiepointd", "--keeper", address], **quiet) as keeper:
        try:
            keeper.stdout.readline()
            context = multiprocessing.get_context("spawn")
            with concurrent.futures.ProcessPoolExecutor(int(lanes), context) as pool:
                counts = pool.map(functools.partial(play, root), seeds)
                print(f"{len(seeds)} sequences:", dict(sum(counts, collections.Counter())))
        finally:
            keeper.kill()


if __name__ == "__main__":
    main(*sys.argv[1:])
