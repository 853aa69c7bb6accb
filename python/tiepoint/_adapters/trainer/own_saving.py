"""What a Trainer's subclass writes in its own `_save` or `save_model`, as part of a checkpoint."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import safetensors
import torch

from tiepoint._adapters.trainer.stock_folders import ARGUMENTS_FILE
from tiepoint._core import layout as _layout
from tiepoint._core.checkpoint_path import files_in
from tiepoint._core.model import Model
from tiepoint._core.state import STATE_PART

_WEIGHTS = re.compile(r"(adapter_)?model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


def overrides(classes: Collection[type], *methods: str) -> bool:
    """Whether one of a Trainer's classes, other than transformers' and ours, defines one."""
    return any(
        method in vars(kind)
        for kind in classes
        for method in methods
        if not kind.__module__.startswith(("transformers.", "tiepoint."))
    )


def collect(folder: Path, model: Model) -> tuple[dict[str, bytes], bool]:
    """The files to attach, and whether they take the place of the model's own tensor files."""
    subfolders = set(model.folders.values()) - {STATE_PART}
    paths = [path for name in ("", *subfolders) for path in sorted(folder.glob(f"{name or '.'}/*"))]
    weights = [path for path in paths if _WEIGHTS.fullmatch(path.name)]
    is_same = not any(folder.rglob("*.bin")) or list(folder.rglob("*.bin")) == [
        folder / ARGUMENTS_FILE
    ]
    is_same = is_same and (not weights or _hold_model(folder, weights, model))
    for path in [folder / ARGUMENTS_FILE, *(weights if is_same else ())]:
        path.unlink(missing_ok=True)
    return files_in(str(folder)), not is_same


def _hold_model(folder: Path, weights: list[Path], model: Model) -> bool:
    seen: set[str] = set()
    for path in (path for path in weights if path.suffix == ".safetensors"):
        with safetensors.safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118 It is no mapping.
                seen.add(name := path.relative_to(folder).with_name("_").as_posix()[:-1] + key)
                if not _is_equal(model.tensors.get(name), file.get_tensor(key)):
                    return False
    in_files = (g for g in model.groups() if model.folders.get(g[0]) != STATE_PART)
    return not any(map(seen.isdisjoint, in_files))


def _is_equal(own: Any, written: torch.Tensor) -> bool:
    return _layout.is_whole(own) and own.dtype == written.dtype and torch.equal(own.cpu(), written)


def move_to_state(model: Model) -> None:
    """For a model whose folder is filled by attached files."""
    model.folders = dict.fromkeys(model.tensors, STATE_PART)
    model.file_stem = "no_model"
