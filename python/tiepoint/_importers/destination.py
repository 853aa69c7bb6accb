"""The checkpoint that an import writes."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tiepoint import _native
from tiepoint._checkpointer import Checkpointer


@contextlib.contextmanager
def importing_into(
    run: str, sources: list[Path], options: dict[str, Any]
) -> Iterator[Checkpointer]:
    """A Checkpointer of this process alone, which leaves no new folder behind if it fails."""
    new_folders = _native.NewFolders.of_run(os.fsencode(run))
    try:
        with _as_private_as(sources), Checkpointer(run, rank=0, world_size=1, **options) as ckpt:
            yield ckpt
    except BaseException:
        new_folders.remove_if_empty()
        raise


@contextlib.contextmanager
def _as_private_as(sources: list[Path]) -> Iterator[None]:
    """Tightens the umask, so that nobody may read the checkpoint who may not read each source."""
    withheld = 0
    for mode in (source.stat().st_mode for source in sources if source.exists()):
        withheld |= (0 if mode & stat.S_IRGRP else 0o070) | (0 if mode & stat.S_IROTH else 0o007)
    before = os.umask(withheld | 0o077)
    os.umask(before | withheld)
    try:
        yield
    finally:
        os.umask(before)
