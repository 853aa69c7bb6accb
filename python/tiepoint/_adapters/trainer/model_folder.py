"""Puts a model's files into a folder that may hold other things, as save_pretrained does."""

from __future__ import annotations

import os
import re
from pathlib import Path

from tiepoint._core.files import displace, sync
from tiepoint._errors import warn

_WEIGHTS = re.compile(
    r"(?P<stem>adapter_model|model|pytorch_model)(?P<shard>-\d{5}-of-\d{5})?"
    r"\.(?P<format>safetensors|bin)(?P<index>\.index\.json)?"
)
_CHECKPOINT_ONLY = ("tiepoint.json", "state")


def publish(staged: Path, folder: Path) -> None:
    """Moves the files durably. A crash leaves the old weights, the new or none, and never a mix.

    Only files of the same names, and earlier weights of the same format, are replaced. A link that
    is in the way is renamed and never followed.
    """
    files = [
        path.relative_to(staged)
        for path in staged.rglob("*")
        if path.is_file() and path.relative_to(staged).parts[0] not in _CHECKPOINT_ONLY
    ]
    for file in files:
        sync(staged / file)
    weights = {file.name: m for file in files if (m := _WEIGHTS.fullmatch(str(file)))}
    kinds = {match.group("stem", "format") for match in weights.values()}
    present = {path: m for path in folder.iterdir() if (m := _WEIGHTS.fullmatch(path.name))}
    old = {path: m for path, m in present.items() if m.group("stem", "format") in kinds}
    warnings = []

    def remove(path: Path) -> None:
        if path.is_symlink():
            warnings.append(displace(path))
        else:
            path.unlink(missing_ok=True)

    # Loaders start from a single file or an index. An old index must not meet new shards.
    if any(match["shard"] for match in weights.values()):
        for path in [path for path, match in old.items() if match["index"]]:
            remove(path)
        sync(folder)
    entries = [file for file in files if str(file) in weights and not weights[file.name]["shard"]]
    for batch in ([file for file in files if file not in entries], entries):
        for file in batch:
            for step in (*reversed(file.parents[:-1]), file):
                if (folder / step).is_symlink():
                    remove(folder / step)
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            os.replace(staged / file, folder / file)
        for parent in {(folder / file).parent for file in batch}:
            sync(parent)
    for path in old:
        if path.name not in weights:
            remove(path)
    # Loaders prefer safetensors, and would take those for the new model.
    preferred = {stem.removeprefix("pytorch_") for stem, form in kinds if form == "bin"}
    for path, match in present.items():
        is_entry = match["format"] == "safetensors" and not match["shard"]
        if is_entry and match["stem"] in preferred and path not in old:
            warnings.append(displace(path))
    sync(folder)
    for message in warnings:
        warn(message)
