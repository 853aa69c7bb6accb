"""An earlier job's snapshot that this job has been offered in memory, while its rescue goes on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tiepoint import _native
from tiepoint._errors import CorruptionError, Error, NotFoundError
from tiepoint._load.source import Source
from tiepoint._results import AWAIT_COMMIT, Info, Loaded


def instead_of_lost(checkpointer: Any, info: Info | None, error: Error) -> Info | None:
    """Collective. What to resume from, after loading `info` has failed with `error` on all ranks.

    If that was a snapshot in memory and has been lost, it is the newest commit with training state,
    or None if there is none and the load has changed nothing. Otherwise it raises `error`.
    """
    if not (info and info.in_memory and isinstance(error, (CorruptionError, NotFoundError))):
        raise error
    commit: Info | None = checkpointer.latest(with_state=True)
    if commit is None and isinstance(error, CorruptionError):
        raise error
    return commit


def _partly_filled(lost: Error) -> CorruptionError:
    """The error for a lost snapshot that was partly loaded, which must not pass for a new run."""
    return CorruptionError(
        f"{lost}. It was never committed, and what was to be loaded is partly filled; "
        "start the job again"
    )


def commit_instead_of_lost(checkpointer: Any, info: Info | None, error: Error) -> Info:
    """As `instead_of_lost`, for a resume made of several loads, of which some may have
    succeeded."""
    if (commit := instead_of_lost(checkpointer, info, error)) is None:
        raise _partly_filled(error) from None
    return commit


class Offered:
    """The snapshots that one Checkpointer has been offered. `await_rescue` waits until no earlier
    job's rescue is under way."""

    def __init__(self, await_rescue: Callable[[], None]) -> None:
        self._await_rescue = await_rescue
        self._ids: set[str] = set()
        self._opened: dict[str, _native.Checkpoint] = {}

    def note(self, info: Info) -> Info:
        if info.in_memory:
            self._ids.add(info.id)
            AWAIT_COMMIT[info.id] = self._await_rescue
        return info

    def await_commit(self) -> None:
        """Before a call that looks for a checkpoint in the run."""
        if self._ids:
            self._await_rescue()

    def opened(self, name: str | Info) -> _native.Checkpoint | None:
        """The open snapshot that `name` means, if it has been loaded and training has not begun."""
        return self._opened.get(name.id) if isinstance(name, Info) else None

    def let_go(self) -> None:
        """Drops the open snapshot, since an open checkpoint may hold off pruning."""
        self._opened.clear()

    def close(self) -> None:
        self.let_go()
        while self._ids:
            AWAIT_COMMIT.pop(self._ids.pop(), None)

    def load(
        self, open_source: Callable[[bool], Source], load: Callable[[Source], Loaded]
    ) -> Loaded:
        """Collective. `open_source` is told whether a snapshot in memory will do."""
        source = open_source(True)
        if not self.note(source.info).in_memory:
            return load(source)
        self._opened = {source.info.id: source.checkpoint}
        try:
            return load(source)
        except CorruptionError as lost:
            self.let_go()
            # Until it is filled, all ranks have the same error, and so can load again together.
            if source.is_filled:
                raise
            try:
                source = open_source(False)
            except NotFoundError:
                raise _partly_filled(lost) from None
        return load(source)
