"""`tiepoint strip`."""

from __future__ import annotations

from tiepoint._core import arguments as _arguments
from tiepoint._core.checkpoint_path import CheckpointPath
from tiepoint._reader import Reader
from tiepoint._results import Info


def strip(checkpoint: _arguments.Target, *, timeout: float = 600, token: str | None = None) -> Info:
    """As Reader.strip, for TARGET/NAME."""
    place = CheckpointPath.to_load(checkpoint)
    return Reader(place.run, timeout=timeout, token=token).strip(place.name)
