"""Where a checkpoint is, for the frameworks that name one by its path.

A framework takes any path, but a run has no checkpoint with a hidden name, or named `latest`. Such
a folder becomes a run of its own, with the checkpoint inside and a link to each of its files. So it
can be renamed, copied and removed as a whole, and from_pretrained opens it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import os
import re
from pathlib import Path

from tiepoint import _native
from tiepoint._core import arguments as _arguments
from tiepoint._errors import UsageError, warn

_INSIDE = "tiepoint-checkpoint"
# With links to these, the folder would pass for the checkpoint itself.
_NOT_LINKED = ("tiepoint.json", "state")
_NO_CHECKPOINTS_NAME = re.compile(r"^\.|^latest\Z|[\x00-\x1f\x7f\ud800-\udfff]")


def is_folder(target: str) -> bool:
    return "://" not in target


def absolute(path: _arguments.Target) -> str:
    """The absolute form of TARGET/NAME. A `~` means what it does to a Checkpointer for TARGET."""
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
        place = cls(run or "/", name)
        has_inside = os.path.isdir(f"{text}/{_INSIDE}") if place.is_local else name.startswith(".")
        return place.inside() if has_inside else place

    @classmethod
    def of(cls, path: _arguments.Target) -> CheckpointPath:
        """Splits TARGET/NAME for a save. If no checkpoint can have the name, it makes a folder of
        that name, and returns the checkpoint inside."""
        place = cls.as_named(path)
        if not (place.is_local and _NO_CHECKPOINTS_NAME.search(place.name)):
            return place
        # All ranks do this at once. Errors are ignored, as the save names what is in its way.
        with contextlib.suppress(OSError):
            if os.path.islink(str(place)):
                os.unlink(str(place))
        with contextlib.suppress(OSError):
            os.makedirs(str(place))
        return place.inside()

    @classmethod
    def as_named(cls, path: _arguments.Target) -> CheckpointPath:
        """For a save that refuses such a name. A link at NAME is followed only to an empty folder,
        to nothing, or to what was saved through that very link. Otherwise the link gives way."""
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

    def inside(self) -> CheckpointPath:
        """The checkpoint that this path stands for, where the folder cannot be one itself."""
        return dataclasses.replace(self, run=str(self), name=_INSIDE)

    @property
    def is_inside(self) -> bool:
        return self.name == _INSIDE

    @property
    def folder(self) -> str:
        """The path by which the framework knows it."""
        return self.run if self.is_inside else str(self)

    def __str__(self) -> str:
        return f"{self.run.rstrip('/')}/{self.name}"

    @property
    def is_local(self) -> bool:
        """Whether the run is a folder on this host, and not behind a URL."""
        return is_folder(self.run)

    def is_foreign(self) -> bool:
        """Whether this is a folder that no save of ours made. A damaged checkpoint is ours."""
        return self.is_local and _native.is_foreign_folder(str(self))

    def is_outdated_by(self, file: str) -> bool:
        """Whether the framework has since saved into the folder by itself, writing that file."""
        paths = os.path.join(self.run, file), os.path.join(str(self), "tiepoint.json")
        if not (self.is_inside and all(map(os.path.isfile, paths))):
            return False
        return os.path.getmtime(paths[0]) > os.path.getmtime(paths[1])

    def prepare_save(self) -> None:
        """Lets later saves go through the link that this one goes through."""
        if self.link is not None:
            _native.write_link_note(self.run, self._key_of(self.link))

    def finish_save(self) -> None:
        """One rank calls it after the commit. It brings the links to a checkpoint up to date."""
        if not (self.is_inside and os.path.isdir(self.run)):
            return
        names = {path.name for path in Path(str(self)).glob("*")}.difference(_NOT_LINKED)
        for path in sorted({*Path(self.run).iterdir(), *(Path(self.run, name) for name in names)}):
            target = f"{_INSIDE}/{path.name}"
            if path.is_symlink() and os.readlink(path) == target:
                if path.name not in names:
                    path.unlink()
            elif path.name in names:
                displaced = os.path.lexists(path) and _native.move_aside(str(path))
                with contextlib.suppress(OSError):  # Not every file system has links.
                    path.symlink_to(target)
                if displaced:
                    warn(displaced)

    def _key_of(self, link: str) -> str:
        return hashlib.sha256(os.fsencode(f"{link}/{self.name}")).hexdigest()[:32]


def files_in(folder: str, *, hidden: bool = False) -> dict[str, bytes]:
    """What a library wrote into a scratch folder. Hidden files cannot be attached as they are."""
    paths = {path.relative_to(folder): path for path in Path(folder).rglob("*") if path.is_file()}
    return {
        name.as_posix(): path.read_bytes()
        for name, path in paths.items()
        if hidden or not any(word.startswith(".") for word in name.parts)
    }
