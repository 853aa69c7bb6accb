"""The Futures of asynchronous saves, and who has been told of their failures."""

from __future__ import annotations

import concurrent.futures
import contextlib
import math
import threading
from collections.abc import Callable, Iterator

from tiepoint import _native
from tiepoint._errors import Error, TimeoutError
from tiepoint._results import Info


class SaveFuture(concurrent.futures.Future[Info]):
    """Remembers whether anyone has been told of its failure, so that none passes unseen."""

    def __init__(
        self,
        name: str,
        pending: _native.PendingSave,
        finish: Callable[[_native.Info], Info],
    ) -> None:
        """`finish` makes its result."""
        super().__init__()
        self.name = name
        self._pending = pending
        self._is_collected = False
        self.set_running_or_notify_cancel()
        # Not a daemon: the interpreter waits for the save before it exits.
        threading.Thread(
            target=self._follow, args=(finish,), name="tiepoint-save", daemon=False
        ).start()

    def _follow(self, finish: Callable[[_native.Info], Info]) -> None:
        try:
            info = finish(self._pending.wait())
        except Exception as error:
            self.set_exception(error.with_traceback(None))
        else:
            self.set_result(info)

    def result(self, timeout: float | None = None) -> Info:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._is_collected = True
        return error

    def join(self, timeout: float | None = None) -> bool:
        """Waits without collecting, and returns whether the save has ended."""
        return self.done() or bool(concurrent.futures.wait([self], timeout).done)

    def abort(self) -> None:
        """Gives the save up on all ranks, unless it is being committed already."""
        self._pending.cancel()

    def failure(self) -> BaseException | None:
        """The failure of a save that has ended, if any. This does not count as collecting it."""
        return super().exception()

    def uncollected_failure(self) -> BaseException | None:
        return None if self._is_collected else self.failure()

    def take_failure(self, sequel: str = "") -> BaseException | None:
        """Collects a failure that nobody has collected yet, with the save's name in its message."""
        if self.done() and self.uncollected_failure() and (error := self.exception()):
            return type(error)(f"the asynchronous save of {self.name!r} failed: {error}{sequel}")
        return None


def _take_first_failure(saves: list[SaveFuture], sequel: str = "") -> BaseException | None:
    return next(filter(None, (save.take_failure(sequel) for save in saves)), None)


class AsyncSaves:
    """A Checkpointer's asynchronous saves: those with uncollected failures, then the pending
    one."""

    def __init__(self) -> None:
        self._saves: list[SaveFuture] = []

    def add(self, save: SaveFuture) -> SaveFuture:
        self._saves.append(save)
        return save

    def join(self) -> None:
        """Waits for all, and forgets those that have nothing left to tell."""
        self.wait(None)
        self._saves = [save for save in self._saves if save.uncollected_failure()]

    def wait(self, timeout: float | None) -> None:
        """Unlike `join`, any thread may call it."""
        for save in list(self._saves):
            if not save.join(None if timeout == math.inf else timeout):
                raise TimeoutError(
                    f"the save of {save.name!r} is still running after {timeout:g} s"
                )

    def abort_pending(self) -> None:
        self._saves[-1].abort()

    def take_failure(self) -> BaseException | None:
        return _take_first_failure(self._saves)

    @contextlib.contextmanager
    def then_earlier_failure(self, name: str, success: str) -> Iterator[None]:
        """Around a save. One failure must not cost the next checkpoint, so it is raised after."""
        earlier = list(self._saves)
        try:
            yield
        except Error as error:
            sequel = f"; the save of {name!r} failed too: {error}"
            if failure := _take_first_failure(earlier, sequel):
                raise failure from error
            raise
        if failure := _take_first_failure(earlier, f"; the save of {name!r} {success}"):
            raise failure
