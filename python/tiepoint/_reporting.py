"""What the package tells its user besides results: warnings, log records and progress bars."""

from __future__ import annotations

import logging
import sys
import time
from typing import Any

from tiepoint import _native
from tiepoint._errors import warn
from tiepoint._results import Info

logger = logging.getLogger("tiepoint")

# A call that ends sooner shows no bar.
_QUIET_SECONDS = 2.0


def log_events(options: _native.ConnectOptions) -> None:
    for message in options.take_events():
        logger.info("%s", message.decode(errors="backslashreplace"))


def issue_messages(options: _native.ConnectOptions) -> None:
    """Those that C++ has had since the last call."""
    log_events(options)
    for message in options.take_warnings():
        warn(message.decode(errors="backslashreplace"))


def _level_for(rank: int) -> int:
    return logging.INFO if rank == 0 else logging.DEBUG


def log_save(info: Info, rank: int) -> None:
    message = f"saved {info.path!r}, {info.size / 1e6:,.1f} MB"
    if (spent := info.timings) is not None:
        message += (
            f": blocked {spent.blocked:.3f} s, waited {spent.waiting:.3f} s for the ranks, wrote "
            f"for {spent.writing:.3f} s, committed in {spent.committing:.3f} s"
        )
    logger.log(_level_for(rank), "%s", message, extra={"checkpoint": info})


def log_load(info: Info, rank: int, start: float) -> None:
    seconds = time.monotonic() - start
    logger.log(
        _level_for(rank), "loaded %r in %.3f s", info.path, seconds, extra={"checkpoint": info}
    )


class Watch:
    """Is called by C++ while a call waits. It logs what happens meanwhile, and on rank 0's terminal
    shows a bar once the call has taken a while."""

    _report = staticmethod(log_events)

    def __init__(self, options: _native.ConnectOptions, label: str, rank: int = 0) -> None:
        self._options = options
        self._label = label
        self._may_show = rank == 0 and bool(getattr(sys.stderr, "isatty", bool)())
        self._start = time.monotonic()
        self._bar: Any = None

    def __call__(self, done: int, total: int) -> None:
        self._report(self._options)
        if not self._may_show or not total or time.monotonic() - self._start < _QUIET_SECONDS:
            return
        if self._bar is None:
            from tqdm import tqdm

            self._bar = tqdm(
                desc=self._label, total=total, initial=done, unit="B", unit_scale=True, leave=False
            )
        self._bar.update(min(done, total) - self._bar.n)

    def __enter__(self) -> Watch:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
        self._report(self._options)


class EndlessWatch(Watch):
    """For a call that may wait for ever, and so cannot keep its warnings until it returns."""

    _report = staticmethod(issue_messages)
