"""A run of numbered checkpoints, as the Trainer and accelerate keep one: which to resume from,
which are beyond the limit, and what becomes of a folder that has the next one's name."""

from __future__ import annotations

import contextlib
import heapq
import os
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from tiepoint._adapters.trainer.set_aside import SetAside
from tiepoint._checkpointer import Checkpointer
from tiepoint._core import files as _files
from tiepoint._core.checkpoint_path import CheckpointPath, is_folder
from tiepoint._errors import Error, listing, warn
from tiepoint._results import Info

# By run and task. accelerate has a new Checkpointer for each save.
_reported: set[tuple[str, str]] = set()


class NumberedRun:
    """Every rank has one. Only the first calls what changes the run, apart from `put_back`."""

    def __init__(
        self, checkpointer: Checkpointer, prefix: str, is_stock: Callable[[Path], bool]
    ) -> None:
        """`is_stock` tells the stock tool's checkpoints from folders with only users' files."""
        self.checkpointer = checkpointer
        target = checkpointer._target
        self._run = os.path.realpath(target) if is_folder(target) else target.rstrip("/")
        self._prefix = prefix
        self._pattern = re.compile(re.escape(prefix) + r"\d+(-rescued(-\d+)?)?")
        self._is_stock = is_stock

    def place(self, name: str) -> CheckpointPath:
        return CheckpointPath(self._run, name)

    def names(self) -> list[str]:
        """Of all checkpoints, wherever they came from."""
        return [info.name for info in self._ours()] + [path.name for path in self._stock()]

    def next_number(self) -> int:
        """Above every name that is taken, by whatever."""
        names = [*self.names(), *(path.name for path in self._entries())]
        return max(map(self._number, names), default=-1) + 1

    def put_back(self) -> None:
        """Restores the stock checkpoints that a crash left aside. Each rank calls it before it
        resumes, so that all see the same without waiting for each other."""
        for aside in SetAside.left_in(self._run, self._pattern):
            aside.put_back()

    def to_resume(self) -> str | None:
        """The highest number among the run's own checkpoints, damaged or not; or else a copy."""
        ours, stock = self._ours(), self._stock()
        readable = [info for info in ours if info.sequence]
        own = [path.name for path in stock if not path.is_symlink()]
        # The run's commits are listed last, even one that has been moved away and linked back.
        newest = [info.name for info in readable[-1:]]
        if committed := [info.name for info in readable if not info.copied]:
            own += committed + newest
        names = own or newest + [path.name for path in stock]
        # Whose these are cannot be told, and an error is better than lost progress.
        names += [info.name for info in ours if not info.sequence]
        if not names:
            return None
        # A rescue has a longer name if it found its own taken.
        chosen = max(names, key=lambda name: (self._number(name), len(name), name))
        links = [path for path in self._entries() if path.is_symlink()]
        others = {info.name for info in ours} | {path.name for path in links}
        passed = sorted(name for name in others if self._number(name) > self._number(chosen))
        if passed and self.checkpointer.rank == 0:
            warn(
                f"resuming from {str(self.place(chosen))!r}; passed over {listing(passed)}, which "
                "this run did not commit under such a name. Name a checkpoint to resume from it"
            )
        return chosen

    def prune(self, limit: int, protected: Collection[str]) -> None:
        """Removes the oldest beyond `limit`. Pinned, damaged, copied and rescued ones do not count,
        and one that is being read goes at a later call."""
        task = "remove a checkpoint beyond the limit"
        with self._reporting(task):
            whole = [info for info in self._ours() if not (info.damage or info.copied)]
            # A run that diverges keeps its last good one besides.
            clean = [info for info in whole if not info.nan][-1:] if whole and whole[-1].nan else []
            for info in whole[:-1]:
                if info.rescued and not (info.pinned or info in clean or info.name in protected):
                    self.checkpointer._prune(info.name)
            ours = [
                (info.time.timestamp(), info.name)
                for info in whole
                if not (info.pinned or info.rescued)
            ]
            stock = sorted(self._counted_stock())
            names = [name for _, name in heapq.merge(ours, stock)]
            spare = [name for name in names if name not in protected]
            for name in spare[: max(len(names) - limit, 0)]:
                with self._reporting(task):
                    if any(name == other for _, other in stock):
                        SetAside.begin(self.place(name), "pruned").finish(self._remove_stock_files)
                    elif not any(name == info.name for info in clean):
                        self.checkpointer._prune(name)

    def keep_if_rescued(self, name: str) -> None:
        """For the best checkpoint, which the next rescue would prune if it is one itself."""
        if self.checkpointer.rank != 0:
            return
        with self._reporting("pin the best checkpoint"):
            if any(info.name == name and info.rescued for info in self._ours()):
                self.checkpointer.pin(name)

    def make_way(self, name: str) -> SetAside | None:
        """Frees a name that no checkpoint of ours has. `settle` must follow the save."""
        place = self.place(name)
        path = Path(str(place))
        if not is_folder(place.run):
            return None
        if path.is_symlink():
            if place.is_foreign() or not path.exists():
                warn(_files.displace(path))
            return None
        return SetAside.begin(place, "replaced") if place.is_foreign() else None

    def settle(self, aside: SetAside | None) -> None:
        """Call it when the save has ended, in whatever way."""
        if aside is not None:
            with self._reporting("move files back", f"; they are in {str(aside.folder)!r}"):
                aside.finish(self._remove_stock_files)

    def recover(self) -> None:
        """Settles what a crash left. No save may be under way."""
        for aside in SetAside.left_in(self._run, self._pattern):
            self.settle(aside)

    def _counted_stock(self) -> list[tuple[float, str]]:
        """The time and name of each stock checkpoint that counts towards the limit."""
        return []

    def _remove_stock_files(self, folder: Path) -> None:
        """From a folder that is pruned or replaced."""

    def _number(self, name: str) -> int:
        return int(name.removeprefix(self._prefix).partition("-")[0])

    def _ours(self) -> list[Info]:
        return [info for info in self.checkpointer.list() if self._pattern.fullmatch(info.name)]

    def _entries(self) -> list[Path]:
        paths = Path(self._run).glob("*") if is_folder(self._run) else ()
        return [path for path in paths if self._pattern.fullmatch(path.name)]

    def _stock(self) -> list[Path]:
        return [p for p in self._entries() if self._is_stock(p) and self.place(p.name).is_foreign()]

    @contextlib.contextmanager
    def _reporting(self, task: str, sequel: str = "") -> Iterator[None]:
        """Training goes on after a failure to clear up, and each kind is reported once."""
        try:
            yield
        except (Error, OSError) as error:
            if (key := (self._run, task + sequel)) not in _reported:
                _reported.add(key)
                warn(f"could not {task} in {self._run!r}: {error}{sequel}")
