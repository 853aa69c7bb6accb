"""Saves a sharded model from any number of ranks as one checkpoint, and loads it on any other.

Start with Checkpointer. `tiepoint.open` reads a run from one process.
"""

import importlib as _importlib
import typing as _typing

from tiepoint._after_training.average import average
from tiepoint._after_training.runs import RunInfo, runs
from tiepoint._after_training.stats import TensorStats, stats
from tiepoint._after_training.strip import strip
from tiepoint._checkpointer import Checkpointer
from tiepoint._copying import amend, copy, mirror
from tiepoint._errors import (
    AbortedError,
    AccessError,
    CheckpointWarning,
    CorruptionError,
    Error,
    ExistsError,
    LayoutError,
    LimitError,
    MismatchError,
    NotFoundError,
    OutcomeUnknownError,
    Stopped,
    StorageError,
    TimeoutError,
    UnavailableError,
    UsageError,
)
from tiepoint._importers.torch_formats import import_torch
from tiepoint._per_rank import PerRank
from tiepoint._reader import Reader, open
from tiepoint._results import Info, Loaded, Timings
from tiepoint._shard import Shard

__version__ = "0.1.0"

__all__ = [
    "AbortedError",
    "AccessError",
    "CheckpointWarning",
    "Checkpointer",
    "CorruptionError",
    "Error",
    "ExistsError",
    "Info",
    "LayoutError",
    "LimitError",
    "Loaded",
    "MismatchError",
    "NotFoundError",
    "OutcomeUnknownError",
    "PerRank",
    "Reader",
    "RunInfo",
    "Shard",
    "Stopped",
    "StorageError",
    "TensorStats",
    "TimeoutError",
    "Timings",
    "UnavailableError",
    "UsageError",
    "amend",
    "average",
    "copy",
    "import_torch",
    "mirror",
    "open",
    "runs",
    "stats",
    "strip",
]

# Tracebacks show the public names.
for _class in (Error, CheckpointWarning, Stopped, *Error.__subclasses__()):
    _class.__module__ = __name__
del _class

if _typing.TYPE_CHECKING:
    from tiepoint import data as data
else:

    def __getattr__(name: str) -> object:
        # tiepoint.data imports PyTorch, so it waits for its first use.
        if name == "data":
            return _importlib.import_module("tiepoint.data")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
