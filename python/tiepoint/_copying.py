"""`tiepoint cp` and `tiepoint amend`, from Python. Each is a Reader's method, for a path."""

from __future__ import annotations

from collections.abc import Generator
from typing import Literal

from tiepoint._core import arguments as _arguments
from tiepoint._core.checkpoint_path import CheckpointPath
from tiepoint._reader import Reader
from tiepoint._results import Info


def copy(
    checkpoint: _arguments.Target,
    target: _arguments.Target,
    name: str | None = None,
    *,
    overwrite: bool = False,
    timeout: float = 600,
    token: str | None = None,
) -> Info:
    """Copies a checkpoint with all its state into another run, checked and atomically.

    Args:
        checkpoint: TARGET/NAME, where NAME may be "latest".
        target: The run to copy it to. Nothing there is pruned.
        name: Of the copy, by default the same.
        overwrite: Replace a checkpoint of that name.
        timeout: As for Checkpointer.
        token: Likewise, for both ends.
    """
    place = CheckpointPath.to_load(checkpoint)
    run = Reader(place.run, timeout=timeout, token=token)
    return run.copy(place.name, target, name, overwrite=overwrite)


def mirror(
    run: _arguments.Target,
    target: _arguments.Target,
    *,
    keep_last: int | None = None,
    keep_best: int | None = None,
    best_metric: str | None = None,
    best_mode: Literal["min", "max"] = "min",
    keep_every: int | None = None,
    keep_state: int | None = None,
    timeout: float | None = None,
    token: str | None = None,
) -> Generator[Info, None, None]:
    """As Reader.mirror. It waits for the next commit for ever, or for `timeout` seconds."""
    return Reader(run, token=token).mirror(
        target, keep_last=keep_last, keep_best=keep_best, best_metric=best_metric,
        best_mode=best_mode, keep_every=keep_every, keep_state=keep_state, timeout=timeout,
    )  # fmt: skip


def amend(checkpoint: _arguments.Target) -> list[str]:
    """As Reader.amend, for TARGET/NAME."""
    place = CheckpointPath.to_load(checkpoint)
    return Reader(place.run).amend(place.name)
