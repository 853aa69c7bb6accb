"""The exceptions and the warning of the package. python/binding/calls.cc knows them by name."""

import builtins
import inspect
import os
import warnings
from collections.abc import Sequence


class Error(Exception):
    """The base of every failure that Tiepoint reports."""


class UsageError(Error, ValueError):
    """An argument is not valid, or the call is not allowed now."""


class LayoutError(Error):
    """Names, shapes, dtypes or regions do not fit, or a value cannot be stored."""


class MismatchError(Error):
    """Replicas, tied tensors or plain values that must be equal are not."""


class TimeoutError(Error, builtins.TimeoutError):
    """Ranks are missing, or nothing moved for the timeout."""


class NotFoundError(Error):
    """There is no such checkpoint, part or file."""


class ExistsError(Error):
    """The checkpoint's name is taken."""


class CorruptionError(Error):
    """Stored or transferred bytes are damaged."""


class StorageError(Error):
    """The file system or object store failed: no space, no permission, an I/O error."""


class OutcomeUnknownError(Error):
    """The save may or may not have been committed. List the run to find out."""


class AbortedError(Error):
    """Another rank failed, died or was interrupted."""


class UnavailableError(Error):
    """The daemon or rank 0 cannot be reached."""


class AccessError(Error):
    """The access token is missing, wrong or read-only."""


class LimitError(Error):
    """A stated limit was passed."""


class Stopped(SystemExit):
    """`Checkpointer.steps` has saved `step` on a notice. Uncaught, it ends the process with the
    status 75, which asks a scheduler to start the job again."""

    def __init__(self, step: int) -> None:
        super().__init__(os.EX_TEMPFAIL)
        self.step = step


class CheckpointWarning(UserWarning):
    """A call succeeded, but the model is probably not what was meant."""


def warn(message: str) -> None:
    """Issues a CheckpointWarning at the line that called the package."""
    package = os.path.dirname(__file__) + os.sep
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, CheckpointWarning, stacklevel=level)


def as_status(error: BaseException, context: str) -> tuple[str, str]:
    """The class name and message under which a local failure reaches C++ and the other ranks."""
    label = type(error).__name__
    if isinstance(error, Error):
        message = f"{context}: {error}"
    else:
        label, message = "AbortedError", f"{context}: {label}: {error}"
    return label, message[:4000].encode(errors="backslashreplace").decode()


def listing(names: Sequence[object], limit: int = 8) -> str:
    """The first few of `names`, for a message."""
    # A place such as optimizer['bias'] has its quotes already.
    shown = ", ".join(str(n) if str(n).endswith("]") else repr(n) for n in names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"
