"""Saves from four hosts without a daemon to a real CephFS, which each has mounted for itself."""

from __future__ import annotations

import functools
import itertools
import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch.distributed as dist

import tiepoint
from bench import jobs, peers, shapes, timing, workload
from bench.ceph_server import CephServer
from bench.results import Row
from bench.settings import Settings
from bench.testbed import Cluster, until

_HOSTS = 4
_MOUNT = Path("/mnt/shared")
_TINY: shapes.Shapes = {f"layers.{number}.weight": (64, 64) for number in range(8)}
# A tiny save is short, and so its time varies more.
_MORE_TINY_RUNS = 4
_WINDOW, _WRITES_AT_ONCE = 4 << 20, 4


def _ours(
    checkpointer: tiepoint.Checkpointer, state: workload.State, *, deletes: bool = True
) -> timing.Contender:
    steps = itertools.count(1)

    def run() -> float:
        step = next(steps)
        name = f"step-{step}"
        workload.renumber(state, step)
        seconds = timing.timed(lambda: checkpointer.save(name, state))()
        for tensor in state.values():
            tensor.to_local().zero_()
        checkpointer.load(name, state)
        workload.check_numbered(state, step)
        if deletes:
            timing.on_first_rank(lambda: checkpointer.delete(name))
        return seconds

    return run


def _bare(size: int) -> timing.Contender:
    """Each host writes its part to a file of its own, past the page cache, and syncs it."""
    path, window = _MOUNT / f"bare-{dist.get_rank()}", mmap.mmap(-1, _WINDOW)
    torch.frombuffer(window, dtype=torch.int64).random_()
    share = size // _HOSTS // mmap.PAGESIZE * mmap.PAGESIZE

    def write() -> None:
        file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)

        def write_window(offset: int) -> int:
            return os.pwrite(file, memoryview(window)[: share - offset], offset)

        with ThreadPoolExecutor(_WRITES_AT_ONCE) as threads:
            if sum(threads.map(write_window, range(0, share, _WINDOW))) != share:
                raise AssertionError("a write was short")
        os.fsync(file)
        os.close(file)

    return timing.timed(write, after=path.unlink)


def _tiny_rows(settings: Settings) -> list[Row]:
    state = workload.numbered(_TINY)
    with (
        tiepoint.Checkpointer(_MOUNT / "tiny") as checkpointer,
        tiepoint.Checkpointer(_MOUNT / "pruned", keep_last=1) as pruning,
    ):
        contenders = {"ours": _ours(checkpointer, state)}
        contenders["pruning"] = _ours(pruning, state, deletes=False)
        if settings.peers:
            contenders["peer"] = peers.dcp_sharded(_MOUNT / "peer", lambda: state)
        times = timing.in_turn(contenders, _MORE_TINY_RUNS * settings.runs)
    return [
        Row("save_cephfs_tiny", times["ours"], times["peer"]),
        # The peer removes nothing in its time.
        Row("save_cephfs_tiny_and_prune", times["pruning"], times["peer"]),
    ]


def _large_row(settings: Settings, server: CephServer) -> Row:
    # As many bytes in bf16 as those have in fp32.
    narrow = shapes.narrow_llama(settings.size)
    sizes = {name: (*shape[:-1], 2 * shape[-1]) for name, shape in narrow.items()}
    state = workload.numbered(sizes)

    def is_empty() -> bool:
        return server.stored_bytes() < 16 * _WINDOW

    def on_an_empty_disk(contender: timing.Contender) -> float:
        """Ceph frees a removed file's room some seconds later, which would slow the next run."""
        timing.on_first_rank(lambda: until(is_empty, "Ceph to free the last run's files"))
        return contender()

    with tiepoint.Checkpointer(_MOUNT / "large") as checkpointer:
        contenders = {"ours": _ours(checkpointer, state), "limit": _bare(shapes.total_bytes(sizes))}
        if settings.peers:
            contenders["peer"] = peers.dcp_sharded(_MOUNT / "peer", lambda: state)
        times = timing.in_turn(
            {name: functools.partial(on_an_empty_disk, one) for name, one in contenders.items()},
            settings.runs,
        )
    return Row("save_cephfs", times["ours"], times["peer"], times["limit"])


def saves(settings: Settings) -> list[Row]:
    with Cluster(settings.folder) as cluster:
        server = CephServer(cluster)
        hosts = server.start_file_system(_HOSTS, at=str(_MOUNT))

        def work(line: Connection) -> None:
            line.send(_tiny_rows(settings))
            line.send(_large_row(settings, server))

        with jobs.Job(settings.folder, hosts, work) as job:
            return [*job.receive()[0], job.receive()[0]]
