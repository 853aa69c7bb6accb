"""The part of TrainerMixin that resumes training, and loads the best model."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import json
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers

from tiepoint import (
    Checkpointer,
    Error,
    Info,
    LayoutError,
    Loaded,
    NotFoundError,
    PerRank,
    Reader,
    UsageError,
)
from tiepoint._adapters.torch import generators as torch_random
from tiepoint._adapters.trainer import contents, subclasses, trainer_batch
from tiepoint._adapters.trainer.data_position import POSITION_FILE, Origin, Position
from tiepoint._adapters.trainer.diversion import diverted
from tiepoint._adapters.trainer.session import Part
from tiepoint._adapters.trainer.stock_folders import STATE_FILE
from tiepoint._adapters.trainer.trainer_run import TrainerRun
from tiepoint._core.model import NamesOf, describe
from tiepoint._load.offered import commit_instead_of_lost
from tiepoint._results import why_state_is_gone
from tiepoint.integration import CheckpointPath, warn

_LENIENT = 'To resume with the rest, give the Trainer checkpointer={"strict": False}'
_LOADS = (
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_load_scaler",
    "_load_rng_state",
)


@dataclasses.dataclass(eq=False)
class _Resume(transformers.TrainerCallback):  # type: ignore[misc]
    """The checkpoint of ours that a call of `train` resumes from."""

    source: Checkpointer | Reader
    info: Info
    # What the stock Trainer is given: the checkpoint's own, or else a stand-in.
    folder: str
    best: str | None = None
    random: dict[str, Any] | None = None
    # The model's names, while they are loaded and the optimizer is not.
    loaded_names: set[str] | None = None
    is_loaded: bool = False
    has_begun: bool = False
    # Whether it was imported with the stock Trainer's own files of state, which that then reads.
    has_stock_state: bool = False

    def on_train_begin(self, *_given: Any, **_named: Any) -> None:
        if not self.is_loaded:
            raise UsageError(
                f"transformers {transformers.__version__}, or this Trainer's class, did not call "
                "_load_optimizer_and_scheduler, so the checkpoint has not been loaded; upgrade "
                "Tiepoint, or call the inherited method"
            )
        self.has_begun = True

    def load_deepspeed(
        self, stock: Callable[..., None], engine: Any, path: str, *given: Any, **named: Any
    ) -> None:
        if path != self.folder:
            stock(engine, path, *given, **named)


def _state_of(source: Checkpointer | Reader, info: Info, shown: str) -> dict[str, Any]:
    try:
        state: dict[str, Any] = json.loads(source.read_file(info, STATE_FILE))
    except NotFoundError:
        raise NotFoundError(
            f"{shown!r} has no {STATE_FILE}, so no Trainer saved it; load it into the model, and "
            "train without resume_from_checkpoint"
        ) from None
    return state


def _stand_in(source: Checkpointer | Reader, info: Info, undo: contextlib.ExitStack) -> str:
    """A temporary folder with the checkpoint's files, but for its tensors."""
    folder = undo.enter_context(tempfile.TemporaryDirectory())
    for file in (one for one in source.files(info) if not one.endswith(".safetensors")):
        Path(folder, file).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, file).write_bytes(source.read_file(info, file))
    return folder


