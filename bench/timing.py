"""Times contenders in turn, across the ranks of a torch.distributed job."""

from __future__ import annotations

import os
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from bench import machine

# Takes one run, on every rank, and returns its seconds.
Contender = Callable[[], float]
_Result = TypeVar("_Result")


def gather(value: object) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def on_first_rank(work: Callable[[], object]) -> None:
    dist.barrier()
    if dist.get_rank() == 0:
        work()
    dist.barrier()


def timed(
    work: Callable[[], object],
    *,
    before: Callable[[], object] = lambda: None,
    after: Callable[[], object] = lambda: None,
) -> Contender:
    """From the first rank's start to the last one's end, by the host's one monotonic clock."""

    def run() -> float:
        before()
        dist.barrier()
        start = time.monotonic()
        work()
        end = time.monotonic()
        after()
        starts, ends = zip(*gather((start, end)), strict=True)
        return float(max(ends) - min(starts))

    return run


def limit(kind: str, size: int, threads: int, path: Path | str | None = None) -> Contender:
    def run() -> float:
        seconds = 0.0
        dist.barrier()
        if dist.get_rank() == 0:
            seconds = machine.limit(kind, size, threads, f"--path={path}")
            if path and kind == "write":
                os.unlink(path)
                os.sync()
        return float(gather(seconds)[0])

    return run


def in_turn(
    contenders: Mapping[str, Callable[[], _Result]], runs: int
) -> defaultdict[str, list[_Result]]:
    """A warm-up and then `runs` runs of each. One that did not take part has no times."""
    times: defaultdict[str, list[_Result]] = defaultdict(list)
    for _ in range(runs + 1):
        for name, contender in contenders.items():
            times[name].append(contender())
    return times


def remove(folder: Path) -> None:
    """The sync keeps the work of freeing its blocks out of the next run."""

    def work() -> None:
        shutil.rmtree(folder)
        os.sync()

    on_first_rank(work)


def make_durable(folder: Path) -> None:
    def work() -> None:
        for descriptor in machine.each_file(folder):
            os.fsync(descriptor)

    on_first_rank(work)


def evict(folder: Path) -> None:
    on_first_rank(lambda: machine.evict(folder))
