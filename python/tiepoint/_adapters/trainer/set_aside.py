"""A folder that is no checkpoint of ours, while it makes way for one or is pruned.

1. Rename it to replaced-NAME-XXXXXXXX or pruned-NAME-XXXXXXXX, from which nothing resumes.
2. If it is pruned, or a commit has durably taken its name, remove the stock tool's files.
3. Give what is left its old place: the whole folder if the name is free, and otherwise entry by
   entry. What would clash gets another name.

No folder is removed unless it is empty. After a crash, the next start takes up at step 2.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

from tiepoint._core import files as _files
from tiepoint._core.checkpoint_path import CheckpointPath, is_folder
from tiepoint._errors import warn

_NAME = re.compile(r"(replaced|pruned)-(.+)-\w{8}")


@dataclasses.dataclass(frozen=True)
class SetAside:
    folder: Path
    place: CheckpointPath
    is_pruned: bool

    @classmethod
    def begin(cls, place: CheckpointPath, why: Literal["replaced", "pruned"]) -> SetAside:
        folder = Path(place.run, f"{why}-{place.name}-{secrets.token_hex(4)}")
        os.rename(str(place), folder)
        return cls(folder, place, why == "pruned")

    @classmethod
    def left_in(cls, run: str, names: re.Pattern[str]) -> Iterator[SetAside]:
        for folder in sorted(Path(run).glob("*-*-*")) if is_folder(run) else ():
            match = _NAME.fullmatch(folder.name)
            if match and names.fullmatch(match[2]) and _files.is_real_folder(folder):
                yield cls(folder, CheckpointPath(run, match[2]), match[1] == "pruned")

    def put_back(self) -> None:
        """Undoes step 1 if no commit came of it. Several processes may try at once."""
        if not self.is_pruned and not os.path.lexists(str(self.place)):
            with contextlib.suppress(OSError):
                self.folder.rename(str(self.place))

    def finish(self, remove_stock_files: Callable[[Path], None]) -> None:
        home, warnings = Path(str(self.place)), []
        if self.is_pruned or (_files.is_real_folder(home) and not self.place.is_foreign()):
            _files.sync(home.parent)
            remove_stock_files(self.folder)
        try:
            if not any(self.folder.iterdir()):
                self.folder.rmdir()
            elif not os.path.lexists(home):
                self.folder.rename(home)
            elif _files.is_real_folder(home):
                warnings = list(_merge(self.folder, home))
            else:
                warnings = [_files.displace(self.folder, home)]
        except FileNotFoundError:
            if self.folder.exists():  # Otherwise another rank has put it back.
                raise
        for message in warnings:
            warn(message)


def _merge(source: Path, destination: Path) -> Iterator[str]:
    taken = set(os.listdir(destination))
    for entry in sorted(source.iterdir()):
        wanted = destination / entry.name
        # Loaders start from a single file or an index, and would take an old one for the model.
        stem = entry.name.removesuffix(".index.json")
        shadows = stem.endswith(".safetensors") and taken & {stem, f"{stem}.index.json"}
        if _files.is_real_folder(entry) and _files.is_real_folder(wanted):
            yield from _merge(entry, wanted)
        elif shadows or os.path.lexists(wanted):
            yield _files.displace(entry, wanted)
        else:
            entry.rename(wanted)
    _files.sync(destination)
    source.rmdir()
