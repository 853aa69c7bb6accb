"""What rescue="hosts" costs a group of five hosts in time and in memory, beside rescue=True."""

from __future__ import annotations

import dataclasses
import functools
import shutil
import statistics
import time
from multiprocessing.connection import Connection
from typing import Literal

import torch.distributed as dist

import tiepoint
from bench import jobs, loops, machine, network, shapes, workload
from bench.results import Row, Times, median
from bench.settings import Settings

_HOSTS = 5
_PASSES_PER_STEP = 24
_STEPS_PER_RUN = 2
# Until then, the two buffers and the two parities are still getting their pages.
_WARM_SNAPSHOTS = 3

_Rescue = bool | Literal["hosts"]


@dataclasses.dataclass
class _Step:
    number: int
    seconds: float
    pause: float
    is_taken: bool
    shared_bytes: float
    private_bytes: float


def _train(settings: Settings, rescue: _Rescue, line: Connection) -> None:
    state, run = workload.numbered(shapes.llama(settings.size)), settings.folder / "run"
    passes = workload.training_passes(_PASSES_PER_STEP * settings.size)
    step = 0
    with tiepoint.Checkpointer(run, rescue=rescue) as ckpt:
        while line.recv():
            step += 1
            start = time.monotonic()
            workload.renumber(state, step)
            passes()
            called = time.monotonic()
            is_taken = not rescue or ckpt.snapshot(f"step-{step}", state, step=step)
            line.send((step, start, called, time.monotonic(), is_taken))
    last_taken = line.recv()
    if rescue:
        workload.renumber(state, 0)
        dist.barrier()
        with tiepoint.Checkpointer(run) as ckpt:
            ckpt.load("latest", state)
        workload.check_numbered(state, last_taken)
    line.send("checked")


def _measure(settings: Settings, hosts: list[network.Host], rescue: _Rescue) -> list[_Step]:
    def step() -> _Step:
        job.send(True)
        numbers, starts, calls, ends, taken = zip(*job.receive(), strict=True)
        # A rank that hears of the last parity later than the others skips alone.
        is_taken = all(taken)
        pause = max(end - call for call, end in zip(calls, ends, strict=True))
        keepers = jobs.keepers()
        shared = machine.memory_file_bytes([*job.pids, *keepers])
        private = sum(machine.status(pid, "RssAnon") for pid in keepers) * 1024
        seconds = max(ends) - min(starts)
        return _Step(numbers[0], seconds, pause, is_taken, shared / _HOSTS, private / _HOSTS)

    with jobs.Job(settings.folder, hosts, functools.partial(_train, settings, rescue)) as job:
        for _ in range(_WARM_SNAPSHOTS if rescue else 1):
            while not step().is_taken:
                pass
        steps = [step() for _ in range(_STEPS_PER_RUN * settings.runs)]
        while not any(one.is_taken for one in steps):
            steps.append(step())
        job.send(False)
        job.send(max(one.number for one in steps if one.is_taken))
        job.receive()
    jobs.await_keepers()
    shutil.rmtree(settings.folder / "run")
    if rescue is True and not all(one.is_taken for one in steps):
        raise AssertionError("a snapshot was skipped without parity")
    return steps


def costs(settings: Settings) -> list[Row]:
    loops.import_all(with_peers=False)
    with network.Network(network.MEGABITS) as net:
        hosts = [net.add_host() for _ in range(_HOSTS)]
        rescues: tuple[_Rescue, ...] = (False, True, "hosts")
        alone, plain, parity = (_measure(settings, hosts, rescue) for rescue in rescues)

    def without_warm_up(values: Times) -> Times:
        return [values[0], *values]

    def seconds(steps: list[_Step]) -> Times:
        """Means, since a step that skips its snapshot is shorter."""
        starts = range(0, len(steps), _STEPS_PER_RUN)
        runs = [steps[start : start + _STEPS_PER_RUN] for start in starts]
        return without_warm_up([statistics.mean(one.seconds for one in run) for run in runs])

    def pauses(steps: list[_Step]) -> Times:
        return without_warm_up([one.pause for one in steps if one.is_taken])

    pieces = shapes.total_bytes(shapes.llama(settings.size)) / _HOSTS
    skipped = sum(not one.is_taken for one in parity)
    timing = {
        "a step without snapshots, s": round(median(seconds(alone)), 2),
        "a host's state on its link, s": round(network.seconds_on_link(pieces), 2),
        "snapshots skipped": f"{skipped} of {len(parity)}, or {skipped / len(parity):.0%}",
    }
    most = max(parity, key=lambda one: one.shared_bytes + one.private_bytes)
    memory = {
        "shared, MB": round(most.shared_bytes / 1e6),
        "the keeper's own, MB": round(most.private_bytes / 1e6),
        "with rescue=True": f"{(plain[-1].shared_bytes + plain[-1].private_bytes) / pieces:.2f}x",
    }
    total = (most.shared_bytes + most.private_bytes) / 1e6
    return [
        Row("parity_step", seconds(parity), limit=seconds(plain), details=timing),
        Row("parity_pause", pauses(parity), limit=pauses(plain)),
        Row("parity_memory", [total], limit=[pieces / 1e6], details=memory, unit="MB"),
    ]
