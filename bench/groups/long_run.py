"""What a save with retention costs in a run of 5,000 checkpoints, beside one of 5."""

from __future__ import annotations

import concurrent.futures
import contextlib
import json
import os
import sys
import time
import urllib.request
import uuid
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import tiepoint
from bench import machine
from bench.results import Row, Times, median
from bench.settings import Settings

_SHORT, _LONG = 5, 5000
_SAVES_PER_RUN = 20
_QUIET_SECONDS = 20
_MODEL = {"w": np.arange(1000, dtype=np.float32)}


@contextlib.contextmanager
def _pruning_job(target: Path | str) -> Iterator[tiepoint.Checkpointer]:
    """Its next save prunes the one before, and keeps those that _fill made."""
    with tiepoint.Checkpointer(target, keep_last=1, keep_every=2) as job:
        _save(job)
        _save(job)
        yield job


def _save(job: tiepoint.Checkpointer) -> None:
    job.save(uuid.uuid4().hex, _MODEL, step=1)


def _fill(run: Path, count: int) -> None:
    with tiepoint.Checkpointer(run) as job:
        for step in range(0, 2 * count, 2):
            job.save(f"step-{step}", _MODEL, step=step)


def _time_saves(short: Path, long: Path, runs: int) -> Row:
    wall: dict[Path, Times] = {short: [], long: []}
    cpu: dict[Path, Times] = {short: [], long: []}
    with _pruning_job(short) as short_job, _pruning_job(long) as long_job:
        for _ in range(runs + 1):
            for run, job in ((short, short_job), (long, long_job)):
                start, cpu_start = time.monotonic(), time.process_time()
                for _ in range(_SAVES_PER_RUN):
                    _save(job)
                wall[run].append((time.monotonic() - start) / _SAVES_PER_RUN)
                cpu[run].append((time.process_time() - cpu_start) / _SAVES_PER_RUN)
    details = {
        f"ms of CPU at {_SHORT}": round(1000 * median(cpu[short]), 1),
        f"ms of CPU at {_LONG}": round(1000 * median(cpu[long]), 1),
    }
    return Row("save_long_run", wall[long], limit=wall[short], details=details)


def _upload(run: Path) -> str:
    import fsspec

    store = fsspec.filesystem("s3")
    target = f"{os.environ['TIEPOINT_TEST_S3']}/{uuid.uuid4().hex}"
    # As a save does, it writes each manifest last.
    files = sorted(filter(Path.is_file, run.rglob("*")), key=lambda f: f.name == "tiepoint.json")
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        keys = [f"{target}/{file.relative_to(run)}" for file in files]
        list(pool.map(store.pipe_file, keys, map(Path.read_bytes, files)))
    return target


def _requests_when_quiet() -> Counter[str]:
    """Pruning goes on after a save has returned, for as long as the store takes to list the run."""
    earlier = None
    while True:
        with urllib.request.urlopen(os.environ["AWS_ENDPOINT_URL"] + "/proxy/counts") as answer:
            counts = Counter(json.load(answer))
        if counts == earlier:
            return counts
        earlier = counts
        time.sleep(_QUIET_SECONDS)


def _count_requests(target: str) -> None:
    """Runs behind the counting proxy, and prints the requests of one save by operation."""
    with _pruning_job(target) as job:
        before = _requests_when_quiet()
        _save(job)
        print(json.dumps(dict(sorted((_requests_when_quiet() - before).items()))))


def save_long_run(settings: Settings) -> list[Row]:
    runs = {count: settings.folder / str(count) for count in (_SHORT, _LONG)}
    for count, run in runs.items():
        _fill(run, count)
    targets = {count: _upload(run) for count, run in runs.items()}
    os.sync()
    row = _time_saves(runs[_SHORT], runs[_LONG], settings.runs)
    for count, target in targets.items():
        counted = (sys.executable, "-m", "bench.groups.long_run", target)
        requests = json.loads(machine.output(sys.executable, "-m", "s3_proxy", *counted))
        row.details[f"S3 requests at {count}"] = f"{sum(requests.values())}: {requests}"
    return [row]


if __name__ == "__main__":
    _count_requests(sys.argv[1])
