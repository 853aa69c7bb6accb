"""A slow disk for some processes: a blkio cgroup (version 1) below that of this process."""

from __future__ import annotations

import contextlib
import os
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

_UNLIMITED = 10**12


class Throttle(contextlib.AbstractContextManager["Throttle"]):
    """Raises an OSError if this machine or this user cannot throttle the folder's disk."""

    def __init__(self, folder: Path) -> None:
        number = folder.stat().st_dev
        device = Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}").resolve(strict=True)
        disk = device.parent if (device / "partition").exists() else device
        self._disk = (disk / "dev").read_text().strip()
        lines = Path("/proc/self/cgroup").read_text().splitlines()
        own = dict(line.split(":", 2)[1:] for line in lines).get("blkio")
        if own is None:
            raise OSError("there is no blkio cgroup of version 1")
        self._group = Path(f"/sys/fs/cgroup/blkio{own}/tiepoint-bench-{uuid.uuid4().hex}")
        self._group.mkdir()
        try:
            self._set(_UNLIMITED)
        except OSError:
            self._group.rmdir()
            raise

    def add(self, pids: Iterable[int]) -> None:
        for pid in pids:
            (self._group / "cgroup.procs").write_text(str(pid))

    @contextlib.contextmanager
    def limited(self, bytes_per_second: int) -> Iterator[None]:
        """For reads, and again for writes."""
        self._set(bytes_per_second)
        try:
            yield
        finally:
            self._set(_UNLIMITED)

    def passed_bytes(self) -> int:
        """Read and written so far."""
        return int((self._group / "blkio.throttle.io_service_bytes").read_text().split()[-1])

    def __exit__(self, *_: object) -> None:
        # After a failure, a keeper may still be inside.
        for pid in (self._group / "cgroup.procs").read_text().split():
            with contextlib.suppress(ProcessLookupError):
                (self._group.parent / "cgroup.procs").write_text(pid)
        self._group.rmdir()

    def _set(self, bytes_per_second: int) -> None:
        for kind in ("read", "write"):
            limit = self._group / f"blkio.throttle.{kind}_bps_device"
            limit.write_text(f"{self._disk} {bytes_per_second}")
