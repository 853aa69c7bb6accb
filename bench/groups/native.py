"""The rows that C++ programs measure: saving from MPI ranks, and planning for many ranks."""

from __future__ import annotations

import math
import re
import threading
import time
from pathlib import Path

from bench import machine, shapes
from bench.results import Row, fastest, median
from bench.settings import Settings

_TENSORS = 1000


def save_mpi(settings: Settings) -> list[Row]:
    listing = settings.folder / "shapes.txt"
    listing.write_text(
        "".join(
            f"{name} {shape[0]} {math.prod(shape[1:])}\n"
            for name, shape in shapes.llama(settings.size).items()
        )
    )
    with machine.daemon(settings.folder / "mpi") as daemon:
        lines = machine.output(
            *("mpirun", "-n", shapes.RANKS, machine.PROGRAMS / "bench/programs/mpi_save"),
            f"--target={daemon.url}/run",
            f"--shapes={listing}",
            f"--scratch={settings.folder / 'limit'}",
            f"--runs={settings.runs + 1}",
        ).splitlines()
        details = {"daemon's peak, MiB": machine.peak_mib(daemon.pid)}
    ours, *limits = map(list, zip(*(map(float, line.split()) for line in lines), strict=True))
    return [Row("save_mpi", ours, limit=fastest(*limits), details=details)]


def _plan_through_daemon(root: Path, ranks: int, layouts: int) -> Row:
    with machine.daemon(root) as daemon:
        idle = machine.peak_mib(daemon.pid)
        threads = [0]
        done = threading.Event()

        def watch() -> None:
            while not done.wait(0.05):
                threads.append(machine.status(daemon.pid, "Threads"))

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            saves = machine.output(
                machine.PROGRAMS / "bench/programs/many_ranks",
                *(f"--target={daemon.url}/run", f"--ranks={ranks}", f"--tensors={_TENSORS}"),
                f"--layouts={layouts}",
            )
        finally:
            done.set()
            watcher.join()
        added = machine.peak_mib(daemon.pid) - idle
    whole = [float(line) for line in saves.split()]
    plans = [float(took) for took in re.findall(r"planned in ([\d.]+) s", daemon.log.read_text())]
    summary = (
        f"plan {median(plans[::2]):.3g} s, repeated {median(plans[1::2]):.2g} s; "
        f"whole save {median(whole[::2]):.3g} s, repeated {median(whole[1::2]):.3g} s; "
        f"daemon +{added} MiB, at most {max(threads)} threads"
    )
    return Row("plan", plans[::2], details={f"{ranks} ranks": summary})


def _time_dcp_planner(ranks: int) -> float:
    import torch
    from torch.distributed.checkpoint import default_planner, metadata, planner

    properties = metadata.TensorProperties(dtype=torch.int32)
    whole, row = torch.Size([ranks, 4]), torch.Size([1, 4])
    names = [f"model.layers.{number}.mlp.weight" for number in range(_TENSORS)]
    plans = []
    for rank in range(ranks):
        chunk = metadata.ChunkStorageMetadata(torch.Size([rank, 0]), row)
        data = planner.TensorWriteData(chunk, properties, whole)
        shard = planner.WriteItemType.SHARD
        items = [
            planner.WriteItem(metadata.MetadataIndex(name, chunk.offsets), shard, tensor_data=data)
            for name in names
        ]
        plans.append(planner.SavePlan(items, planner_data={}))
    start = time.monotonic()
    default_planner.DefaultSavePlanner().create_global_plan(plans)
    return time.monotonic() - start


def plan(settings: Settings) -> list[Row]:
    most = max(round(1024 * min(settings.size, 1)), 16)
    rows = [
        _plan_through_daemon(settings.folder / f"plan-{ranks}", ranks, settings.runs + 1)
        for ranks in (most // 16, most // 4, most)
    ]
    details = {name: text for row in rows for name, text in row.details.items()}
    # Once only, as it is slow.
    peer = [_time_dcp_planner(most)] if settings.peers else []
    return [Row("plan", rows[-1].ours, peer, details=details)]
