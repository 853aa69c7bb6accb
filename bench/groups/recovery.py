"""How soon a job trains again after a kill, or after the loss of a host."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import random
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

from bench import flash_checkpoint, jobs, loops, machine, network, shapes, timing, workload
from bench.cgroups import Throttle
from bench.results import Row, Times, median
from bench.settings import Settings
from bench.workload import State

_PASSES_PER_STEP = 6
_OTHER_RANKS = 3
_SLOW_BYTES_PER_SECOND = 100_000_000
# A job is killed in the step after these. By then its slow first snapshots are behind it.
_STEPS = 4
# With a lost host, a step's length over the time that a host's state needs on its link.
_STEP_OVER_LINK = 1.5


@dataclasses.dataclass
class _Resumed:
    """The seconds count from the kill until the last rank has got there."""

    step: int
    killed: float
    connected: float
    loaded: float
    trained: float


class _Restart(contextlib.ExitStack):
    """A job that has made its steps, and the next, whose ranks have their tensors and wait."""

    def __init__(self, settings: Settings, kind: str, **options: Any) -> None:
        super().__init__()
        self._size, self._kind, self._options = settings.size, kind, options
        self._folder = settings.folder / "restart"
        self.run = self._folder / "run"

    def start(
        self,
        first: int | Sequence[network.Host],
        following: int | Sequence[network.Host],
        step_seconds: float = 0,
    ) -> None:
        self._folder.mkdir()
        self.callback(os.sync)
        self.callback(shutil.rmtree, self._folder)
        self.callback(jobs.await_keepers)
        if self._kind == "DLRover":
            self.enter_context(flash_checkpoint.agent_of_next_jobs())
        self._next = self.enter_context(jobs.Job(self._folder, following, self._resume))
        self._next.receive()
        train = functools.partial(self._train, step_seconds)
        self._first = self.enter_context(jobs.Job(self._folder, first, train))
        self._first.receive()
        self.pids = self._first.pids + self._next.pids

    def kill_and_resume(
        self, also: Sequence[int] = (), once_loaded: Callable[[], object] = int
    ) -> _Resumed:
        start = time.monotonic()
        self._first.kill(also)
        killed = time.monotonic()
        self._next.send("go")
        steps, from_memory, connected, loaded = zip(*self._next.receive(), strict=True)
        once_loaded()
        trained = self._next.receive()
        (step,) = set(steps)
        # After the long wait for a lost host, the rescue's commit may be the quicker.
        if not step or (self._kind != "DCP" and not also and not all(from_memory)):
            raise AssertionError(f"{self._kind} has not resumed from memory, at step {step}")
        self._next.send("check")
        self._next.receive()
        ends = killed, max(connected), max(loaded), max(trained)
        return _Resumed(step, *(end - start for end in ends))

    def await_rescue(self, step: int) -> None:
        self._next.kill()
        jobs.await_keepers()
        if self._kind == "ours" and not (self.run / f"step-{step}").is_dir():
            raise AssertionError("the rescue has not been committed")

    def _connect(self, state: State) -> loops.Loop:
        if self._kind == "DCP":
            return loops.Dcp(self.run, state, _STEPS)
        if self._kind == "DLRover":
            return loops.Dlrover(self.run, state)
        return loops.Ours(self.run, state, **self._options)

    def _train(self, step_seconds: float, line: Connection) -> None:
        state = workload.numbered(shapes.llama(self._size))
        loop = self._connect(state)
        for step in range(loop.resume() + 1, _STEPS + 1):
            workload.renumber(state, step)
            time.sleep(step_seconds)
            loop.end_step(step)
        loop.wait()
        line.send("trained")
        line.recv()

    def _resume(self, line: Connection) -> None:
        state = workload.numbered(shapes.llama(self._size))
        # Fewer ranks share the same work.
        share = shapes.RANKS / int(os.environ["WORLD_SIZE"])
        train = workload.training_passes(_PASSES_PER_STEP * self._size * share)
        line.send("waiting")
        line.recv()
        loop = self._connect(state)
        connected = time.monotonic()
        step = loop.resume()
        line.send((step, loop.is_from_memory, connected, time.monotonic()))
        train()
        line.send(time.monotonic())
        line.recv()
        workload.check_numbered(state, step)
        line.send("checked")
        line.recv()


def _breakdown(runs: list[_Resumed]) -> str:
    parts = {
        "the ranks' exit": [run.killed for run in runs],
        "connect": [run.connected - run.killed for run in runs],
        "load": [run.loaded - run.connected for run in runs],
        "step": [run.trained - run.loaded for run in runs],
    }
    return ", ".join(f"{name} {median(times):.2f} s" for name, times in parts.items())


def _after_kill(settings: Settings, kind: str, ranks: int, disk: Throttle | None) -> _Resumed:
    with _Restart(settings, kind) as restart:
        restart.start(shapes.RANKS, ranks)
        if disk:
            disk.add([*restart.pids, *jobs.keepers()])
            if kind == "DCP":
                machine.evict(restart.run)
        before = disk.passed_bytes() if disk else 0
        with disk.limited(_SLOW_BYTES_PER_SECOND) if disk else contextlib.nullcontext():
            resumed = restart.kill_and_resume()
        restart.await_rescue(resumed.step)
        size = shapes.total_bytes(shapes.llama(settings.size))
        if disk and kind != "DLRover" and disk.passed_bytes() - before < size:
            raise AssertionError(f"the bytes of {kind} have not gone through the throttle")
    if resumed.step != _STEPS:
        raise AssertionError(f"{kind} has resumed from step {resumed.step}")
    return resumed


def after_kill(settings: Settings) -> list[Row]:
    """From the kill of all ranks until the next ones, which have been waiting, end a step."""
    loops.import_all(with_peers=settings.peers)
    with contextlib.ExitStack() as exits:
        # A row's peer comes second.
        cases: dict[str, tuple[list[str], int, Throttle | None]] = {
            "resume_after_kill": (["ours", "DLRover", "DCP"], shapes.RANKS, None),
            "resume_resized": (["ours", "DCP"], _OTHER_RANKS, None),
        }
        try:
            disk = exits.enter_context(Throttle(settings.folder))
            cases["resume_slow_disk"] = (["ours", "DLRover", "DCP"], shapes.RANKS, disk)
        except OSError as error:
            print(f"resume_slow_disk is left out, for lack of a throttle: {error}", file=sys.stderr)
        results = timing.in_turn(
            {
                f"{name} {kind}": functools.partial(_after_kill, settings, kind, ranks, throttle)
                for name, (kinds, ranks, throttle) in cases.items()
                for kind in (kinds if settings.peers else kinds[:1])
            },
            settings.runs,
        )

    def seconds(name: str, kind: str) -> Times:
        return [run.trained for run in results[f"{name} {kind}"]]

    rows: list[Row] = []
    for name, (kinds, _, _) in cases.items():
        limit = rows[0].ours if rows else []
        row = Row(name, seconds(name, "ours"), seconds(name, kinds[1]), limit)
        row.other_peers = {kind: seconds(name, kind) for kind in kinds[2:] if settings.peers}
        row.details = {
            f"the parts for {kind}": _breakdown(runs)
            for kind in kinds
            if (runs := results[f"{name} {kind}"])
        }
        rows.append(row)
    return rows


def after_lost_host(settings: Settings) -> list[Row]:
    """Until the next job has the state, on the three other hosts and a spare one."""
    loops.import_all(with_peers=False)
    lost_bytes = shapes.total_bytes(shapes.llama(settings.size)) / shapes.RANKS
    link_seconds = network.seconds_on_link(lost_bytes)
    step_seconds = _STEP_OVER_LINK * link_seconds
    chance = random.Random(0)
    traffic: list[list[float]] = []

    def lose(kind: str, *, is_silent: bool = False) -> _Resumed:
        with network.Network(network.MEGABITS) as net:
            *hosts, spare = (net.add_host() for _ in range(shapes.RANKS + 1))
            lost = hosts[len(traffic) % len(hosts)]
            following = [spare if host is lost else host for host in hosts]
            received: list[list[int]] = []

            def count() -> None:
                received.append([host.received() for host in following])

            with _Restart(settings, kind, rescue="hosts") as restart:
                restart.start(hosts, following, step_seconds if kind == "ours" else 0)
                time.sleep(chance.random() * step_seconds if kind == "ours" else 0)
                keepers = jobs.keepers(lost)
                if kind == "ours" and not keepers:
                    raise AssertionError("the host has no keeper")
                count()
                lost.set_connected(not is_silent)
                resumed = restart.kill_and_resume(keepers, count)
                restart.await_rescue(resumed.step)
        if kind == "ours":
            traffic.append(
                [(late - early) / lost_bytes for early, late in zip(*received, strict=True)]
            )
        return resumed

    kinds = ["ours", "DCP"] if settings.peers else ["ours"]
    results = timing.in_turn({kind: functools.partial(lose, kind) for kind in kinds}, settings.runs)
    details = {
        "the link": f"{network.MEGABITS} Mbit/s, for {lost_bytes / 1e6:.0f} MB that were lost",
        "the parts": _breakdown(results["ours"]),
        "received by all hosts, over the lost bytes": round(median([*map(sum, traffic)]), 2),
        "the same for the busiest": round(median([*map(max, traffic)]), 2),
    }
    silent = lose("ours", is_silent=True)
    details["once with a host that falls silent, s"] = round(silent.loaded, 2)
    ours, peer = ([run.loaded for run in results[kind]] for kind in ("ours", "DCP"))
    steps: Times = [_STEPS + 1 - run.step for run in (*results["ours"], silent)]
    return [
        Row("resume_lost_host", ours, peer, [link_seconds], details=details),
        Row("lost_host_steps", steps, details={"a step, s": round(step_seconds, 2)}, unit="steps"),
    ]
