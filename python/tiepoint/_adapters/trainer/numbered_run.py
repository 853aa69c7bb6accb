"""A run of numbered checkpoints, as the Trainer and accelerate keep one. The catalogue orders and
prunes ours. This adds the stock tool's folders, of which the catalogue knows nothing."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from tiepoint import Checkpointer, Error, Info, _native
from tiepoint._errors import listing
from tiepoint.integration import CheckpointPath, warn

# By run and task. accelerate has a new Checkpointer for each save.
_reported: set[tuple[str, str]] = set()


class NumberedRun:
    """Every rank has one. Only the first changes the run."""

    def __init__(
        self, checkpointer: Checkpointer, prefix: str, is_stock: Callable[[Path], bool]
    ) -> None:
        """`is_stock` tells the stock tool's checkpoints from folders with only users' files."""
        self.checkpointer, self._prefix, self._is_stock = checkpointer, prefix, is_stock
        self._run = CheckpointPath.within(checkpointer.target, "")
        if checkpointer.rank == 0:
            self._dissolve_set_aside()

    def place(self, name: str) -> CheckpointPath:
        return CheckpointPath(self._run.run, name)

    def names(self) -> list[str]:
        """Of all checkpoints, wherever they came from."""
        return [info.name for info in self.checkpointer.list()] + [p.name for p in self._stock()]

    def next_number(self) -> int:
        """Above every name that is taken, by whatever."""
        names = [*self.names(), *(path.name for path in self._entries())]
        return max(map(self._number, names), default=-1) + 1

    def to_resume(self, latest: Info | None = None) -> str | None:
        """Collective. The run's `latest`, unless the stock tool has trained on from there."""
        latest = latest or self.checkpointer.latest(with_state=True) or self.checkpointer.latest()
        stock = sorted(self._stock(), key=lambda path: self._number(path.name))
        own = [path for path in stock if not path.is_symlink()]
        if latest is None or (own and self._supersedes(own[-1], latest)):
            chosen = (own or stock)[-1].name if stock else None
        else:
            chosen = latest.name
        others = [path.name for path in stock] + ([latest.name] if latest else [])
        passed = [name for name in others if self._number(name) > self._number(chosen or "")]
        if chosen and passed and self.checkpointer.rank == 0:
            warn(
                f"resuming from {str(self.place(chosen))!r}; passed over {listing(passed)}, which "
                "this run did not commit last. Name a checkpoint to resume from it"
            )
        return chosen

    def prune(self, limit: int, keep: Collection[str] = ()) -> None:
        with self._reporting("remove a checkpoint beyond the limit"):
            self.checkpointer.prune(max(limit, 1), keep=keep, prefix=self._prefix)

    def _supersedes(self, stock: Path, latest: Info) -> bool:
        """The number counts too, because copying a run gives all its files new times."""
        is_higher = self._number(stock.name) > self._number(latest.name)
        return latest.copied or (is_higher and self._time_of(stock) > latest.time.timestamp())

    def _time_of(self, stock: Path) -> float:
        return stock.stat().st_mtime

    def _stock_files(self, folder: Path) -> list[str]:
        """Those that go when the folder is pruned or replaced."""
        return []

    def _dissolve_set_aside(self) -> None:
        """Ends the pruning of stock folders, also one that a crash cut short."""
        run = self._run.run
        with self._reporting("clear up a stock checkpoint"):
            for aside in _native.find_set_aside(run, self._prefix) if self._run.is_local else ():
                for message in _native.dissolve(run, aside, self._stock_files(Path(run, aside))):
                    warn(message)

    def _number(self, name: str) -> int:
        """-1 for a name that does not begin as the tool's do."""
        match = re.match(re.escape(self._prefix) + r"(\d+)", name)
        return int(match[1]) if match else -1

    def _entries(self) -> list[Path]:
        paths = Path(self._run.run).glob(f"{self._prefix}*") if self._run.is_local else ()
        return [path for path in paths if path.name.removeprefix(self._prefix).isdecimal()]

    def _stock(self) -> list[Path]:
        return [p for p in self._entries() if self.place(p.name).is_foreign() and self._is_stock(p)]

    @contextlib.contextmanager
    def _reporting(self, task: str) -> Iterator[None]:
        """Training goes on after a failure to clear up, and each kind is reported once."""
        try:
            yield
        except (Error, OSError) as error:
            if (key := (self._run.run, task)) not in _reported:
                _reported.add(key)
                warn(f"could not {task} in {self._run.run!r}: {error}")
