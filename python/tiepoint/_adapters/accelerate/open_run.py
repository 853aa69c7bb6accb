"""The Checkpointer that stays open for an Accelerator while its saves overlap with training."""

from __future__ import annotations

import atexit
import contextlib
import os
from collections.abc import Iterator
from typing import Any, ClassVar

from tiepoint._checkpointer import Checkpointer
from tiepoint._errors import Error, warn


class OpenRun:
    # By the Accelerator's id. Holding the Accelerator would keep its model alive.
    _open: ClassVar[dict[int, OpenRun]] = {}

    def __init__(self, owner: int, target: str, options: dict[str, Any]) -> None:
        self._owner, self._process = owner, os.getpid()
        self._target, self._options = target, options
        self._closing = contextlib.ExitStack()
        self.checkpointer = self._closing.enter_context(Checkpointer(target, **options))
        self._around_save = contextlib.ExitStack()
        self._future: Any = None
        # Of an earlier save. It must not cost the next one, so it is raised after that.
        self._failure: BaseException | None = None
        self._open[owner] = self
        # It runs before the Checkpointer's own, which was registered earlier.
        atexit.register(self._close_at_exit)

    @classmethod
    def find(cls, accelerator: Any, target: str | None = None) -> list[OpenRun]:
        """The Accelerator's, and any other's that saves to `target`."""
        runs = cls._open.values()
        return [run for run in runs if run._owner == id(accelerator) or run._target == target]

    @classmethod
    def of(cls, accelerator: Any, target: str, options: dict[str, Any]) -> OpenRun:
        failure = None
        for run in cls.find(accelerator, target):
            if (run._owner, run._target, run._options) == (id(accelerator), target, options):
                return run
            try:
                run.close()
            except Error as error:
                failure = failure or error
        try:
            run = cls(id(accelerator), target, options)
        except Error as error:
            if failure is not None:
                raise failure from error
            raise
        run._failure = failure
        return run

    def around_save(self, context: contextlib.AbstractContextManager[None]) -> None:
        """Enters it now, and leaves it once the next save has ended, with that save's failure."""
        self._around_save.enter_context(context)

    def save(self, name: str, *, overlap: bool, **arguments: Any) -> None:
        if overlap:
            self._future = self.checkpointer.save_async(name, overlap=True, **arguments)
        else:
            self.checkpointer.save(name, **arguments)

    def finish_save(self) -> None:
        """Waits for the last save, and keeps its failure for `raise_failure`."""
        failure = None
        if self._future is not None:
            self._future.join()
            failure, self._future = self._future.take_failure(), None
            self._failure = self._failure or failure
        self._around_save.__exit__(type(failure) if failure else None, failure, None)

    def raise_failure(self, sequel: str = "") -> None:
        failure, self._failure = self._failure, None
        if failure is not None:
            raise type(failure)(f"{failure}{sequel}")

    @contextlib.contextmanager
    def closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._forget()
            with self._closing, self._around_save:
                # A save that has started must end before anything is put back in its place.
                self.checkpointer._saves.join()
                if isinstance(error, Error):
                    self.raise_failure(f"; the next save failed too: {error}")
                elif self._failure is not None:
                    warn(str(self._failure))
                raise

    def close(self, sequel: str = "") -> None:
        if os.getpid() == self._process:
            self._forget()
            with self._closing:
                self.finish_save()
            self.raise_failure(sequel)

    def _close_at_exit(self) -> None:
        """It leaves the closing to the Checkpointer, which waits only briefly after a crash."""
        if os.getpid() == self._process:
            self.finish_save()
            self.raise_failure()

    def _forget(self) -> None:
        self._open.pop(self._owner, None)
        atexit.unregister(self._close_at_exit)
