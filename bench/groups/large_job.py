"""Declared ranks and discarding writers against the real coordinator. Run it in namespaces."""

from __future__ import annotations

import pickle
import re
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from bench import machine
from bench.results import Row

_RANKS = (1024, 4096, 16_384)


class _Save(NamedTuple):
    seconds: float
    in_store: float
    cpu_seconds: float
    size: float
    windows: float
    most_writers: float


class _Job(NamedTuple):
    first: _Save
    repeated: _Save
    planning: float
    peak_mib: int

    def summary(self) -> str:
        first, repeated = self.first, self.repeated
        return (
            f"{first.size / 1e12:.3g} TB in {first.windows:,.0f} windows; the store takes "
            f"{first.in_store:.3g} s; plan {self.planning:.3g} s; first save {first.seconds:.3g} s "
            f"with {first.cpu_seconds:.3g} CPU s, repeated {repeated.seconds:.3g} s with "
            f"{repeated.cpu_seconds:.3g}; peak {self.peak_mib} MiB; a rank sends to at most "
            f"{first.most_writers:.0f} writers"
        )


def _run(root: Path, ranks: int) -> _Job:
    with machine.daemon(root, "--coordinate-only") as daemon:
        lines = machine.output(
            machine.PROGRAMS / "bench/programs/large_job/large_job",
            f"--coordinator={daemon.url.removeprefix('grpc://')}",
            *(f"--pid={daemon.pid}", f"--root={root}", f"--ranks={ranks}"),
        ).splitlines()
        peak = machine.peak_mib(daemon.pid)
    first, repeated = (_Save(*map(float, line.split())) for line in lines)
    planning = float(re.findall(r"planned in ([\d.]+) s", daemon.log.read_text())[0])
    return _Job(first, repeated, planning, peak)


def _rows() -> list[Row]:
    machine.output("ip", "link", "set", "lo", "up")
    with tempfile.TemporaryDirectory() as folder:
        # Without a limit, it takes sparse files of any size.
        machine.output("mount", "-t", "tmpfs", "-o", "size=0", "sparse", folder)
        try:
            jobs = {ranks: _run(Path(folder, str(ranks)), ranks) for ranks in _RANKS}
        finally:
            machine.output("umount", "--lazy", folder)
    job = jobs[_RANKS[-1]]
    details = {f"{ranks} ranks": one.summary() for ranks, one in jobs.items()}
    return [
        Row("large_first_save", [job.first.seconds], limit=[job.first.in_store], details=details),
        Row("large_plan", [job.planning]),
        Row("large_memory", [job.peak_mib * 2**20 / 1e9], unit="GB"),
        Row("large_repeated_cpu", [job.repeated.cpu_seconds]),
    ]


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(pickle.dumps(_rows()))
