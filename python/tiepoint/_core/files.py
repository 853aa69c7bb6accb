"""Moving files that may be somebody else's, without losing one."""

from __future__ import annotations

import itertools
import os
from pathlib import Path


def is_real_folder(path: Path) -> bool:
    return os.path.isdir(path) and not path.is_symlink()


def displace(path: Path, wanted: Path | None = None) -> str:
    """Renames what cannot have the `wanted` name, by default its own, as the store would.

    Returns the warning, which is best issued once the work is done, as it may be raised.
    """
    wanted = wanted or path
    endings = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    names = (wanted.with_name(f"{wanted.name}.replaced{ending}") for ending in endings)
    free = next(name for name in names if not os.path.lexists(name))
    path.rename(free)
    return f"{str(wanted)!r} was in the way of what has been written; it is now {free.name!r}"


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
