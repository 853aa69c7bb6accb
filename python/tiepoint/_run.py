"""What a Checkpointer and a Reader both offer to any one process."""

from __future__ import annotations

import abc
import builtins

from tiepoint import _arguments, _native
from tiepoint._results import Info, info_from


def checkpoint_name(name: str | Info) -> str:
    return name.name if isinstance(name, Info) else _arguments.text(name, "a checkpoint's name")


class Run(abc.ABC):
    @abc.abstractmethod
    def _client(self) -> _native.RunClient: ...

    def list(self) -> builtins.list[Info]:
        """The run's checkpoints, oldest first."""
        return [info_from(info) for info in self._client().list()]

    def verify(self, name: str | Info = "latest", *, timeout: float | None = None) -> None:
        """Reads every byte. Raises a CorruptionError that names the damaged files and tensors."""
        self._client().verify(checkpoint_name(name), _arguments.seconds(timeout))

    def read_file(self, name: str | Info, path: str) -> bytes:
        """The checked contents of a file that was attached to a checkpoint."""
        checkpoint = self._client().open(checkpoint_name(name))
        return checkpoint.read_file(_arguments.text(path, "the path"))
