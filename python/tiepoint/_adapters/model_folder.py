"""Puts a model's files into a folder that may hold other things, as save_pretrained does."""

from __future__ import annotations

import os
import re
from pathlib import Path

_WEIGHTS = re.compile(
    r"(adapter_model|model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)
_CHECKPOINT_ONLY = ("tiepoint.json", "state")


def publish(staged: Path, folder: Path) -> None:
    """Moves the files durably. A crash leaves the old weights, the new or none, and never a mix."""
    files = [
        path.relative_to(staged)
        for path in staged.rglob("*")
        if path.is_file() and path.relative_to(staged).parts[0] not in _CHECKPOINT_ONLY
    ]
    for file in files:
        _sync(staged / file)
    weights = {file.name: m for file in files if (m := _WEIGHTS.fullmatch(str(file)))}
    is_adapter = {match[1] == "adapter_model" for match in weights.values()}
    old = {
        path: match
        for path in folder.iterdir()
        if (match := _WEIGHTS.fullmatch(path.name)) and (match[1] == "adapter_model") in is_adapter
    }
    # Loaders start from a single file or an index. An old index must not meet new shards.
    if any(match[2] for match in weights.values()):
        for path in [path for path, match in old.items() if match[4]]:
            path.unlink()
        _sync(folder)
    entries = [file for file in files if str(file) in weights and not weights[file.name][2]]
    for batch in ([file for file in files if file not in entries], entries):
        for file in batch:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            os.replace(staged / file, folder / file)
        for parent in {(folder / file).parent for file in batch}:
            _sync(parent)
    for path in old:
        if path.name not in weights:
            path.unlink(missing_ok=True)
    _sync(folder)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
