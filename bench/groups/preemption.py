"""What snapshots cost a job, and how soon it goes on after a kill."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import subprocess
import sys
import time
import uuid
from collections.abc import Callable
from pathlib import Path

import torch.distributed as dist
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.device_mesh import init_device_mesh

import tiepoint
from bench import flash_checkpoint, peers, shapes, timing, workload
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


def resume_after_kill(settings: Settings) -> list[Row]:
    """From the kill of all ranks until the next ones, which have been waiting, end a step."""

    def run(kind: str) -> float:
        folder = settings.folder / kind
        folder.mkdir()
        job = os.environ | {
            "TORCHELASTIC_RUN_ID": uuid.uuid4().hex,
            "WORLD_SIZE": str(shapes.RANKS),
            "LOCAL_WORLD_SIZE": str(shapes.RANKS),
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        with contextlib.ExitStack() as exits:

            def start(role: str, rank: int) -> subprocess.Popen[str]:
                process = subprocess.Popen(
                    [sys.executable, "-m", __name__, kind, str(folder), str(settings.size), role],
                    env=job | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
                exits.enter_context(process)
                exits.callback(process.kill)
                return process

            if kind == "DLRover":
                exits.enter_context(flash_checkpoint.agent(job))
            first = [start("first", rank) for rank in range(shapes.RANKS)]
            waiting = [start("next", rank) for rank in range(shapes.RANKS)]
            for process in first + waiting:
                assert process.stdout is not None and process.stdout.readline() == "ready\n"
            killed = time.monotonic()
            for process in first:
                process.kill()
            for process in first:
                process.wait()
            for process in waiting:
                print("go", file=process.stdin, flush=True)
            ends = [process.communicate()[0] for process in waiting]
            if any(process.returncode for process in waiting):
                raise AssertionError(f"a rank failed to resume with {kind}")
        shutil.rmtree(folder)
        os.sync()
        return max(map(float, ends)) - killed

    kinds = ["ours", "peer", "DLRover"] if settings.peers else ["ours"]
    times = timing.in_turn({kind: functools.partial(run, kind) for kind in kinds}, settings.runs)
    others = {kind: times[kind] for kind in kinds[2:]}
    return [Row("resume_after_kill", times["ours"], times["peer"], other_peers=others)]


def _work(kind: str, folder: Path, size: float, role: str) -> None:
    rank, run = int(os.environ["RANK"]), folder / "run"
    dist.init_process_group("gloo", (folder / role).as_uri(), rank=rank, world_size=shapes.RANKS)
    mesh = init_device_mesh("cpu", (shapes.RANKS,))
    state = workload.sharded(shapes.llama(size), workload.ROWS, mesh)
    for tensor in state.values():
        tensor.to_local().fill_(rank + 1 if role == "first" else 0)
    train = workload.training_passes(_PASSES_PER_STEP * size)
    if kind == "DLRover":
        flash_checkpoint.use_dlrover()
    if role == "first" and kind == "ours":
        ckpt = tiepoint.Checkpointer(run, rescue=True)
        ckpt.snapshot("timed", state)
    elif role == "first" and kind == "DLRover":
        flash_checkpoint.Snapshots(run, state).take()
    elif role == "first":
        state_dict_saver.save(state, checkpoint_id=run)
    print("ready", flush=True)
    input()
    with contextlib.ExitStack() as exits:
        if kind == "ours":
            exits.enter_context(tiepoint.Checkpointer(run)).load("latest", state)
        elif kind == "DLRover":
            flash_checkpoint.Snapshots(run, state).load()
        else:
            state_dict_loader.load(state, checkpoint_id=run)
        train()
        print(time.monotonic())
    if not all(tensor.to_local().eq(rank + 1).all() for tensor in state.values()):
        raise AssertionError("the state was not restored")
    dist.destroy_process_group()


if __name__ == "__main__":
    _work(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3]), sys.argv[4])
