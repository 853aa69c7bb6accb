"""Where a checkpoint is, for the frameworks that name one by its path."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from pathlib import Path

from tiepoint import _arguments
from tiepoint._errors import UsageError


def is_folder(target: str) -> bool:
    return "://" not in target


@dataclasses.dataclass(frozen=True)
class Place:
    run: str
    name: str

    @classmethod
    def of(cls, path: _arguments.Target) -> Place:
        """Splits TARGET/NAME."""
        text = _arguments.target(path)
        # A symbolic link such as `best` stands for the checkpoint that it points to.
        text = os.path.realpath(text) if is_folder(text) else text.rstrip("/")
        run, _, name = text.rpartition("/")
        if not name or is_folder(run) != is_folder(text):
            raise UsageError(f"{os.fspath(path)!r} names no checkpoint; write TARGET/NAME")
        return cls(run or "/", name)

    def __str__(self) -> str:
        return f"{self.run.rstrip('/')}/{self.name}"

    def is_foreign(self) -> bool:
        """Whether this is a folder that no save of ours made. A damaged checkpoint is ours."""
        folder = Path(str(self))
        signs = ("tiepoint.json", "state/table.pb")
        return (
            is_folder(self.run)
            and folder.is_dir()
            and not any((folder / sign).exists() for sign in signs)
        )

    def remove_if_empty(self) -> None:
        """Scripts often make the folder first, on every rank, and a save takes no name twice."""
        if is_folder(self.run):
            with contextlib.suppress(OSError):
                os.rmdir(str(self))


def files_in(folder: str) -> dict[str, bytes]:
    """What a library wrote into a scratch folder, to be attached. Hidden files cannot be."""
    paths = {path.relative_to(folder): path for path in Path(folder).rglob("*") if path.is_file()}
    return {
        name.as_posix(): path.read_bytes()
        for name, path in paths.items()
        if not any(word.startswith(".") for word in name.parts)
    }
