"""The checkpoints of one Trainer run: its `checkpoint-STEP` folders, ours and the stock ones."""

from __future__ import annotations

import contextlib
import heapq
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tiepoint._checkpointer import Checkpointer
from tiepoint._errors import Error, warn
from tiepoint._place import Place, is_folder

STATE_FILE = "trainer_state.json"
_NAME = re.compile(r"checkpoint-(\d+)")
# The stock Trainer writes one of these before all else, or its state after all else.
_STOCK_FILE = re.compile(
    r"(adapter_|pytorch_)?model([-._].*)?|(adapter_)?config\.json|trainer_state\.json"
)


def name_of(step: int) -> str:
    return f"checkpoint-{step}"


def _clear(aside: Path, checkpoint: Path) -> None:
    """Removes the folder that a checkpoint has replaced. If the stock Trainer had not begun it, a
    callback has put files there for this very step, and they join the checkpoint."""
    try:
        entries = list(aside.iterdir())
        if not any(_STOCK_FILE.fullmatch(entry.name) for entry in entries):
            for entry in entries:
                if not (checkpoint / entry.name).exists():
                    entry.rename(checkpoint / entry.name)
            aside.rmdir()
        else:
            shutil.rmtree(aside)
    except OSError as error:
        warn(f"what lay in {str(checkpoint)!r} is left in {str(aside)!r}: {error}")


class TrainerRun:
    """Every rank has one. Only the first changes the run, apart from saving."""

    def __init__(self, checkpointer: Checkpointer, shown: str, *, asynchronous: bool) -> None:
        """`shown` is the run's target as the user wrote it."""
        self.checkpointer = checkpointer
        self._shown = shown
        self._asynchronous = asynchronous
        self._pending: tuple[Any, Callable[[], None]] | None = None

    def place(self, name: str) -> Place:
        target = self.checkpointer._target
        return Place(os.path.realpath(target) if is_folder(target) else target.rstrip("/"), name)

    def path(self, name: str) -> str:
        return os.path.join(self._shown, name)

    def names(self) -> list[str]:
        """Oldest first."""
        ours = [
            (info.time.timestamp(), info.name)
            for info in self.checkpointer.list()
            if _NAME.fullmatch(info.name)
        ]
        # The stock Trainer writes its state last.
        states = Path(self._shown).glob(f"checkpoint-*/{STATE_FILE}")
        stock = [
            (state.stat().st_mtime, state.parent.name)
            for state in (states if is_folder(self._shown) else ())
            if _NAME.fullmatch(state.parent.name) and self.place(state.parent.name).is_foreign()
        ]
        return [name for _, name in heapq.merge(ours, sorted(stock))]

    def highest_step(self) -> str | None:
        return max(self.names(), key=lambda name: int(name.rpartition("-")[2]), default=None)

    def save(self, name: str, model: Any, then: Callable[[], None], **arguments: Any) -> None:
        """Replaces any folder of that name. The first rank calls `then` once it is durable."""
        self.poll(wait=True)
        aside = self._make_way(name) if self.checkpointer.rank == 0 else None

        def committed() -> None:
            if aside is not None:
                _clear(Path(aside), Path(str(self.place(name))))
            if self.checkpointer.rank == 0:
                then()

        if self._asynchronous:
            future = self.checkpointer.save_async(name, model, overwrite=True, **arguments)
            self._pending = future, committed
        else:
            self.checkpointer.save(name, model, overwrite=True, **arguments)
            committed()

    def poll(self, *, wait: bool = False) -> None:
        """Follows up an asynchronous save that has ended. A failure is left to the Checkpointer,
        which raises it on all ranks at the same call."""
        if self._pending is not None and self._pending[0].join(None if wait else 0):
            (future, committed), self._pending = self._pending, None
            if future.failure() is None:
                committed()

    def wait(self) -> None:
        self.poll(wait=True)
        self.checkpointer.wait()

    def prune(self, limit: int, protected: set[str]) -> None:
        """Deletes the oldest until `limit` are left. Pinned and damaged ones do not count."""
        try:
            kept = {info.name for info in self.checkpointer.list() if info.pinned or info.damage}
            names = [name for name in self.names() if name not in kept]
            spare = [name for name in names if name not in protected]
            for name in spare[: max(len(names) - limit, 0)]:
                if (aside := self._make_way(name)) is not None:
                    shutil.rmtree(aside)
                else:
                    self.checkpointer.delete(name)
        except (Error, OSError) as error:
            warn(f"could not delete a checkpoint beyond save_total_limit: {error}")

    def _make_way(self, name: str) -> str | None:
        """Moves a folder that is not ours to a name that no Trainer resumes from."""
        place = self.place(name)
        if not place.is_foreign():
            return None
        aside = tempfile.mkdtemp(prefix=f"replaced-{name}-", dir=place.run)
        with contextlib.suppress(FileNotFoundError):
            os.rename(str(place), aside)
        return aside
