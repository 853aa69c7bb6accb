"""`tiepoint average`."""

from __future__ import annotations

import os
from collections.abc import Iterable

from tiepoint import _native
from tiepoint._core import arguments as _arguments
from tiepoint._core.checkpoint_path import CheckpointPath
from tiepoint._errors import UsageError
from tiepoint._reporting import Watch, issue_messages
from tiepoint._results import Info, info_from


def average(
    checkpoints: _arguments.Target | Iterable[_arguments.Target],
    to: _arguments.Target,
    *,
    last: int | None = None,
    overwrite: bool = False,
    timeout: float = 600,
    token: str | None = None,
) -> Info:
    """Saves the mean of some checkpoints' models, which no job will take for its latest.

    Args:
        checkpoints: Each as TARGET/NAME, or with `last`, one run.
        to: The TARGET/NAME of the average. It may be in the same run.
        last: Take this many of the run's newest sound checkpoints.
        overwrite: Replace an earlier average of that name.
        timeout: As for Checkpointer.
        token: Likewise, for all ends.
    """
    options = _arguments.connect_options(timeout, "auto", token)
    place = CheckpointPath.as_named(to)
    sources: list[_native.Checkpoint] = []
    try:
        if isinstance(checkpoints, (str, os.PathLike)):
            if last is None:
                raise UsageError("give a list of checkpoints, or a run and last=N")
            count = _arguments.integer(last, "last", 1, _native.MAX_AVERAGED)
            sources += _native.open_last_sound(
                os.fsencode(_arguments.target(checkpoints)), count, options
            )
        elif last is not None or not isinstance(checkpoints, Iterable):
            raise UsageError("give a list of checkpoints, or a run and last=N")
        else:
            places = [CheckpointPath.to_load(path) for path in checkpoints]
            _arguments.integer(len(places), "the number of checkpoints", 1, _native.MAX_AVERAGED)
            for one in places:
                sources.append(
                    _native.RunClient.connect(os.fsencode(one.run), options).open((one.name, ""))
                )
        with Watch(options, f"averaging into {place.name!r}") as watch:
            made = _native.average(
                sources, os.fsencode(place.run), place.name, options, bool(overwrite), watch
            )
    finally:
        # An open checkpoint holds off pruning, and a traceback would keep it open.
        sources.clear()
    issue_messages(options)
    return info_from(made)
