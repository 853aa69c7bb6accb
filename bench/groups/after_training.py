"""`tiepoint average` and `tiepoint stats`, beside bare reads and beside a script in PyTorch."""

from __future__ import annotations

import os
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

import tiepoint
from bench import machine, shapes
from bench.results import Row, Times
from bench.settings import Settings

_AVERAGED = 4


def _save_sources(run: Path, size: float) -> list[Path]:
    state = {
        name: torch.randn(shape, dtype=torch.bfloat16) for name, shape in shapes.llama(size).items()
    }
    with tiepoint.Checkpointer(run) as ckpt:
        for step in range(_AVERAGED):
            for tensor in state.values():
                tensor.mul_(1.1)
            ckpt.save(f"step-{step}", state, step=step)
    return sorted(run.glob("step-*/model.safetensors"))


def _average_in_pytorch(files: list[Path], result: Path) -> None:
    opened: list[Any] = [safe_open(file, "pt") for file in files]
    means = {}
    for name in opened[0].keys():  # noqa: SIM118
        total = opened[0].get_tensor(name).float()
        for other in opened[1:]:
            total += other.get_tensor(name)
        means[name] = total.div_(len(files)).bfloat16()
    result.mkdir()
    save_file(means, result / "model.safetensors")
    os.sync()


def _stats_in_pytorch(file: Path) -> None:
    opened: Any = safe_open(file, "pt")
    for name in opened.keys():  # noqa: SIM118
        tensor = opened.get_tensor(name)
        torch.linalg.vector_norm(tensor, dtype=torch.float32)
        tensor.abs().max()
        tensor.isfinite().count_nonzero()


def _timed(work: Callable[..., object], *arguments: object) -> Callable[[], float]:
    def run() -> float:
        start = time.monotonic()
        work(*arguments)
        return time.monotonic() - start

    return run


def _bare_reads(files: list[Path]) -> Callable[[], float]:
    return lambda: sum(
        machine.limit("read", file.stat().st_size, 8, f"--path={file}") for file in files
    )


def average_and_stats(settings: Settings) -> list[Row]:
    run, result = settings.folder / "run", settings.folder / "averages"
    files = _save_sources(run, settings.size)
    averaging = ("tiepoint", "average", run, f"--last={_AVERAGED}", f"--to={result}/mean")
    works = {
        "average": _timed(machine.output, *averaging),
        "average limit": _bare_reads(files),
        "stats": _timed(machine.output, "tiepoint", "stats", files[0].parent),
        "stats limit": _bare_reads(files[:1]),
    }
    if settings.peers:
        works["average peer"] = _timed(_average_in_pytorch, files, result)
        works["stats peer"] = _timed(_stats_in_pytorch, files[0])
    times: defaultdict[str, Times] = defaultdict(list)
    for _ in range(settings.runs + 1):
        for name, work in works.items():
            machine.evict(run)
            times[name].append(work())
            machine.output("rm", "-rf", result)
            os.sync()
    return [
        Row(name, times[name], times[f"{name} peer"], times[f"{name} limit"])
        for name in ("average", "stats")
    ]
