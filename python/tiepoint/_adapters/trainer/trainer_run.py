"""The checkpoints of one Trainer run: its `checkpoint-STEP` folders, ours and the stock ones."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from pathlib import Path

from tiepoint import Checkpointer, Info, _native
from tiepoint._adapters.trainer import stock_folders
from tiepoint._adapters.trainer.numbered_run import NumberedRun

_PREFIX = "checkpoint-"


def name_of(step: int) -> str:
    return f"{_PREFIX}{step}"


class TrainerRun(NumberedRun):
    def __init__(
        self, checkpointer: Checkpointer, shown: str, processor_files: Callable[[], Collection[str]]
    ) -> None:
        """`shown` is the run's target as the user wrote it. `processor_files` names what the stock
        Trainer writes for the tokenizer."""
        self._shown, self._processor_files = shown, processor_files
        super().__init__(checkpointer, _PREFIX, stock_folders.is_trainers)

    def path(self, name: str) -> str:
        return os.path.join(self._shown, name)

    def name_at(self, step: int) -> str | None:
        """What the line's checkpoint of this step is called. After a rollback has been undone,
        an abandoned one has its name, and it has a suffix."""
        name, listed = name_of(step), self.checkpointer.list()
        for info in reversed(listed):
            if f"{info.name}-commit-".startswith(f"{name}-commit-") and not info.abandoned:
                return info.name
        return name if any(path.name == name for path in self._stock()) else None

    def replaced_by(self, name: str) -> list[str]:
        """The files that a save of this name removes from a folder that is no checkpoint."""
        folder = Path(str(place := self.place(name)))
        return self._stock_files(folder) if place.is_foreign() and not folder.is_symlink() else []

    def prune(self, limit: int, keep: Collection[str] = ()) -> None:
        """Stock folders take their places among the newest, and the catalogue gets the rest."""
        with self._reporting("remove a stock checkpoint beyond the limit"):
            stock = {p.name: self._time_of(p) for p in self._stock() if not p.is_symlink()}
            times = stock | {
                info.name: info.time.timestamp()
                for info in (self.checkpointer.list() if stock else ())
                if self._counts(info) and not info.rescued
            }
            kept = sorted(times, key=lambda name: (name in keep, times[name]))[-limit:]
            limit -= len(stock.keys() & kept)
            for name in stock.keys() - kept:
                _native.set_aside(self._run.run, name)
                self._dissolve_set_aside()
        super().prune(limit, keep)

    def keep_only(self, best: str) -> None:
        """What a limit of 1 means once training has ended."""
        self.prune(1, [best])
        with self._reporting("remove a checkpoint beyond the limit"):
            for info in self.checkpointer.list()[-1:]:
                if self._counts(info) and info.name != best:
                    self.checkpointer.prune_one(info.name)

    def keep_if_rescued(self, name: str) -> None:
        """For the best checkpoint, which the next rescue would prune if it is one itself."""
        with self._reporting("pin the best checkpoint"):
            if any(info.name == name and info.rescued for info in self.checkpointer.list()):
                self.checkpointer.pin(name)

    def _counts(self, info: Info) -> bool:
        is_sound = not (info.damage or info.diverged or info.abandoned)
        return is_sound and not info.copied and self._number(info.name) >= 0

    def _time_of(self, stock: Path) -> float:
        return (stock / stock_folders.STATE_FILE).lstat().st_mtime

    def _stock_files(self, folder: Path) -> list[str]:
        return stock_folders.trainers_files(folder, self._processor_files)
