"""Drives ranks that are processes of jobs/evaluating_job.py."""

import contextlib
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

JOB = Path(__file__).parent / "jobs" / "evaluating_job.py"
# A save of this many rows is large enough for three writers.
MANY_ROWS = 2800


class Job:
    """`warnings` has those of all ranks, until a test takes them."""

    def __init__(self, starters, rows=4):
        """Each starter runs a command, with pipes of text for its input and output."""
        self.ranks = [
            start(sys.executable, JOB, str(rank), str(len(starters)), str(rows))
            for rank, start in enumerate(starters)
        ]
        self.warnings = []

    def tell(self, line, rank):
        print(line, file=self.ranks[rank].stdin, flush=True)

    def hear(self, rank):
        """The rank's value and error."""
        value, error, warnings = json.loads(self.ranks[rank].stdout.readline())
        self.warnings += warnings
        return value, error

    def outcomes(self, line, rank=None):
        ranks = range(len(self.ranks)) if rank is None else [rank]
        for one in ranks:
            self.tell(line, one)
        return [self.hear(one) for one in ranks]

    def __call__(self, line, rank=None):
        """The value, which must be the same on all ranks."""
        outcomes = self.outcomes(line, rank)
        assert outcomes == [(outcomes[0][0], None)] * len(outcomes), outcomes
        return outcomes[0][0]

    def refused(self, line, rank=None):
        """The first error of a line that must fail on all ranks."""
        errors = [error for _, error in self.outcomes(line, rank)]
        assert all(errors), errors
        return errors[0]

    def join(self, target, **options):
        self(f"join({str(target)!r}, **{options!r})")
        return self

    def use_keepers(self, keepers):
        """Before it joins. Each of these sidecars then counts as a host."""
        for rank, keeper in enumerate(keepers):
            self(f"__import__('os').environ.update(TIEPOINT_KEEPER={keeper.args[-1]!r})", rank)

    def take_warnings(self):
        taken, self.warnings = self.warnings, []
        return taken


@contextlib.contextmanager
def job_of(world_size, rows=4):
    """On this host. It ends by being killed."""
    with contextlib.ExitStack() as exits:

        def start(*words):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            exits.callback((process := exits.enter_context(subprocess.Popen(words, **pipes))).kill)
            return process

        yield Job([start] * world_size, rows)


def bytes_written(process):
    """To files and pipes, so far."""
    counts = dict(map(str.split, Path(f"/proc/{process.pid}/io").read_text().splitlines()))
    return int(counts["wchar:"])


@contextlib.contextmanager
def stopped(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
