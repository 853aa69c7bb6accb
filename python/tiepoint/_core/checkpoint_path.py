"""Where a checkpoint is, for the frameworks that name one by its path."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import os
from pathlib import Path

from tiepoint import _native
from tiepoint._core import arguments as _arguments
from tiepoint._errors import UsageError


def is_folder(target: str) -> bool:
    return "://" not in target


def absolute(path: _arguments.Target) -> str:
    """Of TARGET/NAME. A `~` means what it does to a Checkpointer for TARGET."""
    if isinstance(path, (str, os.PathLike)) and (text := os.fsdecode(path)).startswith("~"):
        run, name = os.path.split(text.rstrip("/"))
        if run:
            return os.path.join(_arguments.target(run), name)
    return _arguments.target(path)


@dataclasses.dataclass(frozen=True)
class CheckpointPath:
    run: str
    name: str
    # The symbolic link through which a save comes here.
    link: str | None = dataclasses.field(default=None, compare=False)

    @classmethod
    def within(cls, target: _arguments.Target, name: str) -> CheckpointPath:
        """A name in a run, which compares equal however the run is spelt."""
        text = _arguments.target(target)
        return cls(os.path.realpath(text) if is_folder(text) else text.rstrip("/"), name)

    @classmethod
    def to_load(cls, path: _arguments.Target) -> CheckpointPath:
        """Splits TARGET/NAME. A symbolic link such as `best` stands for what it points to."""
        text = absolute(path)
        text = os.path.realpath(text) if is_folder(text) else text.rstrip("/")
        run, _, name = text.rpartition("/")
        if not name or is_folder(run) != is_folder(text):
            raise UsageError(f"{os.fspath(path)!r} names no checkpoint; write TARGET/NAME")
        return cls(run or "/", name)

    @classmethod
    def of(cls, path: _arguments.Target) -> CheckpointPath:
        """The same for a save. A link at NAME is followed only to an empty folder, to nothing, or
        to what was saved through that very link. Otherwise it is the link that gives way."""
        text = absolute(path)
        behind, given = cls.to_load(text), Path(text)
        if not is_folder(text) or not os.path.islink(given):
            return behind
        here = cls(os.path.realpath(given.parent), given.name)
        with contextlib.suppress(OSError):
            is_free = not given.exists() or not os.listdir(given)
            if is_free or _native.has_link_note(behind.run, behind._key_of(str(here))):
                return dataclasses.replace(behind, link=str(here))
        return here

    def __str__(self) -> str:
        return f"{self.run.rstrip('/')}/{self.name}"

    @property
    def is_local(self) -> bool:
        """Whether the run is a folder on this host, and not behind a URL."""
        return is_folder(self.run)

    def is_foreign(self) -> bool:
        """Whether this is a folder that no save of ours made. A damaged checkpoint is ours."""
        return self.is_local and _native.is_foreign_folder(str(self))

    def prepare_save(self) -> None:
        """Lets later saves go through the link that this one goes through."""
        if self.link is not None:
            _native.write_link_note(self.run, self._key_of(self.link))

    def _key_of(self, link: str) -> str:
        return hashlib.sha256(os.fsencode(f"{link}/{self.name}")).hexdigest()[:32]


def files_in(folder: str) -> dict[str, bytes]:
    """What a library wrote into a scratch folder, to be attached. Hidden files cannot be."""
    paths = {path.relative_to(folder): path for path in Path(folder).rglob("*") if path.is_file()}
    return {
        name.as_posix(): path.read_bytes()
        for name, path in paths.items()
        if not any(word.startswith(".") for word in name.parts)
    }
