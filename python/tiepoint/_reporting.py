"""What the package tells its user besides results: warnings, log records and progress bars."""

from __future__ import annotations

import dataclasses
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
_LOGGED_FIELDS = ("name", "path", "id", "sequence", "step", "metrics", "world_size", "size")


def log_events(options: _native.ConnectOptions) -> None:
    for message in options.take_events():
        logger.info("%s", message.decode(errors="backslashreplace"))


def issue_messages(options: _native.ConnectOptions) -> None:
    """Those that C++ has had since the last call."""
    log_events(options)
    for message in options.take_warnings():
        warn(message.decode(errors="backslashreplace"))


def _log(message: str, info: Info, rank: int = 0) -> None:
    """The record holds only plain values, since handlers write it as JSON or send it elsewhere."""
    checkpoint = {name: vars(info)[name] for name in _LOGGED_FIELDS} | {
        "time": info.time.isoformat(),
        "timings": info.timings and dataclasses.asdict(info.timings),
    }
    level = logging.INFO if rank == 0 else logging.DEBUG
    logger.log(level, "%s", message, extra={"checkpoint": checkpoint})


def log_save(info: Info, rank: int) -> None:
    message = f"saved {info.path!r}, {info.size / 1e6:,.1f} MB"
    if (spent := info.timings) is not None:
        message += (
            f": blocked {spent.blocked:.3f} s, waited {spent.waiting:.3f} s for the ranks, wrote "
            f"for {spent.writing:.3f} s, committed in {spent.committing:.3f} s"
        )
    _log(message, info, rank)


def log_load(info: Info, rank: int, start: float) -> None:
    place = f"{info.name!r} from memory" if info.in_memory else repr(info.path)
    _log(f"loaded {place} in {time.monotonic() - start:.3f} s", info, rank)


def log_copy(info: Info) -> None:
    _log(f"copied to {info.path!r}", info)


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
