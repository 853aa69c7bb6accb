"""Lets the loop follow a job that goes back to an earlier checkpoint within a step."""

from __future__ import annotations

from tiepoint._results import Info


class Rewind:
    """Detects a rollback that is followed by a load of its target. Neither counts alone: a load may
    be for an evaluation, and a rollback changes nothing in memory."""

    def __init__(self) -> None:
        self._target: str | None = None
        self._step: int | None = None

    def note_rollback(self, target: Info) -> None:
        self._target = target.id

    def note_load(self, loaded: Info) -> None:
        if loaded.id == self._target:
            self._target, self._step = None, loaded.step

    def take(self) -> int | None:
        """The step that the job has gone back to since the last call, if any."""
        step, self._step = self._step, None
        return step
