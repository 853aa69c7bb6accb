"""Control groups (version 1) below those of this process: a slow disk, and shared cores."""

from __future__ import annotations

import contextlib
import os
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

_Self = TypeVar("_Self", bound="Group")
_UNLIMITED = 10**12


class Group:
    """Raises an OSError if this machine or this user cannot make one."""

    def __init__(self, controller: str) -> None:
        lines = Path("/proc/self/cgroup").read_text().splitlines()
        own = dict(line.split(":", 2)[1:] for line in lines).get(controller)
        if own is None:
            raise OSError(f"there is no {controller} cgroup of version 1")
        self._group = Path(f"/sys/fs/cgroup/{controller}{own}/tiepoint-bench-{uuid.uuid4().hex}")
        self._group.mkdir()

    def add(self, pids: Iterable[int]) -> None:
        for pid in pids:
            (self._group / "cgroup.procs").write_text(str(pid))

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        for pid in (self._group / "cgroup.procs").read_text().split():
            with contextlib.suppress(ProcessLookupError):
                (self._group.parent / "cgroup.procs").write_text(pid)
        self._group.rmdir()


@contextlib.contextmanager
def cores_as_in_a_container() -> Iterator[None]:
    """Outside any CPU group, the kernel may give each session an equal share whatever its nice
    value, and a keeper has a session of its own. A container or a Slurm step is such a group."""
    with contextlib.ExitStack() as exits:
        with contextlib.suppress(OSError):
            exits.enter_context(Group("cpu")).add([os.getpid()])
        yield


class Throttle(Group):
    """Of the folder's disk."""

    def __init__(self, folder: Path) -> None:
        number = folder.stat().st_dev
        device = Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}").resolve(strict=True)
        disk = device.parent if (device / "partition").exists() else device
        self._disk = (disk / "dev").read_text().strip()
        super().__init__("blkio")
        try:
            self._set(_UNLIMITED)
        except OSError:
            self._group.rmdir()
            raise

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

    def _set(self, bytes_per_second: int) -> None:
        for kind in ("read", "write"):
            limit = self._group / f"blkio.throttle.{kind}_bps_device"
            limit.write_text(f"{self._disk} {bytes_per_second}")
