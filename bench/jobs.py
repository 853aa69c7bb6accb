"""Jobs that start at once, as their ranks are forked from a process that has imported everything.

That process must never connect to anything. So this module is also a program, which runs one group
of rows apart from the others.
"""

from __future__ import annotations

import contextlib
import ctypes
import multiprocessing
import os
import pickle
import pkgutil
import signal
import sys
import time
import uuid
from collections.abc import Callable, Collection, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch.distributed as dist

from bench.network import Host

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_PATIENCE_SECONDS = 300

# A rank's whole program. The connection leads to the Job.
Work = Callable[[Connection], None]


def _prctl(option: int, value: int) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(option, value, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "prctl")


class Job(contextlib.AbstractContextManager["Job"]):
    """Its ranks have a process group. Leaving it kills them."""

    def __init__(self, folder: Path, ranks: int | Sequence[Host], work: Work) -> None:
        """`ranks` is their number on this host, or the host of each."""
        # The keepers detach themselves, and then become children of this process.
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        self._hosts = [None] * ranks if isinstance(ranks, int) else list(ranks)
        self._store = folder / f"store-{uuid.uuid4().hex}"
        self._lines: list[Connection] = []
        self._ranks = []
        forking = multiprocessing.get_context("fork")
        for rank in range(len(self._hosts)):
            ours, theirs = forking.Pipe()
            self._lines.append(ours)
            self._ranks.append(forking.Process(target=self._be_rank, args=(rank, work, theirs)))
            self._ranks[-1].start()
            theirs.close()
        self.pids = [process.pid or 0 for process in self._ranks]

    def send(self, message: object) -> None:
        for line in self._lines:
            line.send(message)

    def receive(self) -> list[Any]:
        """The next message of each rank."""
        if not all(line.poll(_PATIENCE_SECONDS) for line in self._lines):
            raise AssertionError("a rank hangs")
        try:
            return [line.recv() for line in self._lines]
        except EOFError:
            raise AssertionError("a rank has failed") from None

    def unread(self) -> list[list[Any]]:
        """All further messages of each rank, after a kill."""
        found: list[list[Any]] = [[] for _ in self._lines]
        for line, messages in zip(self._lines, found, strict=True):
            with contextlib.suppress(EOFError):
                while line.poll():
                    messages.append(line.recv())
        return found

    def kill(self, also: Collection[int] = ()) -> None:
        """All are stopped first, so that none of them sees another die."""
        living = [process.pid or 0 for process in self._ranks if process.exitcode is None]
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in (*also, *living):
                os.kill(pid, number)
        for process in self._ranks:
            process.join()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.kill()
        if kind is None and any(process.exitcode == 1 for process in self._ranks):
            raise AssertionError("a rank has failed")

    def _be_rank(self, rank: int, work: Work, line: Connection) -> None:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        size, host, first = len(self._hosts), self._hosts[rank], self._hosts[0]
        if host:
            host.enter()
        os.environ.update(
            RANK=str(rank),
            WORLD_SIZE=str(size),
            LOCAL_RANK=str(0 if host else rank),
            LOCAL_WORLD_SIZE=str(1 if host else size),
            MASTER_ADDR=first.address if first else "127.0.0.1",
            GLOO_SOCKET_IFNAME="eth0" if host else "lo",
        )
        dist.init_process_group("gloo", self._store.as_uri(), rank=rank, world_size=size)
        work(line)
        signal.pause()


def keepers(host: Host | None = None) -> list[int]:
    """The living ones of this process's jobs, on all hosts or on one."""
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            name, _, rest = path.read_text().rpartition(")")
            state, parent = rest.split()[:2]
            if name.endswith("(tiepointd") and int(parent) == os.getpid() and state != "Z":
                pid = int(path.parent.name)
                if host is None or host.has(pid):
                    found.append(pid)
    return found


def await_keepers() -> None:
    """They end with their rescue."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while keepers():
        if time.monotonic() > deadline:
            raise AssertionError("a keeper has not ended")
        time.sleep(0.05)


if __name__ == "__main__":
    exchange = Path(sys.argv[1])
    function, settings = pickle.loads(exchange.read_bytes())
    exchange.write_bytes(pickle.dumps(pkgutil.resolve_name(function)(settings)))
