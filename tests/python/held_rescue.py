"""Keeps a killed job's rescue from being committed, for as long as a test likes.

That job saves through a daemon whose only writer it stops before it dies. The next job may open
the run's folder itself.
"""

import contextlib
import os
import signal
import subprocess
import uuid
import warnings
from pathlib import Path
from typing import NamedTuple

import pytest
import torch.distributed as dist

import tiepoint
from ranks import in_processes
from remote import wait_until


class Held(NamedTuple):
    folder: Path
    served: str
    keeper_address: str
    writer: int
    keeper: int

    def run_until_killed(self, world_size, body, *arguments):
        """`body` gets this and the arguments, and calls `die`."""
        with pytest.raises(AssertionError, match=r"^\s*(assert |$)"):
            in_processes(world_size, _with_keeper, self, body, arguments)

    def die(self):
        dist.barrier()
        os.kill(self.writer, signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGKILL)

    def release(self):
        """Lets the rescue go on, and returns the steps that were committed until now."""
        steps = [info.step for info in tiepoint.open(self.folder).list()]
        if dist.is_initialized():
            dist.barrier()
        os.kill(self.writer, signal.SIGCONT)
        return steps

    def lose(self):
        """Kills the keeper. All ranks call it."""
        warnings.filterwarnings("ignore", ".*no snapshot of it")
        dist.barrier()
        os.kill(self.keeper, signal.SIGKILL)
        wait_until(lambda: self.keeper_address not in Path("/proc/net/unix").read_text())


def _with_keeper(held, body, arguments):
    os.environ["TIEPOINT_KEEPER"] = held.keeper_address
    body(held, *arguments)


@contextlib.contextmanager
def held_rescue(folder):
    with contextlib.ExitStack() as exits:

        def start(*words):
            process = subprocess.Popen(["tiepointd", *words], stdout=subprocess.PIPE, text=True)
            exits.enter_context(process)
            exits.callback(process.kill)
            return process.pid, process.stdout.readline().split()[-1]

        serving = ["--root", folder.parent, "--listen", "127.0.0.1:0"]
        _, address = start(*serving, "--coordinate-only")
        writer, _ = start(*serving, "--writer-of", address)
        keeper, _ = start("--keeper", name := f"@tiepoint-test-{uuid.uuid4().hex}")
        yield Held(folder, f"grpc://{address}/{folder.name}", name, writer, keeper)
