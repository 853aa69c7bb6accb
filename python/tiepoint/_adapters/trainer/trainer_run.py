"""The checkpoints of one Trainer run: its `checkpoint-STEP` folders, ours and the stock ones."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from tiepoint._adapters.trainer import stock_folders
from tiepoint._adapters.trainer.numbered_run import NumberedRun
from tiepoint._adapters.trainer.set_aside import SetAside
from tiepoint._checkpointer import Checkpointer
from tiepoint._results import Timings

_PREFIX = "checkpoint-"


def name_of(step: int) -> str:
    return f"{_PREFIX}{step}"


class TrainerRun(NumberedRun):
    def __init__(
        self,
        checkpointer: Checkpointer,
        shown: str,
        *,
        asynchronous: bool,
        overlap: bool = False,
        processor_files: Callable[[], Collection[str]] = tuple,
    ) -> None:
        """`shown` is the run's target as the user wrote it. `processor_files` names what the stock
        Trainer writes for the tokenizer."""
        super().__init__(checkpointer, _PREFIX, stock_folders.is_trainers)
        self._shown = shown
        self._asynchronous = asynchronous
        self._overlap = overlap
        self._processor_files = processor_files
        self._pending: tuple[Any, Callable[[], None]] | None = None
        self._aside: SetAside | None = None
        self._timings: Timings | None = None
        if checkpointer.rank == 0:
            self.recover()

    def path(self, name: str) -> str:
        return os.path.join(self._shown, name)

    def files_of(self, name: str) -> list[Path]:
        """Those that the checkpoint is made of, in a folder."""
        folder = Path(self.path(name))
        listed = json.loads((folder / "tiepoint.json").read_bytes())["files"]
        return [folder / file["path"] for file in listed]

    def save(self, name: str, then: Callable[[], None], **arguments: Any) -> None:
        """Replaces any checkpoint of that name. The first rank calls `then` once it is durable."""
        self.poll(wait=True)
        if self.checkpointer.rank == 0:
            with self.checkpointer._preparing():
                self._aside = self.make_way(name)
        if self._asynchronous:
            future = self.checkpointer.save_async(
                name, overwrite=True, overlap=self._overlap, **arguments
            )
            self._pending = future, then
        else:
            self._timings = self.checkpointer.save(name, overwrite=True, **arguments).timings
            self._follow_up(then)

    def snapshot(self, name: str, **arguments: Any) -> None:
        self.checkpointer.snapshot(name, overlap=self._overlap, **arguments)

    def take_metrics(self) -> dict[str, float]:
        """The timings of the last save, once."""
        timings, self._timings = self._timings, None
        fields = {} if timings is None else dataclasses.asdict(timings)
        return {f"checkpoint_{name}": round(value, 4) for name, value in fields.items()}

    def poll(self, *, wait: bool = False) -> None:
        """Follows up an asynchronous save that has ended. A failure is left to the Checkpointer,
        which raises it on all ranks at the same call."""
        if self._pending is None:
            self.finish()
        elif self._pending[0].join(None if wait else 0):
            (future, then), self._pending = self._pending, None
            if future.failure() is None:
                self._timings = future.result().timings
            self._follow_up(then if future.failure() is None else None)

    def wait(self) -> None:
        self.poll(wait=True)
        self.checkpointer.wait()

    def finish(self) -> None:
        """Leaves nothing set aside, even if an exception came before the follow-up of a save."""
        if self._aside is not None:
            self.checkpointer._saves.join()
            self._follow_up(None)

    def _follow_up(self, then: Callable[[], None] | None) -> None:
        aside, self._aside = self._aside, None
        self.settle(aside)
        if then is not None and self.checkpointer.rank == 0:
            then()

    def _counted_stock(self) -> list[tuple[float, str]]:
        return [
            ((path / stock_folders.STATE_FILE).lstat().st_mtime, path.name)
            for path in self._stock()
            if not path.is_symlink()
        ]

    def _remove_stock_files(self, folder: Path) -> None:
        stock_folders.remove_trainers_files(folder, self._processor_files)
