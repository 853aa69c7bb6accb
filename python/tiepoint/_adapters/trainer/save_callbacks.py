"""Callbacks and subclasses that read a checkpoint's folder after its save, or write into it."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import transformers

from tiepoint._adapters.trainer import subclasses


def use_the_folder(trainer: Any) -> bool:
    # TRL only writes a model card into output_dir, which is no reason to wait for a save.
    methods = subclasses.overrides(type(trainer).__mro__, "_save_checkpoint")
    return any(not method.__module__.startswith("trl.") for method in methods) or any(
        map(_uses_the_folder, trainer.callback_handler.callbacks)
    )


def _uses_the_folder(callback: Any) -> bool:
    on_save = getattr(type(callback), "on_save", None)
    if on_save is None or on_save is transformers.TrainerCallback.on_save:
        return False
    if not on_save.__module__.startswith("transformers."):
        return True
    # The reporting tools upload a checkpoint only if they are set to.
    setting = getattr(callback, "_log_model", getattr(callback, "_log_artifacts", True))
    return bool(getattr(setting, "is_enabled", setting))


class FolderWatch:
    """Notices whether the files that a folder has now are later rewritten or removed."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._stamps = {path: self._stamp(path) for path in paths}

    @staticmethod
    def _stamp(path: Path) -> tuple[int, ...] | None:
        try:
            status = os.stat(path)
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns

    def changed(self) -> list[str]:
        return [path.name for path, stamp in self._stamps.items() if self._stamp(path) != stamp]
