"""When a torchtitan job saves, and what it starts from."""

from __future__ import annotations

import dataclasses
import logging
import os
from pathlib import Path
from typing import Any

from torchtitan.components import checkpointer as stock
from torchtitan.config import Configurable

import tiepoint
from tiepoint._adapters.torchtitan.contents import Contents
from tiepoint._load.offered import instead_of_lost
from tiepoint.integration import CheckpointPath, Options, check_save, warn

_LOG = logging.getLogger("tiepoint")
_SEED = "step-0"
_STOCK_MARK = ".metadata"


class CheckpointManager(Configurable):  # type: ignore[misc]
    """It has the calls that torchtitan's trainer makes of its BaseCheckpointManager. That class's
    own code lists and removes folders, which here is the run's business."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(stock.CheckpointManager.Config):  # type: ignore[misc]
        """torchtitan's options. `folder` may also be an s3:// or grpc:// URL.

        Attributes:
            options: Those of a Checkpointer, such as "rescue" and "stop_on", and of its `save`:
                "dtype", "names", "ties", "aliases", "may_differ" and "max_file_size".
        """

        options: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __init__(self, config: Config, **parts: Any) -> None:
        self._config, self._parts = config, parts
        given = dict(config.options)
        self._dtype = given.pop("dtype", None)
        options = Options({"keep_last": config.keep_latest_k or None} | given)
        self._for_reader = options.for_reader
        is_url = "://" in config.folder
        target = config.folder if is_url else os.path.join(parts["base_folder"], config.folder)
        for_job = options.for_reader if config.load_only else options.for_checkpointer
        self._checkpointer = checkpointer = tiepoint.Checkpointer(target, **for_job)
        self._is_exempt = config.purge_exempt and config.purge_exempt.build()
        try:
            with checkpointer.preparing():
                self._contents = Contents(parts, options.for_save, checkpointer.rank)
                if not config.load_only:
                    check_save(
                        self._contents.to_save(self._dtype, model_only=True),
                        checkpointer.world_size,
                    )
        except BaseException:
            checkpointer.close()
            raise

    def load(self, step: int = -1) -> bool:
        """Resumes from that step, or from the run's latest, or makes the first load."""
        checkpointer, trains = self._checkpointer, not self._config.load_only
        if trains:
            checkpointer.begin_training()
        if step == -1:
            info = checkpointer.latest(with_state=True, in_memory=True) or self._listed(_SEED)
            if not (info and info.in_memory):
                self._warn_of_export(info)
        elif (info := self._listed(f"step-{step}")) is not None and trains:
            checkpointer.begin_training(resumes_from=info)
        if info is None or (step == -1 and self._has_newer_stock_folder(info)):
            return self._load_first(step)
        try:
            self._resume(info)
        except tiepoint.Error as error:
            if (info := instead_of_lost(checkpointer, info, error)) is None:
                return self._load_first(step)
            self._resume(info)
        return True

    def save(self, curr_step: int, last_step: bool = False) -> bool:
        """The trainer calls it after every step. It returns whether a save was made or begun."""
        config, checkpointer = self._config, self._checkpointer
        if config.load_only:
            return False
        is_due = checkpointer.should_save(curr_step) or curr_step % config.interval == 0
        is_due |= last_step or (curr_step == 1 and config.enable_first_step_checkpoint)
        if not (is_due or checkpointer.rescues):
            return False
        # The keepers would commit the step before a model alone, as the run's latest.
        is_export = last_step and config.last_save_model_only and not checkpointer.rescues
        name, overlap = f"step-{curr_step}", config.async_mode == "async_with_pinned_mem"
        with checkpointer.preparing():
            dtype = self._dtype or (config.export_dtype if is_export else None)
            # Training starts from a seed checkpoint's weights, so they are not cast.
            is_seed = curr_step == 0
            arguments = self._contents.to_save(None if is_seed else dtype, is_export or is_seed)
            arguments |= {"step": curr_step, "overwrite": True}
            if is_due:
                self._pin_exempt()
                arguments["replaces"] = self._stock_files(name)
        if not is_due:
            checkpointer.snapshot(name, **arguments, overlap=overlap)
        elif last_step or checkpointer.should_stop() or config.async_mode == "disabled":
            checkpointer.save(name, **arguments)
        else:
            checkpointer.save_async(name, **arguments, overlap=overlap)
        if checkpointer.should_stop() and not last_step:
            checkpointer.close()
            raise tiepoint.Stopped(curr_step)
        return is_due

    def maybe_wait_for_staging(self) -> None:
        self._checkpointer.wait_copied()

    def maybe_wait_for_saving(self) -> None:
        self._checkpointer.wait()

    def close(self) -> None:
        self._checkpointer.close()

    def _listed(self, name: str) -> tiepoint.Info | None:
        return next((info for info in self._checkpointer.list() if info.name == name), None)

    def _warn_of_export(self, resumed: tiepoint.Info | None) -> None:
        latest = self._checkpointer.latest()
        if latest and latest.step and not (resumed and resumed.id == latest.id):
            warn(
                f"{latest.name!r} holds only the model, so the job goes on from "
                f"{repr(resumed.name) if resumed else 'its start'}; set last_save_model_only=False "
                "in a job that may be continued"
            )

    def _resume(self, info: tiepoint.Info) -> None:
        _LOG.info("resuming from %s", info.name)
        if info.name == _SEED:
            self._contents.load_model(self._checkpointer, info)
        else:
            self._contents.load(self._checkpointer, info, self._config.exclude_from_loading)

    def _load_first(self, step: int) -> bool:
        """Hugging Face's weights and torchtitan's own checkpoints are left to torchtitan."""
        config, path = self._config, self._config.initial_load_path
        place = CheckpointPath.to_load(path) if path and not config.initial_load_in_hf else None
        if step != -1 or place is None or self._stock_step() != -1 or _is_stock(str(place)):
            return bool(self._stock_manager().load(step))
        with tiepoint.Checkpointer(place.run, **self._for_reader) as other:
            if config.initial_load_model_only:
                self._contents.load_model(other, place.name)
            else:
                self._contents.load(other, place.name, config.exclude_from_loading)
        return True

    def _stock_manager(self) -> Any:
        """One that only loads, and so starts no thread."""
        fields = dataclasses.fields(stock.CheckpointManager.Config)
        given = {field.name: getattr(self._config, field.name) for field in fields if field.init}
        # It finds no checkpoints of its own in /dev/null.
        folder = os.devnull if "://" in self._config.folder else self._checkpointer.target
        loading = {"folder": folder, "keep_latest_k": 0, "async_mode": "disabled"}
        return stock.CheckpointManager.Config(**given | loading).build(**self._parts)

    def _stock_step(self) -> int:
        """That of the last checkpoint which torchtitan's own manager has saved here, or -1."""
        folders = Path(self._checkpointer.target).glob(f"step-*/{_STOCK_MARK}")
        numbers = (path.parent.name.removeprefix("step-") for path in folders)
        return max(map(int, filter(str.isdecimal, numbers)), default=-1)

    def _has_newer_stock_folder(self, info: tiepoint.Info) -> bool:
        """As when a job has gone back to torchtitan's own manager for a while."""
        step = self._stock_step()
        mark = Path(self._checkpointer.target, f"step-{step}", _STOCK_MARK)
        return step > (info.step or 0) and mark.stat().st_mtime > info.time.timestamp()

    def _stock_files(self, name: str) -> list[str] | None:
        """Those under that name, as of a save that was killed. torchtitan would write over them."""
        place = CheckpointPath.within(self._checkpointer.target, name)
        if not place.is_foreign():
            return None
        return [file for file in os.listdir(str(place)) if file.endswith((".distcp", _STOCK_MARK))]

    def _pin_exempt(self) -> None:
        """A checkpoint is pinned before the second save after it, the first that could prune it."""
        if self._is_exempt and self._checkpointer.rank == 0:
            for info in self._checkpointer.list():
                is_ours = info.name == f"step-{info.step}" and not info.abandoned
                if is_ours and not info.pinned and self._is_exempt(info.step):
                    self._checkpointer.pin(info)


def _is_stock(path: str) -> bool:
    """Ours may be behind s3:// or grpc://, and any other URL is torchtitan's."""
    if "://" in path:
        return not path.startswith(("s3://", "grpc://", "grpcs://"))
    return os.path.exists(os.path.join(path, _STOCK_MARK))
