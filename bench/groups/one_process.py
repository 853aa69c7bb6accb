"""The rows that need no launcher: paced ranks, the coordinator's work, and a load of one model."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import tiepoint
from bench import machine, shapes
from bench.results import Row, Times, median
from bench.settings import Settings
from tiepoint._core.layout import Described, Layout, Piece
from tiepoint._core.memory import IndirectMemory

_PACED_RANKS = 8
_RATE = 10e6  # bytes a second, so low that a slow disk's sync is a small part of the time


def _seconds(work: Callable[[], object]) -> float:
    start = time.monotonic()
    work()
    return time.monotonic() - start


class _PacedMemory(IndirectMemory):
    """All memory of a rank shares one link."""

    def __init__(self, link: threading.Lock, value: int) -> None:
        super().__init__("uint8", "paced memory")
        self._link, self._value = link, value

    def copy_out(self, begin: int, end: int, buffer: memoryview) -> None:
        with self._link:
            time.sleep((end - begin) / _RATE)
        np.frombuffer(buffer, np.uint8).fill(self._value)

    def copy_in(self, begin: int, end: int, buffer: memoryview) -> None:
        raise TypeError("paced memory is only saved")


def save_paced_ranks(settings: Settings) -> list[Row]:
    """Each rank's shard of a tensor is as large as all windows that a writer has open."""
    row, tensors = round(settings.size * 64) << 20, 1

    def be_rank(url: str, rank: int) -> Times:
        link = threading.Lock()
        pieces = [Piece(_PacedMemory(link, rank), (rank, 0), (1, row)) for _ in range(tensors)]
        state = {
            f"w{i}": Described(Layout("uint8", (_PACED_RANKS, row), [piece]))
            for i, piece in enumerate(pieces)
        }
        options: dict[str, Any] = {"rank": rank, "world_size": _PACED_RANKS, "job_id": "paced"}
        with tiepoint.Checkpointer(url, keep_last=1, **options) as ckpt:
            saves = [functools.partial(ckpt.save, str(n), state) for n in range(settings.runs + 1)]
            return list(map(_seconds, saves))

    with (
        machine.daemon(settings.folder) as daemon,
        concurrent.futures.ThreadPoolExecutor(_PACED_RANKS) as pool,
    ):
        times, *_ = pool.map(be_rank, [f"{daemon.url}/run"] * _PACED_RANKS, range(_PACED_RANKS))
    stored = tiepoint.open(settings.folder / "run").load("latest").model["w0"]
    if not all((stored[rank] == rank).all() for rank in range(_PACED_RANKS)):
        raise AssertionError("the checkpoint differs")
    one_rank = tensors * row / _RATE
    return [Row("save_paced_ranks", times, [_PACED_RANKS * one_rank], [one_rank])]


def coordinator_cpu(settings: Settings) -> list[Row]:
    """Of repeated saves, in which a process of its own writes. What the coordinator's clocks and
    heartbeats use in as long an idle time is taken off, as that depends on the disk."""
    windows = {"small": 16, "large": max(round(1024 * settings.size), 32)}
    buffer = np.random.default_rng(0).integers(256, size=(64 << 20) + 4096, dtype=np.uint8)
    seconds: defaultdict[str, Times] = defaultdict(list)
    with contextlib.ExitStack() as exits:
        daemon = exits.enter_context(machine.daemon(settings.folder, "--coordinate-only"))
        address = daemon.url.removeprefix("grpc://")
        exits.enter_context(machine.daemon(settings.folder, f"--writer-of={address}", "--insecure"))
        for name, count in windows.items():
            state = {f"w{i}": buffer[i:][: 64 << 20] for i in range(count // 16)}
            with tiepoint.Checkpointer(f"{daemon.url}/{name}") as ckpt:
                for _ in range(settings.runs + 1):
                    before = machine.cpu_seconds(daemon.pid)
                    took = _seconds(functools.partial(ckpt.save, "timed", state))
                    after = machine.cpu_seconds(daemon.pid)
                    time.sleep(took)
                    idle = machine.cpu_seconds(daemon.pid) - after
                    seconds[name].append(after - before - idle)
                    ckpt.delete("timed")
    added = median(seconds["large"]) - median(seconds["small"])
    details = {
        "windows": windows["large"],
        "a save of 16 windows, ms": round(1e3 * median(seconds["small"]), 1),
        "each further window, µs": round(1e6 * added / (windows["large"] - windows["small"]), 1),
    }
    return [Row("coordinator_cpu", seconds["large"], details=details)]


def load_one(settings: Settings) -> list[Row]:
    """Each reader ends with all tensors in memory of the process's own."""
    import torch

    from bench import loaders

    state = {
        name: torch.empty(shape, dtype=torch.int16).random_().view(torch.bfloat16)
        for name, shape in shapes.llama(settings.size).items()
    }
    with tiepoint.Checkpointer(settings.folder / "run") as ckpt:
        path = Path(str(ckpt.save("timed", state).path), "model.safetensors")
    readers = loaders.ALL if settings.peers else {"ours": loaders.ALL["ours"]}
    times: defaultdict[str, Times] = defaultdict(list)
    for run in range(settings.runs + 1):
        for name, read in readers.items():
            for descriptor in machine.each_file(path.parent):
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            start = time.monotonic()
            with read(path) as found:
                times[name].append(time.monotonic() - start)
                for key in state if run == 0 else ():
                    if not torch.equal(found[key].view(torch.int16), state[key].view(torch.int16)):
                        raise AssertionError(f"{name} read {key} wrongly")
            del found
    ours = times.pop("ours")
    return [
        Row("load_one", ours, min(times.values(), key=median, default=[]), other_peers=dict(times))
    ]
