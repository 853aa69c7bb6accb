"""The Future of an asynchronous save."""

from __future__ import annotations

import concurrent.futures
import threading
from collections.abc import Callable

from tiepoint import _native
from tiepoint._results import Info


class SaveFuture(concurrent.futures.Future[Info]):
    """Remembers whether anyone has been told of its failure, so that none passes unseen."""

    def __init__(
        self,
        name: str,
        pending: _native.PendingSave,
        in_use: object,
        finish: Callable[[_native.Info], Info],
    ) -> None:
        """`in_use` is kept alive until the save has ended, and `finish` makes its result."""
        super().__init__()
        self.name = name
        self._pending = pending
        self._is_collected = False
        self.set_running_or_notify_cancel()
        # Not a daemon: the interpreter waits for the save before it exits.
        threading.Thread(
            target=self._follow, args=(in_use, finish), name="tiepoint-save", daemon=False
        ).start()

    def _follow(self, in_use: object, finish: Callable[[_native.Info], Info]) -> None:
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
        """Of a save that has ended. It does not collect it."""
        return super().exception()

    def uncollected_failure(self) -> BaseException | None:
        return None if self._is_collected else self.failure()
