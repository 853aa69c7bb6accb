"""`tiepoint cp`, beside a bare read with a write."""

from __future__ import annotations

import functools
import os
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np

import tiepoint
from bench import machine, shapes
from bench.results import Row, Times, median
from bench.settings import Settings


def _source(run: Path, size: int) -> Path:
    with tiepoint.Checkpointer(run) as ckpt:
        state = {"w": np.random.default_rng(0).integers(2**62, size=size // 8)}
        return Path(ckpt.save("timed", state).path)


def _seconds(*command: str | Path) -> float:
    start = time.monotonic()
    machine.output(*command)
    return time.monotonic() - start


def _bare(kind: str, size: int, path: Path | str, *more: str) -> float:
    return machine.limit(kind, size, 8, f"--path={path}", *more)


def _in_turn(
    works: dict[str, Callable[[], float]], source: Path, clear: Callable[[], object], runs: int
) -> defaultdict[str, Times]:
    times: defaultdict[str, Times] = defaultdict(list)
    for _ in range(runs + 1):
        for name, work in works.items():
            for descriptor in machine.each_file(source):
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            times[name].append(work())
            clear()
            os.sync()
    return times


def _row(name: str, times: defaultdict[str, Times]) -> Row:
    limit = times["both"] or max(times["write"], times["read"], key=median)
    details = {f"{side} alone, s": round(median(times[side]), 3) for side in ("read", "write")}
    return Row(name, times["ours"], times["cp"], limit, details=details)


def _within_one_disk(settings: Settings) -> Row:
    size = shapes.total_bytes(shapes.llama(settings.size))
    source, there = _source(settings.folder / "run", size), settings.folder / "copy"
    works: dict[str, Callable[[], float]] = {
        "ours": functools.partial(_seconds, "tiepoint", "cp", source, there),
        "both": functools.partial(_bare, "copy", size, there, f"--from={source}/model.safetensors"),
        "write": functools.partial(_bare, "write", size, there),
        "read": functools.partial(_bare, "read", size, source / "model.safetensors"),
    }
    if settings.peers:
        script = 'cp -r "$0" "$1" && sync'
        works["cp"] = functools.partial(_seconds, "sh", "-c", script, source, there)
    clear = functools.partial(machine.output, "rm", "-rf", there)
    return _row("copy", _in_turn(works, source, clear, settings.runs))


def _to_object_store(settings: Settings) -> Row:
    """Half of the workload, as the store runs on the same cores."""
    size = shapes.total_bytes(shapes.llama(settings.size / 2))
    source, bucket = _source(settings.folder / "half", size), os.environ["TIEPOINT_TEST_S3"]
    there = f"{bucket}/copy/"
    works: dict[str, Callable[[], float]] = {
        "ours": functools.partial(_seconds, "tiepoint", "cp", source, there),
        "write": functools.partial(_bare, "s3", size, f"{bucket}/limit"),
        "read": functools.partial(_bare, "read", size, source / "model.safetensors"),
    }

    def clear() -> None:
        for info in tiepoint.open(there).list():
            machine.output("tiepoint", "rm", info.path)

    return _row("copy_s3", _in_turn(works, source, clear, settings.runs))


def copy(settings: Settings) -> list[Row]:
    return [_within_one_disk(settings), _to_object_store(settings)]