class Resuming(Part):
    _tiepoint_origin: Origin | None
    __resume: _Resume | None = None

    def train(self, resume_from_checkpoint: Any = None, *given: Any, **named: Any) -> Any:
        latest = None
        if resume_from_checkpoint is True:
            checkpointer = self._tiepoint.open_run(self).checkpointer
            # A subclass may read anything in the checkpoint's folder, which a snapshot lacks.
            needs_folder = any(subclasses.is_run(Resuming, self, name) for name in _LOADS)
            latest = checkpointer.latest(with_state=True, in_memory=not needs_folder)
        while True:
            try:
                with contextlib.ExitStack() as undo:
                    folder = resume_from_checkpoint
                    if resume_from_checkpoint:
                        folder = self.__begin(resume_from_checkpoint, latest, undo)
                    return super().train(folder, *given, **named)
            except Error as error:
                if latest is None or (self.__resume and self.__resume.has_begun):
                    raise
                # The stock Trainer has planned its epochs by the snapshot, so it begins again.
                latest = commit_instead_of_lost(checkpointer, latest, error)
                if noise := getattr(self, "neftune_hook_handle", None):
                    noise.remove()
            finally:
                self.__resume = self._tiepoint_origin = None

    def __begin(self, wanted: Any, latest: Info | None, undo: contextlib.ExitStack) -> str:
        """Returns the folder that the stock Trainer is to be given. It loads nothing yet."""
        session, path = self._tiepoint, wanted
        # A search resumes a trial from its own folder, whose run is not known yet.
        run = session.open_run(self) if self.hp_search_backend is None or wanted is True else None
        if run is not None and wanted is True:
            if (name := run.to_resume(latest)) is None:
                raise ValueError(f"No valid checkpoint found in {run.path('')}")
            if latest and latest.in_memory and name == latest.name:
                return self.__begin_in_memory(run, latest, undo)
            path = run.path(name)
        if (place := CheckpointPath.to_load(path)).is_foreign():
            stock = Path(str(place))
            if (stock / STATE_FILE).is_file():
                state = json.loads((stock / STATE_FILE).read_bytes())
                self._tiepoint_origin = Origin(state, trainer_batch.of_stock_folder(stock))
            return str(place if os.fspath(path).startswith("~") else os.fspath(path))
        source = session.source(place)
        found = source.load(place.name, extra={})
        if cause := why_state_is_gone(found.info):
            raise UsageError(
                f"{str(place)!r} {cause}, and so has no training state; resume from another "
                "checkpoint, or load it into the model and train without resume_from_checkpoint"
            )
        state = _state_of(source, found.info, str(place))
        if place.is_local:
            folder = str(CheckpointPath(place.run, found.info.name))
        else:
            folder = _stand_in(source, found.info, undo)
        self._tiepoint_origin = self.__origin(source, found, state, folder)
        if run is None or not session.is_own(place):
            run = None
        elif wanted is not True and not found.info.copied:
            run.checkpointer.begin_training(resumes_from=found.info)
        return self.__take(_Resume(source, found.info, folder, self.__best(run, state)), undo)

    def __begin_in_memory(self, run: TrainerRun, info: Info, undo: contextlib.ExitStack) -> str:
        """It does not look into the run, as that would wait for the snapshot's commit."""
        source = run.checkpointer
        found = source.load(info, extra={})
        with source.preparing():
            state = _state_of(source, info, run.path(info.name))
            folder = _stand_in(source, info, undo)
            self._tiepoint_origin = self.__origin(source, found, state, folder)
        # A rank may have lost the snapshot in those reads, and the others learn of that here. The
        # best checkpoint must be pinned, so for that one they do wait.
        is_best = state.get("best_global_step") == info.step
        source.latest(with_state=True, in_memory=not is_best)
        best = self.__best(run if is_best else None, state)
        return self.__take(_Resume(source, info, folder, best), undo)

    def __origin(
        self, source: Checkpointer | Reader, found: Loaded, state: dict[str, Any], folder: str
    ) -> Origin:
        try:
            position = Position.parse(source.read_file(found.info, POSITION_FILE))
        except NotFoundError:
            batch = trainer_batch.of_checkpoint(source, found, state, self)
            return Origin(state, batch or trainer_batch.of_stock_folder(Path(folder)))
        return Origin(state, position.batch, position)

    def __best(self, run: TrainerRun | None, state: dict[str, Any]) -> str | None:
        """Where the best checkpoint is now. None leaves that to the stock Trainer."""
        best: str | None = state.get("best_model_checkpoint")
        if run is None:
            return best if best and "://" in best else None
        # The run may have been moved since, and the checkpoint renamed.
        name = run.name_at(state.get("best_global_step") or 0) or os.path.basename(best or "")
        if self.is_world_process_zero():
            run.keep_if_rescued(name)
        return run.path(name) if best and name in run.names() else None

    def __take(self, resume: _Resume, undo: contextlib.ExitStack) -> str:
        self.__resume = resume
        self.add_callback(resume)
        undo.callback(self.remove_callback, resume)
        load = diverted(transformers.trainer, "deepspeed_load_checkpoint", resume.load_deepspeed)
        undo.enter_context(load)
        return resume.folder

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if resume := self.__resuming(resume_from_checkpoint):
            given = [resume_from_checkpoint] + ([] if model is None else [model])
            load = functools.partial(self.__load_model_first, resume)
            subclasses.run_around(load, Resuming, self, "_load_from_checkpoint", *given)
        elif (place := CheckpointPath.to_load(resume_from_checkpoint)).is_foreign():
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        else:
            model = self.model if model is None else model
            self._tiepoint.source(place).load(place.name, model, cast=True)

    def __load_model_first(self, resume: _Resume) -> None:
        """As the stock Trainer does, for an optimizer may copy the weights when it is made, and a
        hook may replace them. A sharded model has its optimizer by now, and is read with that."""
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            return
        is_alone, model = self.args.world_size == 1, describe(self.model)
        # DDP will give each rank the first one's values, so it needs a second load in any case.
        if is_alone or model.has_load_hooks() or not self.__makes_plain_optimizer():
            names = set(model.tensors)
            # The checkpoint may also hold parameters that only the optimizer will know.
            found = resume.source.load(resume.info, model, cast=True, strict=False)
            if is_alone and not found.missing and not found.unexpected:
                resume.loaded_names = names

    def __makes_plain_optimizer(self) -> bool:
        own = ("create_optimizer", "create_optimizer_and_scheduler", "get_optimizer_cls_and_kwargs")
        return (
            self.args.optim.startswith("adamw_torch")
            and self.optimizer_cls_and_kwargs is None
            and not subclasses.overrides(type(self).__mro__, *own, "_load_from_checkpoint")
        )

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if (resume := self.__resuming(checkpoint)) is None:
            super()._load_optimizer_and_scheduler(checkpoint)
        else:
            load = functools.partial(self.__load, resume)
            subclasses.run_around(load, Resuming, self, "_load_optimizer_and_scheduler", checkpoint)

    def __load(self, resume: _Resume) -> None:
        resume.is_loaded = True
        random: PerRank[Any] = PerRank(None, on_resize="keep")
        found = resume.source.load(resume.info, extra={"random": random, "scaler": None})
        if not random.saved:
            self.__load_without_optimizer(resume)
            return
        extra = contents.stateful_objects(self)
        if found.extra["scaler"] is None:
            extra.pop("scaler", None)  # As for the stock Trainer, a new one starts afresh.
        self.__load_rest(resume, optimizer=self.optimizer, extra=extra)
        resume.random = random.saved.get(self.args.process_index)

    def __load_rest(self, resume: _Resume, **rest: Any) -> None:
        model = contents.trained_model(self)
        # auto_find_batch_size may come here again, after some steps.
        loaded, resume.loaded_names = resume.loaded_names, None
        source, info = resume.source, resume.info
        strict = self._tiepoint.options.strict
        if loaded == model.tensors.keys():
            # Where a hook renames parameters, only a load of the model matches their state.
            with contextlib.suppress(LayoutError):
                if rest:
                    source.load(info, NamesOf(model), cast=True, **rest)
                return
        try:
            source.load(info, model, cast=True, strict=strict, **rest)
        except LayoutError as error:
            if strict and re.search("lacks|no rank", str(error)):
                raise LayoutError(f"{error}. {_LENIENT}") from None
            raise

    def __load_without_optimizer(self, resume: _Resume) -> None:
        name, files = resume.info.name, resume.source.files(resume.info)
        resume.has_stock_state = "scheduler.pt" in files
        is_sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled
        if resume.has_stock_state and ("optimizer.pt" not in files or is_sharded):
            raise UsageError(
                f"{name!r} was imported from the stock Trainer without an optimizer that this run "
                "can read; resume from the stock folder itself"
            )
        self.__load_rest(resume)
        if resume.has_stock_state:
            stock = inspect.unwrap(transformers.Trainer._load_optimizer_and_scheduler)
            stock(self, resume.folder)
        else:
            warn(f"{name!r} was saved without the optimizer, so that starts afresh")

    def _load_scaler(self, checkpoint: str | None) -> None:
        if (resume := self.__resuming(checkpoint)) is None or resume.has_stock_state:
            super()._load_scaler(checkpoint)
        else:
            subclasses.run_around(lambda: None, Resuming, self, "_load_scaler", checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if (resume := self.__resuming(checkpoint)) is None or resume.has_stock_state:
            super()._load_rng_state(checkpoint)
            return

        def restore() -> None:
            if resume.random is not None:
                torch_random.restore(resume.random, self.args.device)

        subclasses.run_around(restore, Resuming, self, "_load_rng_state", checkpoint)

    def _load_callback_state(self) -> None:
        # The state has just been read, and transformers 5 has forgotten a best checkpoint that is
        # in no folder on this host.
        if self.__resume is not None and self.__resume.best is not None:
            self.state.best_model_checkpoint = self.__resume.best
        super()._load_callback_state()

    def _load_best_model(self) -> None:
        self._tiepoint.wait()
        if (place := CheckpointPath.to_load(self.state.best_model_checkpoint)).is_foreign():
            super()._load_best_model()
        else:
            self._tiepoint.source(place).load(place.name, contents.trained_model(self), cast=True)

    def __resuming(self, checkpoint: str | None) -> _Resume | None:
        return self.__resume if self.__resume and self.__resume.folder == checkpoint else None
