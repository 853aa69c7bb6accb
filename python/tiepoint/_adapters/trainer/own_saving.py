"""What a Trainer's subclass writes in its own methods for saving, as part of a checkpoint."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from accelerate.utils import broadcast_object_list

from tiepoint import UsageError, _native
from tiepoint._adapters.trainer import subclasses
from tiepoint._adapters.trainer.diversion import diverted
from tiepoint._adapters.trainer.stock_folders import ARGUMENTS_FILE, STOCK_REFUSALS
from tiepoint._adapters.trainer.trainer_run import name_of
from tiepoint._core import arguments as _arguments, layout as _layout
from tiepoint._core.model import Model, Published
from tiepoint._core.state import STATE_PART, NeedsFloat32
from tiepoint.integration import files_in

# The stock Trainer calls these with a checkpoint's folder, after it has saved the model.
_STATE_METHODS = ("_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state")


def _methods(trainer: Any) -> tuple[bool, list[str]]:
    """Whether the subclass saves the model its own way, and the other methods that it overrides."""
    classes = type(trainer).__mro__
    others = [name for name in _STATE_METHODS if subclasses.overrides(classes, name)]
    is_own = bool(subclasses.overrides(classes, "_save", "save_model"))
    return is_own, [] if trainer.args.save_only_model else others


@contextlib.contextmanager
def scratch_folder(parent: Path, purpose: str, *, is_owner: bool) -> Iterator[Path]:
    """A hidden folder's path. The rank that owns it removes it, before and after."""
    folder = parent / f"{_native.PRIVATE_FOLDER}-{purpose}"
    with contextlib.ExitStack() as cleanup:
        if is_owner:
            shutil.rmtree(folder, ignore_errors=True)
            cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


def refuse_own_loading(trainer: Any) -> None:
    """It would look for files that a checkpoint lacks, and only when the job has to resume."""
    classes, name = type(trainer).__mro__, "_load_optimizer_and_scheduler"
    if subclasses.overrides(classes, name) and not subclasses.extend(classes, name):
        raise UsageError(
            f"{type(trainer).__name__} replaces {name}, so it could not resume from its "
            "checkpoints; let that method call the inherited one, and then load its own files"
        )


def move_files(source: Path, folder: Path, is_wanted: Callable[[Path], bool]) -> None:
    """Moves the files that are wanted, by their paths within `source`."""
    for path in [path.relative_to(source) for path in source.rglob("*") if path.is_file()]:
        if is_wanted(path):
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(source / path, folder / path)


def move_neighbours(stand_in: Path, folder: Path) -> None:
    """A subclass may write beside the folder that it is given, which has stood for `folder`."""
    move_files(stand_in.parent, folder.parent, lambda path: path.parts[0] != stand_in.name)


def run(trainer: Any, model: Model, files: dict[str, bytes]) -> dict[str, Any]:
    """Lets the subclass write into a folder. Returns the save's arguments that this changes."""
    saves_model, others = _methods(trainer)
    if not saves_model and not others:
        return {}
    parent = Path(
        _arguments.target(trainer._get_output_dir(getattr(trainer, "_trial", None)) or ".")
    )
    name, displaces = name_of(trainer.state.global_step), False
    with scratch_folder(parent, "own", is_owner=trainer.args.should_save) as scratch:
        folder = scratch / name
        if trainer.args.should_save:
            folder.mkdir(parents=True)
        trainer.accelerator.wait_for_everyone()
        if saves_model:
            trainer.save_model(str(folder), _internal_call=True)
            trainer.accelerator.wait_for_everyone()
        for method in others:
            with diverted(transformers.Trainer, method, lambda *_, **__: None):
                getattr(trainer, method)(str(folder))
            trainer.accelerator.wait_for_everyone()
        if trainer.args.should_save:
            move_neighbours(folder, parent / name)
        if trainer.is_world_process_zero():
            own, displaces = (
                _collect(folder, model) if saves_model else (files_in(str(folder)), False)
            )
            files = files | own | {name: files[name] for name in STOCK_REFUSALS if name in files}
    (displaces,) = broadcast_object_list([displaces])
    if saves_model:
        model = _BesideOwnFiles(model, is_displaced=displaces)
    return {"model": model, "files": files}


def _collect(folder: Path, model: Model) -> tuple[dict[str, bytes], bool]:
    """The files to attach, and whether they take the place of the model's own tensor files."""
    subfolders = set(model.folders.values()) - {STATE_PART}
    paths = [path for name in ("", *subfolders) for path in sorted(folder.glob(f"{name or '.'}/*"))]
    weights = [path for path in paths if _native.weights_format(path.name) == "safetensors"]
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


class _BesideOwnFiles(Model):
    """A model that attaches no files. If it is displaced, its tensors go into the state part."""

    def __init__(self, model: Model, *, is_displaced: bool) -> None:
        super().__init__({}, file_stem="no_model" if is_displaced else model.file_stem)
        self._model = model
        self.tensors, self.values, self.buffers = model.tensors, model.values, model.buffers
        self.replicas, self.replica_group = model.replicas, model.replica_group
        self.class_ties, self.untied_on_purpose = model.class_ties, model.untied_on_purpose
        self.metadata, self.composites = model.metadata, model.composites
        self.folders = dict.fromkeys(model.tensors, STATE_PART) if is_displaced else model.folders

    def holder(self) -> Model:
        return self._model

    def identity(self, value: Any) -> Hashable:
        return self._model.identity(value)

    def module_metadata(self) -> dict[str, Any] | None:
        return self._model.module_metadata()

    def needs_float32(self) -> Mapping[str, NeedsFloat32] | None:
        return self._model.needs_float32()

    def rewritten_by_forward(self) -> Collection[int] | None:
        return self._model.rewritten_by_forward()

    def is_pretrained(self) -> bool:
        return self._model.is_pretrained()

    def published(self, layouts: Mapping[str, _layout.Layout], tied: Collection[str]) -> Published:
        return self._model.published(layouts, tied)
