"""Jobs of one rank that end in some way, and what the next job finds."""

import atexit
import contextlib
import subprocess
import sys
import textwrap
import uuid

import tiepoint
from ranks import command


def script(target, body, options=""):
    """It has `ckpt`, the weights `w`, `at(step)`, which sets them, and `die()`."""
    return f"""
import os, signal, sys, time, numpy as np, tiepoint
w = np.zeros(999)
def at(step, value=None, **more):
    w[:] = step if value is None else value
    return dict(name=f"step-{{step}}", model={{"w": w}}, step=step) | more
die = lambda: os.kill(os.getpid(), signal.SIGKILL)
ckpt = tiepoint.Checkpointer({str(target)!r}, rescue=True, {options})
{textwrap.dedent(body)}"""


def run(target, body, options="", launcher=()):
    return command(*launcher, sys.executable, "-c", script(target, body, options), check=False)


@contextlib.contextmanager
def running(target, body, options=""):
    """Yields the process once it has printed a line."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    words = [sys.executable, "-c", script(target, body, options)]
    with subprocess.Popen(words, text=True, **pipes) as job:
        try:
            assert job.stdout.readline(), job.stderr.read()
            yield job
        finally:
            job.kill()


_left_open = []


def never_close(ckpt):
    """For a rank of `in_processes`, whose process then ends as if it were killed."""
    _left_open.append(ckpt)
    atexit._clear()


def resumed(target):
    """The run's checkpoints, with a star for a rescued one, as the next job finds them."""
    with tiepoint.Checkpointer(target, timeout=60) as ckpt:
        if latest := ckpt.latest():
            assert ckpt.load(latest).model["w"].tolist() == [latest.step] * 999
        return [info.name + "*" * info.rescued for info in ckpt.list()]


def resumed_value(target):
    """What the next job loads."""
    with tiepoint.Checkpointer(target, timeout=60) as ckpt:
        return float(ckpt.load("latest").model["w"][0])


@contextlib.contextmanager
def sidecar(monkeypatch, address=None):
    address = address or f"@tiepoint-test-{uuid.uuid4().hex}"
    monkeypatch.setenv("TIEPOINT_KEEPER", str(address))
    with subprocess.Popen(["tiepointd", "--keeper", address], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        try:
            yield process
        finally:
            process.kill()


class Unwritten:
    """A run on a daemon that lacks a writer, so that a rescue stays pending until `writing`."""

    def __init__(self, root, address):
        self.root, self.address, self.target = root, address, f"grpc://{address}/run"

    def writing(self):
        return daemon_at(self.root, "127.0.0.1:0", f"--writer-of={self.address}")


@contextlib.contextmanager
def daemon_at(root, address="127.0.0.1:0", *options):
    """It ends by being killed."""
    words = ["tiepointd", "--root", root, "--listen", address, *options]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.kill()
