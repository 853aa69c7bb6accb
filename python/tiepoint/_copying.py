"""`tiepoint cp` and `tiepoint amend`, from Python."""

from __future__ import annotations

import os
from collections.abc import Generator
from typing import Literal

from tiepoint import _native
from tiepoint._core import arguments as _arguments
from tiepoint._core.checkpoint_path import CheckpointPath
from tiepoint._reporting import EndlessWatch, Watch, issue_messages, log_copy
from tiepoint._results import Info, info_from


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
    options = _arguments.connect_options(timeout, "auto", token)
    place = CheckpointPath.to_load(checkpoint)
    source = _native.RunClient.connect(os.fsencode(place.run), options).open((place.name, ""))
    try:
        name = source.info().name if name is None else _arguments.text(name, "name")
        there = os.fsencode(_arguments.target(target))
        with Watch(options, f"copying {name!r}") as watch:
            made = _native.copy(source, there, name, options, bool(overwrite), watch)
    finally:
        # An open checkpoint holds off pruning, and a traceback would keep it open.
        del source
    return _report(made, options)


def mirror(
    run: _arguments.Target,
    target: _arguments.Target,
    *,
    keep_last: int | None = None,
    keep_best: int | None = None,
    best_metric: str | None = None,
    best_mode: Literal["min", "max"] = "min",
    keep_every: int | None = None,
    timeout: float | None = None,
    token: str | None = None,
) -> Generator[Info, None, None]:
    """Copies each commit of `run` to `target` as the result is iterated, and yields the copy.

    It copies what `target` lacks, rollbacks too. The keep_ rules are those of Checkpointer, and
    remove only a mirror's copies. It waits for the next commit for ever, or raises a TimeoutError
    after `timeout` seconds.
    """
    options, limit = _native.JobOptions(), _arguments.seconds(timeout)
    options.connect = connect = _arguments.connect_options(600, "auto", token)
    _arguments.set_retention(options, keep_last, keep_best, best_metric, best_mode, keep_every)
    ends = (os.fsencode(_arguments.target(end)) for end in (run, target))
    return _copies(_native.Mirror.between(next(ends), next(ends), options), connect, limit)


def _copies(
    native: _native.Mirror, options: _native.ConnectOptions, limit: float | None
) -> Generator[Info, None, None]:
    try:
        while True:
            with EndlessWatch(options, "copying") as watch:
                made = native.copy_next(limit, watch)
            yield _report(made, options)
    finally:
        del native  # as in `copy`


def _report(made: _native.Info, options: _native.ConnectOptions) -> Info:
    info = info_from(made)
    log_copy(info)
    issue_messages(options)
    return info


def amend(checkpoint: _arguments.Target) -> list[str]:
    """Accepts the edits to the attached files of a checkpoint in a folder, and returns their paths.

    It is atomic, keeps the name, the sequence number and the pin, and refuses changed tensors.
    """
    options = _arguments.connect_options(600, "auto", None)
    place = CheckpointPath.to_load(checkpoint)
    paths = _native.amend(os.fsencode(place.run), place.name, options)
    issue_messages(options)
    return paths
