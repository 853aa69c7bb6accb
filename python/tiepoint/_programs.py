"""The entry points that start the programs inside the wheel."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def _become(name: str) -> NoReturn:
    # Python ignores these two, and a program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    os.execv(Path(__file__).parent / "_bin" / name, [name, *sys.argv[1:]])


def tiepoint() -> NoReturn:
    _become("tiepoint")


def tiepointd() -> NoReturn:
    _become("tiepointd")
