"""The checkpoint of ours that a call of `train` resumes from."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import transformers

from tiepoint._adapters.trainer import trainer_batch
from tiepoint._adapters.trainer.stock_folders import STATE_FILE
from tiepoint._adapters.trainer.trainer_run import TrainerRun, name_of
from tiepoint._checkpointer import Checkpointer
from tiepoint._core.checkpoint_path import CheckpointPath, is_folder
from tiepoint._errors import NotFoundError
from tiepoint._reader import Reader


class Resume:
    def __init__(
        self, source: Checkpointer | Reader, place: CheckpointPath, opened: contextlib.ExitStack
    ) -> None:
        """Reads the Trainer's state, and nothing of the model yet."""
        self.source, self._place = source, place
        self._found = source.load(place.name, extra={})
        self.name = self._found.info.name
        try:
            state = source.read_file(self._found.info, STATE_FILE)
        except NotFoundError:
            raise NotFoundError(
                f"{str(place)!r} has no {STATE_FILE}, so no Trainer saved it; load it into the "
                "model, and train without resume_from_checkpoint"
            ) from None
        # Where the stock Trainer finds that state.
        self.folder = opened.enter_context(tempfile.TemporaryDirectory())
        Path(self.folder, STATE_FILE).write_bytes(state)
        self._state = json.loads(state)
        self.best: str | None = None
        self.random: dict[str, Any] | None = None
        self.is_loaded = False

    def find_best(self, run: TrainerRun | None) -> None:
        """Sets `best`, unless the stock Trainer finds that checkpoint by itself."""
        best = self._state.get("best_model_checkpoint")
        if run is not None and run.place(self._place.name) == self._place:
            run.keep_if_rescued(name_of(self._state.get("best_global_step") or 0))
            # The run may have been moved since.
            if best and (name := os.path.basename(best)) in run.names():
                self.best = run.path(name)
        elif best and not is_folder(best):
            self.best = best

    def global_batch(self, trainer: Any) -> int | None:
        """None if it cannot be known."""
        if "global_batch" in self._found.extra:
            return int(self._found.extra["global_batch"])
        info = self._found.info
        with contextlib.suppress(*trainer_batch.UNKNOWN):
            arguments = json.loads(self.source.read_file(info, "training_args.json"))
            # A model can be split by its own plan, of which the arguments say nothing.
            if arguments.get("parallelism_config") or trainer.get_tp_size() == 1:
                return trainer_batch.from_arguments(arguments, self._state, info.world_size)
        return None

    def without_deepspeed_load(self) -> contextlib.AbstractContextManager[Any]:
        """The stock Trainer gives the folder to DeepSpeed by a function, not by a method."""
        stock = transformers.trainer.deepspeed_load_checkpoint

        def load(engine: Any, path: str, *given: Any, **named: Any) -> None:
            if path != self.folder:
                stock(engine, path, *given, **named)

        return mock.patch.object(transformers.trainer, "deepspeed_load_checkpoint", load)
