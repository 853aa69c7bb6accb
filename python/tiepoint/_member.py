"""A rank's membership of its job: when it may make a call, and how it leaves."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from types import TracebackType
from typing import TypeVar

from tiepoint import _native
from tiepoint._core import arguments as _arguments
from tiepoint._errors import Error, Stopped, UsageError, as_status, warn
from tiepoint._run import Run
from tiepoint._save.future import AsyncSaves

_Self = TypeVar("_Self", bound="Member")

# How long rank 0 goes on serving when it leaves by an exception. The others may never leave.
FAREWELL_SECONDS = 2.0


def _is_failure(error: BaseException | None) -> bool:
    if isinstance(error, Stopped):
        return False
    return bool(error.code) if isinstance(error, SystemExit) else error is not None


class Member(Run):
    """The base of Checkpointer. It leaves the job at the latest when the process ends."""

    def __init__(self, native: _native.Checkpointer, rank: int) -> None:
        self._native: _native.Checkpointer | None = native
        self._rank = rank
        self._process = os.getpid()
        self._busy = threading.Lock()
        self._has_stopped = False
        self._saves = AsyncSaves()
        atexit.register(self._close_at_exit)

    def close(self, *, timeout: float | None = None) -> None:
        """Finishes the pending save, leaves the job, and raises a failure that nobody collected.

        With a folder target, rank 0 serves the others until they have closed or the timeout has
        passed. With `rescue`, it waits until the last snapshot is committed. Ctrl-C gives the
        pending save up. Closing twice does nothing.
        """
        if self._native is None or os.getpid() != self._process:
            return
        limit = _arguments.seconds(timeout)
        with self._exclusive() as native:
            try:
                self._saves.join()
            except BaseException:
                native.request_rescue()
                self._saves.abort_pending()
                self._saves.join()
                self._leave(native, FAREWELL_SECONDS)
                raise
            failure = self._saves.take_failure()
            # In a `finally`, an exception may be on its way out.
            if failure or _is_failure(sys.exc_info()[1]):
                native.request_rescue()
            try:
                self._leave(native, limit)
            finally:
                if failure:
                    raise failure
        self._issue_warnings()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if not _is_failure(error):
            self.close()
            return
        try:
            self._close_after_failure()
        except Error as failure:
            # The exception that is on its way out is the cause, and must not be replaced.
            warn(f"while leaving after {type(error).__name__}: {failure}")

    def _close_at_exit(self) -> None:
        if hasattr(sys, "last_value"):
            self._close_after_failure()
        else:
            self.close()

    def _close_after_failure(self) -> None:
        if self._native is not None:
            self._native.request_rescue()
        self.close(timeout=FAREWELL_SECONDS)

    def _leave(self, native: _native.Checkpointer, timeout: float | None) -> None:
        self._native, self._has_stopped = None, native.should_stop()
        atexit.unregister(self._close_at_exit)
        native.close(timeout)

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise UsageError("a Checkpointer cannot be used in a forked process")

    def _open(self) -> _native.Checkpointer:
        self._check_process()
        if self._native is None:
            raise UsageError("the Checkpointer is closed")
        return self._native

    def _client(self) -> _native.RunClient:
        return self._open().run()

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[_native.Checkpointer]:
        self._check_process()
        if not self._busy.acquire(blocking=False):
            raise UsageError(
                "the Checkpointer is in the middle of another call; use it from one thread, and "
                "let a signal handler set a flag instead of saving"
            )
        try:
            yield self._open()
        finally:
            self._busy.release()

    @contextlib.contextmanager
    def _collective(self) -> Iterator[_native.Checkpointer]:
        with self._exclusive() as native:
            with self.preparing():
                self._saves.join()
                # An interrupt can come between the start of a save and the making of its Future.
                native.wait()
                native.wait_copied()
            yield native
        self._issue_warnings()

    @contextlib.contextmanager
    def preparing(self) -> Iterator[None]:
        """Around what leads up to a collective call. The other ranks learn of a failure at once."""
        try:
            yield
        except BaseException as error:
            self._open().abandon(*as_status(error, f"rank {self._rank} failed"))
            raise
