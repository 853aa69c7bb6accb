"""The files that a caller attaches to a save."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tiepoint._core import arguments as _arguments
from tiepoint._core.checkpoint_path import files_in
from tiepoint._errors import LimitError, StorageError, UsageError, listing, warn

# What is read from paths is held in memory.
_MOST_BYTES_FROM_PATHS = 1 << 30
# This ends a walk through links that lead in a circle.
_MOST_ENTRIES_IN_A_FOLDER = 8192


def given(files: Mapping[str, Any] | None) -> dict[str, bytes]:
    """The contents by path, for the argument `files`."""
    try:
        sources = _sources(_arguments.mapping(files, "files"))
        _check_size([source for source in sources.values() if isinstance(source, Path)])
        return {path: s.read_bytes() if isinstance(s, Path) else s for path, s in sources.items()}
    except OSError as error:
        raise StorageError(f"cannot read what files= names: {error}") from error


def _sources(files: Mapping[str, Any]) -> dict[str, bytes | Path]:
    result: dict[str, bytes | Path] = {}
    for path, contents in files.items():
        label = f"files[{_arguments.text(path, 'a path in files')!r}]"
        if isinstance(contents, os.PathLike):
            source = Path(contents)
            result |= _of_folder(source, path, label) if source.is_dir() else {path: source}
        elif isinstance(contents, (bytes, bytearray)):
            result[path] = bytes(contents)
        elif isinstance(contents, str):
            result[path] = _arguments.text(contents, label).encode()
            if os.path.isfile(contents) or (os.sep in contents and os.path.isdir(contents)):
                warn(
                    f"{label} is the text {contents!r}, and the file holds just that; to attach "
                    f"what lies at that path, give pathlib.Path({contents!r})"
                )
        else:
            raise UsageError(
                f"{label} must be bytes, text or a Path, not a {type(contents).__name__}"
            )
    return result


def _check_size(paths: list[Path]) -> None:
    sizes = [path.stat().st_size for path in paths]
    # A pipe or a device has no size, and may never end.
    if odd := [str(path) for path in paths if not path.is_file()]:
        raise UsageError(f"files= names {listing(odd)}, which are no plain files")
    if sum(sizes) > _MOST_BYTES_FROM_PATHS:
        size, largest = max(zip(sizes, paths, strict=True))
        raise LimitError(
            f"the paths in files= hold {sum(sizes)} bytes, more than the limit of "
            f"{_MOST_BYTES_FROM_PATHS}, and {str(largest)!r} has {size} of them; save what is "
            "large as tensors, or keep it outside the checkpoint"
        )


def _of_folder(folder: Path, place: str, label: str) -> dict[str, Path]:
    def fail(error: OSError) -> None:
        raise error

    paths: list[Path] = []
    hidden: list[str] = []
    count = 0
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        hidden += [name for name in folders + names if name.startswith(".")]
        folders[:] = [name for name in folders if not name.startswith(".")]
        paths += [Path(parent, name) for name in names if not name.startswith(".")]
        if (count := count + len(folders) + len(names)) > _MOST_ENTRIES_IN_A_FOLDER:
            raise LimitError(
                f"{label} has more entries than the limit of {_MOST_ENTRIES_IN_A_FOLDER}"
            )
    if hidden:
        warn(f"{label} is attached without {listing(hidden)}, as a checkpoint has no hidden files")
    elif not paths:
        warn(f"{label} is a folder without files, so nothing of it is attached")
    return {(place / path.relative_to(folder)).as_posix(): path for path in paths}


def of_tokenizer(tokenizer: Any) -> dict[str, bytes]:
    """What a tokenizer or a processor writes for from_pretrained."""
    if not callable(getattr(tokenizer, "save_pretrained", None)):
        raise UsageError(
            f"tokenizer must have save_pretrained, and a {type(tokenizer).__name__} has not; give "
            "its files as files="
        )
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return files_in(folder)
