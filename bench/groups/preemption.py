"""What snapshots cost a job, and how soon it goes on after a kill."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver

import tiepoint
from bench import peers, shapes, timing
from bench.results import Row, Times, fastest, median
from bench.settings import Settings
from bench.workload import State

_STEPS = 3


def snapshots(settings: Settings, state: State, size: int) -> list[Row]:
    """On each rank. `size` is the bytes of all ranks."""
    layer, batch = torch.nn.Linear(1024, 1024), torch.randn(1024, 1024)
    saver = peers.DcpAsync(settings.folder / "peer", state, cached=True)

    def loop(take: Callable[[], object], end: Callable[[], object] = int) -> timing.Contender:
        def work() -> None:
            for step in range(_STEPS):
                for _ in range(max(round(6 * settings.size), 1)):
                    layer(batch).square().mean().backward()
                    dist.all_reduce(torch.ones(1024))
                if step > 0:
                    end()
                take()
            end()

        return timing.timed(work)

    with tiepoint.Checkpointer(settings.folder / "run", rescue=True) as ckpt:
        take = functools.partial(ckpt.snapshot, "timed", state)
        ckpt.prepare(state)
        contenders = {
            "one": timing.timed(take),
            **{f"memcpy {threads}": timing.limit("memcpy", size, threads) for threads in (2, 8)},
            "alone": loop(int),
            "each": loop(take),
        }
        if settings.peers:
            contenders["peer"] = timing.timed(saver.start, after=saver.clear)
            contenders["peer each"] = loop(saver.start, saver.wait)
        times = timing.in_turn(contenders, settings.runs)

    def added(name: str) -> Times:
        return [(seconds - median(times["alone"])) / _STEPS for seconds in times[name]]

    details = {"a step alone, s": round(median(times["alone"]) / _STEPS, 2)}
    return [
        Row("snapshot", times["one"], times["peer"], fastest(times["memcpy 2"], times["memcpy 8"])),
        Row("snapshot_slowdown", added("each"), added("peer each"), details=details),
    ]


def resume_after_kill(settings: Settings) -> list[Row]:
    """From the kill of one process until the next, which has been waiting, has its state."""

    def run(kind: str) -> float:
        folder = settings.folder / kind
        words = [sys.executable, "-m", __name__, kind, str(folder), str(settings.size)]
        with contextlib.ExitStack() as exits:
            pair = []
            for role in ("first", "next"):
                pipes = subprocess.PIPE
                pair.append(subprocess.Popen([*words, role], stdin=pipes, stdout=pipes, text=True))
                exits.enter_context(pair[-1])
                exits.callback(pair[-1].kill)
            for process in pair:
                assert process.stdout is not None and process.stdout.readline() == "ready\n"
            start = time.monotonic()
            pair[0].kill()
            pair[0].wait()
            end = float(pair[1].communicate("go\n")[0])
        shutil.rmtree(folder)
        os.sync()
        return end - start

    kinds = ["ours", "peer"] if settings.peers else ["ours"]
    times = timing.in_turn({kind: functools.partial(run, kind) for kind in kinds}, settings.runs)
    return [Row("resume_after_kill", times["ours"], times["peer"])]


def _work(kind: str, folder: str, size: float, role: str) -> None:
    value = float(role == "first")
    state = {
        name: torch.full(shape, value, dtype=torch.bfloat16)
        for name, shape in shapes.llama(size).items()
    }
    if role == "first" and kind == "ours":
        ckpt = tiepoint.Checkpointer(folder, rescue=True)
        ckpt.snapshot("timed", state)
    elif role == "first":
        state_dict_saver.save(state, checkpoint_id=folder)
    print("ready", flush=True)
    input()
    if kind == "ours":
        with tiepoint.Checkpointer(folder) as ckpt:
            ckpt.load("latest", state)
    else:
        state_dict_loader.load(state, checkpoint_id=folder)
    end = time.monotonic()
    if not all(tensor.flatten()[-1] == 1 for tensor in state.values()):
        raise AssertionError("the state was not restored")
    print(end)


if __name__ == "__main__":
    _work(sys.argv[1], sys.argv[2], float(sys.argv[3]), sys.argv[4])
