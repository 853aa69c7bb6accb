"""Small NumPy checkpoints, and processes for which permissions hold even when tests run as root."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import tiepoint
from ranks import command

# More floats than fit in the 1 MiB up to which a file is always read before it is removed.
LARGE = 270_000

_WORKING_FOLDERS = ["leases", "staging", "overwrites", "leaving", "retiring", "replaced", "trash"]
_CAPABILITIES = "-dac_override,-dac_read_search,-fowner"
# Root stays the owner of its files, and so can still reach an interpreter in its home folder.
UNPRIVILEGED = (
    ["setpriv", f"--bounding-set={_CAPABILITIES}", f"--inh-caps={_CAPABILITIES}"]
    if os.geteuid() == 0
    else []
)


def state(value, size=4):
    return {"w": np.full(size, value, np.float32)}


def save(target, *names, value=0, size=4, keep_last=None, **options):
    """Saves each name in one job, with values that count up. Returns the last Info."""
    with tiepoint.Checkpointer(target, keep_last=keep_last, timeout=60) as ckpt:
        infos = [ckpt.save(n, state(value + i, size), **options) for i, n in enumerate(names)]
    return infos[-1]


def value_of(run, name="latest"):
    """What a Checkpointer or a Reader loads."""
    model = state(-1)
    run.load(name, model)
    return model["w"][0]


def names(target):
    return [info.name for info in tiepoint.open(target).list()]


def folder_of(target, daemon):
    return target if isinstance(target, Path) else daemon.root / target.rsplit("/", 1)[1]


def leftovers(run):
    """What lies in the run's working folders."""
    return [path for name in _WORKING_FOLDERS for path in Path(run, ".tiepoint", name).glob("*")]


def eventually(condition):
    """Whether it comes to hold. Files are removed after a save has returned."""
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.002)
    return condition()


def calling(function, *arguments):
    """The command that calls a test module's function with strings, in a new process."""
    folders = [os.path.dirname(file) for file in (__file__, function.__code__.co_filename)]
    script = (
        f"import sys, warnings; sys.path[:0] = {folders!r};"
        f"import tiepoint, {function.__module__} as module;"
        "warnings.simplefilter('error', tiepoint.CheckpointWarning);"
        f"module.{function.__name__}(*sys.argv[1:])"
    )
    return [sys.executable, "-c", script, *map(str, arguments)]


def unprivileged(function, *arguments):
    command(*UNPRIVILEGED, *calling(function, *arguments))


@contextlib.contextmanager
def serving(root):
    """A daemon of this process's own, with its privileges. Yields the start of its targets."""
    os.makedirs(root, exist_ok=True)
    words = ["tiepointd", "--root", root, "--listen", "127.0.0.1:0"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield f"grpc://{process.stdout.readline().split()[-1]}"
        finally:
            process.terminate()


def by_both_routes(root):
    """The target and the folder of two new runs: a plain one, and one behind a daemon."""
    yield Path(root, "plain"), Path(root, "plain")
    with serving(root) as address:
        yield f"{address}/served", Path(root, "served")
