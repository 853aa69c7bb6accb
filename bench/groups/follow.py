"""How long after a commit an idle follower in another process has it."""

from __future__ import annotations

import random
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import tiepoint
from bench import machine
from bench.results import Row, median
from bench.settings import Settings

# Long enough for the follower's own looks to have become rare, and in no step with them.
_IDLE_SECONDS = (3, 4)


def follow(settings: Settings) -> list[Row]:
    with machine.daemon(settings.folder / "daemon") as daemon:
        return [
            _row("follow_folder", str(settings.folder / "run"), settings.runs),
            _row("follow_daemon", f"{daemon.url}/run", settings.runs),
        ]


def _row(name: str, target: str, runs: int) -> Row:
    command = [sys.executable, "-m", __name__, target, str(runs + 1)]
    since_rename, since_return = [], []
    with (
        tiepoint.Checkpointer(target, keep_last=2) as ckpt,
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as follower,
    ):
        assert follower.stdout is not None
        follower.stdout.readline()
        for step in range(runs + 1):
            time.sleep(random.uniform(*_IDLE_SECONDS))
            info = ckpt.save(f"step-{step}", {"weight": np.full(1024, step)})
            returned = time.time()
            had = float(follower.stdout.readline())
            # The kernel stamps the rename with its last tick, which counts against us.
            since_rename.append(had - Path(info.path).stat().st_ctime)
            since_return.append(had - returned)
    details = {"after the save's return, ms": round(1e3 * median(since_return), 1)}
    return Row(name, since_rename, details=details)


def _report_commits(target: str, count: int) -> None:
    commits = tiepoint.open(target).follow(timeout=60)
    print("following", flush=True)
    for _ in range(count):
        next(commits)
        print(time.time(), flush=True)


if __name__ == "__main__":
    _report_commits(sys.argv[1], int(sys.argv[2]))
