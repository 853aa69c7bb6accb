"""The Checkpointer that stays open for an Accelerator while its saves overlap with training."""

from __future__ import annotations

import atexit
import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from tiepoint import Checkpointer, Error
from tiepoint.integration import warn


class OpenRun:
    # By the Accelerator's id. Holding the Accelerator would keep its model alive.
    _by_owner: ClassVar[dict[int, OpenRun]] = {}

    def __init__(self, owner: int, target: str, options: dict[str, Any]) -> None:
        self._owner, self._pid = owner, os.getpid()
        self._saves_to, self._options = target, options
        self.checkpointer = Checkpointer(target, **options)
        self._then: Callable[[], None] | None = None
        # Of an earlier save. It must not cost the next one, so it is raised after that.
        self._failure: BaseException | None = None
        self._by_owner[owner] = self
        # It runs before the Checkpointer's own, which was registered earlier.
        atexit.register(self._close_at_exit)

    @classmethod
    def find(cls, accelerator: Any, *targets: str) -> list[OpenRun]:
        """The Accelerator's, and any other's that saves to one of `targets`."""
        runs = cls._by_owner.values()
        return [run for run in runs if run._owner == id(accelerator) or run._saves_to in targets]

    @classmethod
    def of(cls, accelerator: Any, target: str, options: dict[str, Any]) -> OpenRun:
        failure = None
        for run in cls.find(accelerator, target):
            if (run._owner, run._saves_to, run._options) == (id(accelerator), target, options):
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

    def save(
        self,
        name: str,
        then: Callable[[], None],
        *,
        asynchronous: bool,
        overlap: bool,
        **arguments: Any,
    ) -> None:
        """`finish_save` calls `then` if the save has been committed."""
        if asynchronous:
            self.checkpointer.save_async(name, overlap=overlap, **arguments)
        else:
            self.checkpointer.save(name, **arguments)
        self._then = then

    def finish_save(self) -> None:
        """Waits for the last save, and keeps its failure for `raise_failure`."""
        then, self._then = self._then, None
        try:
            self.checkpointer.wait()
        except Error as error:
            self._failure = self._failure or error
        else:
            if then is not None:
                then()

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
            with self.checkpointer:
                if isinstance(error, Error):
                    self.raise_failure(f"; the next save failed too: {error}")
                elif self._failure is not None:
                    warn(str(self._failure))
                raise

    def close(self, sequel: str = "") -> None:
        if os.getpid() == self._pid:
            self._forget()
            with self.checkpointer:
                self.finish_save()
            self.raise_failure(sequel)

    def _close_at_exit(self) -> None:
        """It leaves the closing to the Checkpointer, which waits only briefly after a crash."""
        if os.getpid() == self._pid:
            self.finish_save()
            self.raise_failure()

    def _forget(self) -> None:
        self._by_owner.pop(self._owner, None)
        atexit.unregister(self._close_at_exit)
