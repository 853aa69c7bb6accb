"""What a Checkpointer and a Reader both offer to any one process."""

from __future__ import annotations

import abc
import builtins

from tiepoint import _native
from tiepoint._core import arguments as _arguments
from tiepoint._reporting import Watch, issue_messages
from tiepoint._results import Info, info_from


def checkpoint_name(name: str | Info) -> str:
    return name.name if isinstance(name, Info) else _arguments.text(name, "a checkpoint's name")


class Run(abc.ABC):
    _connect_options: _native.ConnectOptions

    @abc.abstractmethod
    def _client(self) -> _native.RunClient: ...

    def _issue_warnings(self) -> None:
        issue_messages(self._connect_options)

    def _prune(self, name: str) -> None:
        """Removes a checkpoint as retention would, with its exceptions."""
        self._client().prune(name)
        self._issue_warnings()

    def list(self) -> builtins.list[Info]:
        """The run's checkpoints, oldest first."""
        return [info_from(info) for info in self._client().list()]

    def verify(self, name: str | Info = "latest", *, timeout: float | None = None) -> None:
        """Reads every byte. Raises a CorruptionError that names the damaged files and tensors."""
        name = checkpoint_name(name)
        with Watch(self._connect_options, f"verifying {name!r}") as watch:
            self._client().verify(name, _arguments.seconds(timeout), watch)
        self._issue_warnings()

    def read_file(self, name: str | Info, path: str) -> bytes:
        """The checked contents of a file that was attached to a checkpoint."""
        checkpoint = self._client().open(checkpoint_name(name))
        try:
            self._issue_warnings()
            return checkpoint.read_file(_arguments.text(path, "the path"))
        finally:
            # An open checkpoint holds off pruning, and a traceback would keep it open.
            del checkpoint
