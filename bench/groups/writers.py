"""One writer against four, with every process on a host of its own and all links equally slow."""

from __future__ import annotations

import hashlib
import math
import pickle
import shutil
import sys
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

import tiepoint
from bench import machine, network, shapes
from bench.results import Row, Times

_MEGABITS = 250
_SHARE = 0.2  # of the workload


def _be_rank(rank: int, size: float) -> None:
    """Saves to each target that it is told."""
    random = np.random.default_rng(rank)
    state = {}
    for name, shape in shapes.llama(size).items():
        own = (shape[0] // shapes.RANKS, *shape[1:])
        rows = np.frombuffer(random.bytes(2 * math.prod(own)), np.uint16).reshape(own)
        state[name] = tiepoint.Shard(rows, shape, (rank * own[0], *(0 for _ in shape[1:])))
    joined = {}
    for target in map(str.strip, sys.stdin):
        if target not in joined:
            joined[target] = tiepoint.Checkpointer(target, rank=rank, world_size=shapes.RANKS)
        joined[target].save("timed", state)
        print("saved", flush=True)


def _measure(folder: Path, size: float, runs: int) -> Row:
    times: defaultdict[int, Times] = defaultdict(list)
    digests, pids = set(), {}
    with network.Network(_MEGABITS) as hosts:
        coordinators = {count: hosts.add_host() for count in (1, 4)}
        for count, host in coordinators.items():
            pids[count] = host.daemon(folder, "--coordinate-only").pid
            for _ in range(count):
                hosts.add_host().daemon(folder, f"--writer-of={host.address}:{network.PORT}")
        ranks = [
            hosts.add_host().start(sys.executable, "-m", "bench.groups.writers", rank, size)
            for rank in range(shapes.RANKS)
        ]
        for _ in range(runs + 1):
            for count, host in coordinators.items():
                start = time.monotonic()
                network.tell(ranks, f"grpc://{host.address}:{network.PORT}/run")
                if any(network.answer(rank) != "saved" for rank in ranks):
                    raise AssertionError("a rank failed")
                times[count].append(time.monotonic() - start)
                saved = folder / "run/timed"
                digests.add(hashlib.sha256((saved / "model.safetensors").read_bytes()).digest())
                shutil.rmtree(saved)
        through_coordinator = coordinators[4].received() // (runs + 1)
        coordinating = machine.cpu_seconds(pids[4]) / (runs + 1)
    if len(digests) != 1:
        raise AssertionError("the bytes depend on the writers")
    payload = shapes.total_bytes(shapes.llama(size))
    details = {
        "MB": round(payload / 1e6),
        "each link, Mbit/s": _MEGABITS,
        "what the coordinator receives in a save, kB": through_coordinator // 1000,
        "the coordinator's CPU time in a save, ms": round(coordinating * 1000),
    }
    four_links = [payload * 8 / (4 * _MEGABITS * 1e6)]
    return Row("save_four_writers", times[4], times[1], four_links, details=details)


if __name__ == "__main__":
    if len(sys.argv) == 3:
        _be_rank(int(sys.argv[1]), float(sys.argv[2]))
    else:
        exchange = Path(sys.argv[1])
        settings = pickle.loads(exchange.read_bytes())
        row = _measure(settings.folder / "root", settings.size * _SHARE, settings.runs)
        exchange.write_bytes(pickle.dumps([row]))
