"""A Lightning checkpoint as a folder: models and optimizers as tensors, and the rest as Lightning
itself would write it."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Mapping
from typing import Any

import torch
from lightning.fabric.utilities.cloud_io import _load as load_stock_file

from tiepoint import Checkpointer, Info, NotFoundError, Reader, UsageError, _native
from tiepoint._core import layout as _layout
from tiepoint._core.model import Model, NamesOf, describe, without_wrappers
from tiepoint.integration import CheckpointPath, Options, warn

_REST_FILE = "lightning.pt"


def is_stock(path: Any) -> bool:
    """Whether it is one of Lightning's own files or folders."""
    return os.path.isfile(path) or CheckpointPath.to_load(path).is_foreign()


def as_saved(module: torch.nn.Module, state_dict: Mapping[str, Any]) -> Model:
    """`module`, unless a hook or a filter has changed its `state_dict`."""
    model = describe(module)
    given = {without_wrappers(name): value for name, value in state_dict.items()}
    if given.keys() == model.tensors.keys() | model.values.keys() and all(
        _layout.view_identity(given[name]) == _layout.view_identity(value)
        or _layout.view_identity(value) == id(value)
        for name, value in model.tensors.items()
    ):
        return model
    return _Changed(given, model)


class _Changed(Model):
    def __init__(self, state_dict: Mapping[str, Any], module: Model) -> None:
        super().__init__(state_dict)
        self._module, self.buffers = module, module.buffers

    def holder(self) -> Model:
        return self._module


def _refuse_sharded(value: Any, key: str) -> None:
    if isinstance(value, (dict, list, tuple)):
        for entry in value.values() if isinstance(value, dict) else value:
            _refuse_sharded(entry, key)
    elif _layout.is_tensor(value) and not _layout.is_whole(value):
        raise UsageError(f"{key!r} holds sharded tensors; keep them in a module that is saved")


def join(strategy: Any, run: str, options: Options) -> Checkpointer:
    ranks: dict[str, Any] = {"rank": 0, "world_size": 1} if strategy.world_size == 1 else {}
    return Checkpointer(run, **options.for_checkpointer | ranks)


def save(
    strategy: Any,
    path: Any,
    models: dict[str, Any],
    rest: dict[str, Any],
    options: Options,
    joined: Mapping[str, Checkpointer],
) -> Info:
    """`models` is the `model`, `optimizer` and `parts` of a save. Rank 0's `rest` counts. `joined`
    has the Checkpointers that are open already, by run."""
    place = CheckpointPath.of(strategy.broadcast(os.fspath(path)))
    with contextlib.ExitStack() as closing:
        checkpointer = joined.get(place.run)
        checkpointer = checkpointer or closing.enter_context(join(strategy, place.run, options))
        files, displaced = {}, None
        with checkpointer.preparing():
            for key, value in rest.items():
                _refuse_sharded(value, key)
            if checkpointer.rank == 0:
                torch.save(rest, contents := io.BytesIO())
                files[_REST_FILE] = contents.getvalue()
                place.prepare_save()
                if is_stock(str(place)) and (os.path.isfile(str(place)) or os.listdir(str(place))):
                    displaced = _native.move_aside(str(place))
        step = rest["global_step"] if type(rest.get("global_step")) is int else None
        info = checkpointer.save(
            place.name, **models, files=files, step=step, overwrite=True, **options.for_save
        )
    if displaced:
        warn(displaced)
    return info


class Opened:
    """One checkpoint, which each rank reads by itself."""

    def __init__(self, path: Any, options: Options) -> None:
        place = CheckpointPath.to_load(path)
        self.run, self.name = Reader(place.run, **options.for_reader), place.name

    def rest(self, *, weights_only: bool | None) -> dict[str, Any]:
        try:
            contents = self.run.read_file(self.name, _REST_FILE)
        except NotFoundError as error:
            raise NotFoundError(f"{error}; is it a checkpoint that Lightning saved?") from None
        rest: dict[str, Any] = load_stock_file(io.BytesIO(contents), "cpu", weights_only)
        return rest

    def state_dict(self, module: torch.nn.Module | None, part: str = "") -> dict[str, Any]:
        """What was saved, under the module's own names. Its sharded tensors are filled in place."""
        own = {} if module is None else module.state_dict()
        sharded = {k: v for k, v in own.items() if _layout.is_tensor(v) and not _layout.is_whole(v)}
        if sharded:
            found = self.run.load(self.name, own, part=part, strict=False, cast=True)
            absent = {name.removeprefix(f"{part}/") for name in found.missing}
            stored = {k: v for k, v in found.model.items() if k not in absent}
            stored |= {name.removeprefix(f"{part}/"): None for name in found.unexpected}
        else:
            stored = self.run.load(self.name, part=part).model
        keys = {without_wrappers(key): key for key in own}
        return {keys.get(name, name): value for name, value in stored.items()}

    def load_optimizers(
        self, module: torch.nn.Module, optimizers: list[Any], part: str = ""
    ) -> None:
        self.run.load(self.name, NamesOf(module), part=part, optimizer=optimizers, cast=True)
