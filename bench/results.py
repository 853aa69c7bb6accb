"""What the benchmarks measure, and the targets that they are held against."""

from __future__ import annotations

import dataclasses
import statistics
from typing import Any

# Seconds for each run, the first of which is the warm-up.
Times = list[float]


def median(times: Times) -> float:
    return statistics.median(times[1:] or times)


def fastest(*candidates: Times) -> Times:
    return min(candidates, key=median)


@dataclasses.dataclass
class Row:
    name: str
    ours: Times
    peer: Times = dataclasses.field(default_factory=list)
    limit: Times = dataclasses.field(default_factory=list)
    other_peers: dict[str, Times] = dataclasses.field(default_factory=dict)
    details: dict[str, Any] = dataclasses.field(default_factory=dict)
    # Of `ours` and `limit`, if they are not seconds.
    unit: str = ""

    def speedup(self) -> float | None:
        return median(self.peer) / median(self.ours) if self.peer else None

    def over_limit(self) -> float | None:
        return median(self.ours) / median(self.limit) if self.limit else None


@dataclasses.dataclass(frozen=True)
class Target:
    speedup: float | None = None
    over_limit: float | None = None
    # For every run, in the row's unit.
    at_most: float | None = None
    # Else the limit is another row of ours, or training alone.
    has_physical_limit: bool = True

    def met(self, row: Row) -> bool | None:
        """None if the run lacks what it takes to tell."""
        speedup, over_limit = row.speedup(), row.over_limit()
        if self.over_limit and over_limit and over_limit > self.over_limit:
            return False
        if self.at_most and max(row.ours) > self.at_most:
            return False
        if self.speedup is None:
            return True
        if speedup is None:
            return None
        # A fast peer can put the target past the limit. Then being close to the limit meets it.
        if self.has_physical_limit and over_limit and speedup * over_limit < self.speedup:
            return over_limit <= 1.2 or speedup >= self.speedup
        return speedup >= self.speedup


TARGETS = {
    "save_mpi": Target(over_limit=1.5),
    "save_unified": Target(10, 1.2),
    "save_unified_columns": Target(15, 1.5),
    "save_tmpfs": Target(over_limit=1.2),
    "small_tensor": Target(at_most=10),
    "save_vs_sharded": Target(2),
    "save_grpc": Target(5, 1.25),
    "async_stall": Target(2.5),
    "load": Target(3, 1.2),
    "load_reshard": Target(2, 1.5),
    "load_one": Target(1),
    "overlap_stall": Target(50),
    "async_first_stall": Target(over_limit=1.3),
    "save_hosts": Target(1.2),
    "save_hosts_two_ranks": Target(1.2),
    "save_cephfs": Target(2),
    "save_cephfs_tiny": Target(0.5),
    "save_paced_ranks": Target(6),
    "plan": Target(10),
    "large_first_save": Target(over_limit=1.2),
    "large_plan": Target(at_most=5),
    "large_memory": Target(at_most=4),
    "large_repeated_cpu": Target(at_most=5),
    "save_s3": Target(over_limit=1.3),
    "save_four_writers": Target(3.4),
    "save_experts": Target(over_limit=1.15),
    "save_names_function": Target(over_limit=1.15),
    "save_jax": Target(2),
    "load_jax": Target(3),
    "snapshot": Target(over_limit=1.3),
    "snapshot_description": Target(4),
    "snapshot_description_experts": Target(4),
    "resume_after_kill": Target(1),
    "resume_slow_disk": Target(1, 1.2, has_physical_limit=False),
    "resume_resized": Target(over_limit=1.5),
    "resume_lost_host": Target(over_limit=2),
    "lost_host_steps": Target(at_most=2),
    "parity_pause": Target(over_limit=1.1),
    "parity_memory": Target(over_limit=2.6),
    "goodput": Target(1, has_physical_limit=False),
    "copy": Target(over_limit=1.3),
    "copy_s3": Target(over_limit=1.3),
    "average": Target(over_limit=1.5),
    "stats": Target(over_limit=1.5),
    "save_long_run": Target(over_limit=4),
    "follow_folder": Target(at_most=0.02),
    "follow_daemon": Target(at_most=0.02),
}
