"""What the command line chooses."""

from __future__ import annotations

import dataclasses
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class Settings:
    folder: Path  # empty, and on the disk that is to be measured
    size: float
    runs: int  # after the warm-up
    peers: bool
    seconds: float  # for which each contender trains under kills
