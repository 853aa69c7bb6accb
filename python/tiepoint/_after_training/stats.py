"""`tiepoint stats`."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import NamedTuple

from tiepoint import _native
from tiepoint._core import arguments as _arguments
from tiepoint._core.checkpoint_path import CheckpointPath
from tiepoint._errors import NotFoundError, UsageError
from tiepoint._reporting import Watch, issue_messages
from tiepoint._results import qualified


class TensorStats(NamedTuple):
    """The size of one tensor's values in one checkpoint.

    Attributes:
        name: The tensor's. A further model's reads "PART/NAME", and an optimizer's "state/...".
        checkpoint: The checkpoint's name.
        step: As given to its save.
        rms: The root mean square of the finite values.
        largest: The largest absolute finite value.
        non_finite: How many are NaN or infinite.
        change: Only for a run. The largest factor by which this tensor's `rms` or `largest` has
            moved between two checkpoints, or infinity if non-finite values have appeared.
    """

    name: str
    checkpoint: str
    step: int | None
    rms: float
    largest: float
    non_finite: int
    change: float | None = None


def stats(
    target: _arguments.Target,
    *,
    only: _arguments.Patterns | None = None,
    last: int | None = None,
    timeout: float = 600,
    token: str | None = None,
) -> list[TensorStats]:
    """A row for each floating-point tensor and checkpoint, the most suspect tensor first.

    Args:
        target: A checkpoint, whose tensors come by their largest value. Or a run, whose tensors
            come by their `change`, each with its rows from the oldest checkpoint on. A model's
            tensor that has moved tenfold comes before finite training state.
        only: Shell patterns of the names to read.
        last: Read only this many of a run's newest checkpoints.
        timeout: As for Checkpointer.
        token: Likewise.
    """
    options = _arguments.connect_options(timeout, "auto", token)
    count = 0 if last is None else _arguments.integer(last, "last", 1, 2**30)
    wanted = None if only is None else _filter(_arguments.matcher(only, "only"))
    run = os.fsencode(_arguments.target(target))
    with Watch(options, "reading") as watch:
        if _has_checkpoints(run, options):
            infos, tensors = _native.history(run, options, count, wanted, watch)
            places = [(info.name, info.step) for info in infos]
            rows = [
                TensorStats(qualified(part, name), *place, point[0], point[1], point[2], change)
                for part, name, change, points in tensors
                for place, point in zip(places, points, strict=True)
                if point is not None
            ]
        else:
            rows = _of_checkpoint(CheckpointPath.to_load(target), options, count, wanted, watch)
    issue_messages(options)
    if only is not None and not rows:
        raise NotFoundError(f"only={only!r} matches no floating-point tensor")
    return rows


def _filter(matches: Callable[[str], bool]) -> Callable[[str, str], bool]:
    return lambda part, name: matches(name) or matches(qualified(part, name))


def _has_checkpoints(run: bytes, options: _native.ConnectOptions) -> bool:
    try:
        return bool(_native.RunClient.connect(run, options).list())
    except UsageError:  # It is a checkpoint, or opening it as one will name the fault.
        return False


def _of_checkpoint(
    place: CheckpointPath,
    options: _native.ConnectOptions,
    last: int,
    wanted: Callable[[str, str], bool] | None,
    watch: Watch,
) -> list[TensorStats]:
    opened = _native.RunClient.connect(os.fsencode(place.run), options).open((place.name, ""))
    try:
        if last:
            raise UsageError(f"last= needs a run, and {str(place)!r} is a checkpoint")
        info = opened.info()
        return [
            TensorStats(qualified(part, name), info.name, info.step, *values)
            for part, name, values in _native.stats(opened, wanted, watch)
        ]
    finally:
        # An open checkpoint holds off pruning, and a traceback would keep it open.
        del opened
