"""What the Trainer's strategies and Fabric's have in common.

They save and load by themselves. CheckpointIO is no use for that, as only the first rank calls it.
"""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

from tiepoint import Error, NotFoundError, Reader, UsageError
from tiepoint._adapters.lightning import folder
from tiepoint.integration import CheckpointPath, Options, warn

if TYPE_CHECKING:
    _Base = Any
else:
    _Base = object


class Saving(_Base):  # type: ignore[misc]
    _has_diverged = False

    def __init__(
        self, *given: Any, checkpointer: Mapping[str, Any] | None = None, **named: Any
    ) -> None:
        super().__init__(*given, **named)
        self._tiepoint_options = Options(checkpointer or {})

    def setup_environment(self) -> None:
        plugin: Any = getattr(self, "_checkpoint_io", None)
        if type(plugin) is AsyncCheckpointIO:
            plugin = plugin.checkpoint_io
        if plugin and type(plugin).save_checkpoint is not TorchCheckpointIO.save_checkpoint:
            raise UsageError(
                f"{type(self).__name__} writes its checkpoints itself, so the plugin "
                f"{type(plugin).__name__} would never save; leave it out"
            )
        super().setup_environment()

    @staticmethod
    def _refuse(storage_options: Any) -> None:
        if storage_options is not None:
            raise UsageError("storage_options is not used; give the strategy checkpointer={...}")

    def remove_checkpoint(self, filepath: Any) -> None:
        if not self.is_global_zero:
            return
        if os.path.islink(filepath):
            os.unlink(filepath)
            return
        if folder.is_stock(filepath):
            super().remove_checkpoint(filepath)
            return
        try:
            with contextlib.suppress(NotFoundError):
                self._prune(CheckpointPath.to_load(filepath))
        except Error as error:
            warn(f"{str(filepath)!r} was not removed: {error}")

    def _prune(self, place: CheckpointPath) -> None:
        run = Reader(place.run, **self._tiepoint_options.for_reader)
        # Lightning takes its last save for a good one, and would remove the last that is.
        latest = run.latest(with_state=True) if self._has_diverged else None
        if latest is not None and latest.name == place.name:
            return
        run.prune_one(place.name)
        if place.is_inside and place.is_local:
            place.finish_save()
            # What is left is the run's private folder, unless the checkpoint had to stay.
            if os.listdir(place.folder) == [".tiepoint"]:
                shutil.rmtree(place.folder)
