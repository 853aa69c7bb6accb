"""What an asynchronous save costs a training loop with AdamW, with and without overlap."""

from __future__ import annotations

import functools
import time
from collections import defaultdict
from collections.abc import Callable

from torch.distributed.checkpoint.state_dict import get_state_dict

import tiepoint
from bench import peers, timing, workload
from bench.results import Row, Times, median
from bench.settings import Settings
from bench.workload import State


def _clear(ckpt: tiepoint.Checkpointer) -> None:
    ckpt.wait()
    timing.on_first_rank(lambda: ckpt.delete("timed"))


def measure(settings: Settings, state: State, target: str) -> list[Row]:
    """`state` is the parameters, which are a third of what is saved."""
    module, optimizer = workload.with_adam(state)
    passes = workload.training_passes(12 * settings.size)
    stalls: defaultdict[str, Times] = defaultdict(list)

    def loop(
        name: str, start: Callable[[], object], *ends: Callable[[], object]
    ) -> timing.Contender:
        """A stall is the call and the step, which has no gradients and so only runs its hooks."""
        wait, clear = ends

        def work() -> None:
            begun = time.monotonic()
            start()
            called = time.monotonic()
            passes()
            passed = time.monotonic()
            optimizer.step()
            stall = called - begun + time.monotonic() - passed
            wait()
            stalls[name].append(max(timing.gather(stall)))

        return timing.timed(work, after=clear)

    def theirs(name: str, *, cached: bool) -> timing.Contender:
        both = dict(zip(("model", "optimizer"), get_state_dict(module, optimizer), strict=True))
        saver = peers.DcpAsync(settings.folder / "peer", both, cached=cached)
        return loop(name, saver.start, saver.wait, saver.clear)

    with tiepoint.Checkpointer(target) as ckpt:

        def start() -> None:
            ckpt.save_async("timed", module, optimizer=optimizer, overlap=True)

        clear = functools.partial(_clear, ckpt)
        ckpt.prepare(module, optimizer=optimizer)
        contenders = {
            "alone": loop("alone", int, int, int),
            "ours": loop("ours", start, ckpt.wait, clear),
        }
        if settings.peers:
            contenders |= {
                "peer": theirs("peer", cached=False),
                "cached": theirs("cached", cached=True),
            }
        times = timing.in_turn(contenders, settings.runs)

    def added(name: str) -> Times:
        return [seconds - median(times["alone"]) for seconds in times[name]]

    def cached(values: Times) -> dict[str, Times]:
        return {"DCP's cached stager": values} if values else {}

    details = {"the loop alone, s": round(median(times["alone"]), 2)}
    return [
        Row("overlap_stall", stalls["ours"], stalls["peer"], [], cached(stalls["cached"])),
        Row("overlap_slowdown", added("ours"), added("peer"), [], cached(added("cached")), details),
    ]


def first_save(settings: Settings, state: State, target: str) -> list[Row]:
    """Each run is a new job. Its first stall is held against the median of the next three."""
    first, later = [], []
    for _ in range(settings.runs + 1):
        with tiepoint.Checkpointer(target) as ckpt:
            ckpt.prepare(state)
            time.sleep(4 * settings.size)
            start = functools.partial(ckpt.save_async, "timed", state)
            stall = timing.timed(start, after=functools.partial(_clear, ckpt))
            times = [stall() for _ in range(4)]
        first.append(times[0])
        later.append(median(times))
    return [Row("async_first_stall", first, limit=later)]
