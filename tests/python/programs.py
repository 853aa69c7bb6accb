"""Runs the `tiepoint` command."""

import json
import os
import pty
import subprocess
import sys

from ranks import command
from tiepoint._launch.job import PROGRAMS

# The `tiepoint` on the PATH is the first of these in a checkout, and the second in a wheel.
NATIVE = (PROGRAMS / "tiepoint",)
IN_PYTHON = (sys.executable, "-m", "tiepoint")


def run(*words, program=("tiepoint",)):
    return command(*program, *words)


def refused(*words, program=("tiepoint",), code=1):
    """The message of a command that must fail."""
    result = command(*program, *words, check=False)
    assert result.returncode == code, result
    return result.stderr


def differences(first, second):
    """By tensor name."""
    result = command("tiepoint", "diff", "--json", first, second, check=False)
    found = {one["name"]: one for one in json.loads(result.stdout)["different"]}
    assert result.returncode == bool(found), result
    return found


def on_terminal(*words):
    """What a command writes to a stderr that is a terminal."""
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as terminal, open(theirs, "wb") as stderr:
        subprocess.run(list(map(str, words)), stderr=stderr, check=True, timeout=240)
        os.set_blocking(ours, False)
        return (terminal.read(1 << 16) or b"").decode()


def peak_memory(*words):
    """Of a command, in bytes. A small process starts it, since a child inherits the figure."""
    script = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    return int(command(sys.executable, "-c", script, *words).stdout.split()[-1]) << 10
