"""What a Checkpointer and a Reader both offer to any one process."""

from __future__ import annotations

import abc
import builtins
import contextlib
import os
from collections.abc import Collection, Iterator

from tiepoint import _native
from tiepoint._core import arguments as _arguments
from tiepoint._reporting import Watch, issue_messages, log_copy
from tiepoint._results import Info, info_from


def reference(name: str | Info) -> tuple[str, str]:
    """How C++ takes a checkpoint. An Info means that very commit, and no later one of its name."""
    if isinstance(name, Info):
        return name.name, name.id
    return _arguments.text(name, "a checkpoint's name"), ""


class Run(abc.ABC):
    _connect_options: _native.ConnectOptions
    _target: str

    @abc.abstractmethod
    def _client(self) -> _native.RunClient: ...

    def _issue_warnings(self) -> None:
        issue_messages(self._connect_options)

    @contextlib.contextmanager
    def _asking(self) -> Iterator[_native.RunClient]:
        try:
            yield self._client()
        finally:
            self._issue_warnings()

    @property
    def target(self) -> str:
        """The run's absolute folder, or its address."""
        return self._target

    def checkpoint(self, name: str | Info) -> _native.Checkpoint:
        """For integrations: opens a checkpoint, which is not pruned while the result exists."""
        with self._asking() as run:
            return run.open(reference(name))

    def list(self) -> builtins.list[Info]:
        """The run's checkpoints, oldest first."""
        with self._asking() as run:
            return [info_from(info) for info in run.list()]

    def verify(self, name: str | Info = "latest", *, timeout: float | None = None) -> None:
        """Reads every byte. Raises a CorruptionError that names the damaged files and tensors."""
        wanted = reference(name)
        label = f"verifying {wanted[0]!r}"
        with self._asking() as run, Watch(self._connect_options, label) as watch:
            run.verify(wanted, _arguments.seconds(timeout), watch)

    def files(self, name: str | Info) -> builtins.list[str]:
        """The paths of the files that a save has written, but for the manifest."""
        return self.checkpoint(name).files()

    def read_file(self, name: str | Info, path: str) -> bytes:
        """The checked contents of a file that was attached to a checkpoint."""
        path = _arguments.text(path, "the path")
        return self.checkpoint(name).read_file(path)

    def delete(self, name: str | Info) -> None:
        """Deletes a checkpoint's whole folder, with whatever else is in it, unless it is pinned."""
        with self._asking() as run:
            run.delete(reference(name))

    def pin(self, name: str | Info) -> None:
        """Protects a checkpoint from pruning, deletion and overwriting."""
        with self._asking() as run:
            run.pin(reference(name))

    def unpin(self, name: str | Info) -> None:
        with self._asking() as run:
            run.unpin(reference(name))

    def strip(self, name: str | Info) -> Info:
        """Removes a checkpoint's optimizer state and `extra`, atomically, and keeps its models.

        It is refused for one that is pinned or being read, and for the one that a job would resume
        from.
        """
        wanted = reference(name)
        with (
            self._asking() as run,
            Watch(self._connect_options, f"stripping {wanted[0]!r}") as watch,
        ):
            return info_from(run.strip(wanted, watch))

    def copy(
        self,
        name: str | Info,
        target: _arguments.Target,
        new_name: str | None = None,
        *,
        overwrite: bool = False,
    ) -> Info:
        """Copies a checkpoint with all its state into the run `target`, checked and atomically.

        Args:
            new_name: Of the copy, by default the same.
            overwrite: Replace a checkpoint of that name.
        """
        options, there = self._connect_options, os.fsencode(_arguments.target(target))
        source = self.checkpoint(name)
        try:
            new_name = source.info().name if new_name is None else _arguments.text(new_name, "name")
            with Watch(options, f"copying {new_name!r}") as watch:
                info = info_from(
                    _native.copy(source, there, new_name, options, bool(overwrite), watch)
                )
        finally:
            # An open checkpoint holds off pruning, and a traceback would keep it open.
            del source
        log_copy(info)
        self._issue_warnings()
        return info

    def amend(self, name: str) -> builtins.list[str]:
        """Accepts edits to the attached files of a checkpoint in a folder, and gives their paths.

        It is atomic, keeps the name, the sequence number and the pin, and refuses changed tensors.
        """
        with self._asking():
            return _native.amend(
                os.fsencode(self._target), reference(name)[0], self._connect_options
            )

    def prune(self, keep_last: int, *, keep: Collection[str] = (), prefix: str = "") -> None:
        """Applies `keep_last` now, as a save would.

        Args:
            keep_last: As for Checkpointer.
            keep: The names of checkpoints that stay, and count towards `keep_last`.
            prefix: Prune only among those that were saved as this and a number.
        """
        count = _arguments.integer(keep_last, "keep_last", 1, 2**31 - 1)
        names = [reference(name)[0] for name in ([keep] if isinstance(keep, str) else keep)]
        with self._asking() as run:
            run.prune_to_last(count, names, _arguments.text(prefix, "prefix"))

    def prune_one(self, name: str) -> None:
        """Removes a checkpoint as retention would: not while it is pinned or being read, and not
        the files that others have put into it."""
        with self._asking() as run:
            run.prune(_arguments.text(name, "a checkpoint's name"))
