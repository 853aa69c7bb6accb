"""What snapshots cost a job."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable

import torch.distributed as dist

import tiepoint
from bench import flash_checkpoint, peers, timing, workload
from bench.results import Row, Times, fastest, median
from bench.settings import Settings
from bench.workload import State

_STEPS = 3
_PASSES_PER_STEP = 6


def snapshots(settings: Settings, state: State, size: int) -> list[Row]:
    """On each rank. `size` is the bytes of all ranks."""
    train = workload.training_passes(_PASSES_PER_STEP * settings.size)
    saver = peers.DcpAsync(settings.folder / "peer", state, cached=True)

    def loop(take: Callable[[], object], end: Callable[[], object] = int) -> timing.Contender:
        def work() -> None:
            for step in range(_STEPS):
                train()
                if step > 0:
                    end()
                take()
            end()

        return timing.timed(work)

    with contextlib.ExitStack() as exits:
        ckpt = exits.enter_context(tiepoint.Checkpointer(settings.folder / "run", rescue=True))

        def take() -> None:
            if not ckpt.snapshot("timed", state):
                raise AssertionError("a snapshot was skipped")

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
            if dist.get_rank() == 0:
                exits.enter_context(flash_checkpoint.agent(os.environ))
            flash = flash_checkpoint.Snapshots(settings.folder / "flash", state)
            contenders["DLRover"] = timing.timed(flash.take, after=flash.check)
            contenders["DLRover each"] = loop(flash.take)
        times = timing.in_turn(contenders, settings.runs)

    def added(name: str) -> Times:
        return [(seconds - median(times["alone"])) / _STEPS for seconds in times[name]]

    details = {"a step alone, s": round(median(times["alone"]) / _STEPS, 2)}
    memcpy = fastest(times["memcpy 2"], times["memcpy 8"])
    one = Row("snapshot", times["one"], times["peer"], memcpy)
    each = Row("snapshot_slowdown", added("each"), added("peer each"), details=details)
    if settings.peers:
        one.other_peers["DLRover"] = times["DLRover"]
        each.other_peers["DLRover"] = added("DLRover each")
    return [one, each]
