"""A Lightning checkpoint as a folder: models and optimizers as tensors, and the rest as Lightning
itself would write it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem

from tiepoint import Checkpointer, Info, _native
from tiepoint._adapters.lightning import rest as _rest
from tiepoint._core.model import without_wrappers
from tiepoint.integration import CheckpointPath, Options, warn

# In the rest: the outline of each model and each optimizer, by its key in the checkpoint.
OUTLINES = "tiepoint.outlines"
# The commits that this process has saved, and the runs that it was told to unpickle in full.
trusted: set[str] = set()


def is_stock(path: Any) -> bool:
    """Whether it is one of Lightning's own files or folders."""
    scheme, is_url, _ = os.fspath(path).partition("://")
    if not is_url:
        return os.path.isfile(path) or CheckpointPath.to_load(path).is_foreign()
    if scheme == "s3":
        # Without s3fs, Lightning has never written there.
        with contextlib.suppress(ImportError, OSError):
            return bool(get_filesystem(path).isfile(path))
    return scheme not in ("s3", "grpc", "grpcs")


def join(strategy: Any, run: str, options: Options) -> Checkpointer:
    ranks: dict[str, Any] = {"rank": 0, "world_size": 1} if strategy.world_size == 1 else {}
    return Checkpointer(run, **options.for_checkpointer | ranks)


def joined_to(
    run: str, strategy: Any, options: Options, joined: Mapping[str, Checkpointer]
) -> contextlib.AbstractContextManager[Checkpointer]:
    """The one that is open already, or one for the time of a `with`."""
    return contextlib.nullcontext(joined[run]) if run in joined else join(strategy, run, options)


def tensors_of(modules: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters and buffers of the modules."""
    return {
        f"{key}/{without_wrappers(name)}": tensor
        for key, module in modules.items()
        for name, tensor in (*module.named_parameters(), *module.named_buffers())
    }


def _packed(
    rest: dict[str, Any], modules: Mapping[str, Any], *, is_first: bool, has_state: bool
) -> dict[str, Any]:
    """The arguments `files`, `extra` and `step`."""
    files, tensors = _rest.pack(rest, tensors_of(modules), is_first=is_first, takes_large=has_state)
    return {
        "files": files,
        # A checkpoint with `extra` counts as one to resume from.
        "extra": {_rest.TENSORS: tensors} if has_state or tensors else {},
        "step": rest["global_step"] if type(rest.get("global_step")) is int else None,
    }


def snapshot(
    checkpointer: Checkpointer,
    arguments: dict[str, Any],
    rest: dict[str, Any],
    options: Options,
    *,
    modules: Mapping[str, Any],
) -> None:
    """It holds what `save` would write."""
    packed = _packed(rest, modules, is_first=checkpointer.rank == 0, has_state=True)
    name = f"rescued-step={packed['step']}.ckpt"
    checkpointer.snapshot(name, **arguments | packed | options.for_save)


def save(
    strategy: Any,
    path: Any,
    arguments: dict[str, Any],
    rest: dict[str, Any],
    options: Options,
    *,
    modules: Mapping[str, Any],
    has_state: bool,
    joined: Mapping[str, Checkpointer],
) -> Info:
    """Rank 0's `rest` counts.

    Args:
        arguments: The `model`, `optimizer` and `parts` of the save.
        modules: Those whose state is saved, by their keys in the checkpoint.
        has_state: Whether training can go on from it.
        joined: The Checkpointers that are open already, by run.
    """
    displaced = None
    if strategy.is_global_zero and os.path.isfile(path):
        displaced = _native.move_aside(os.path.abspath(path))
    place = CheckpointPath.of(strategy.broadcast(os.fspath(path)))
    with joined_to(place.run, strategy, options, joined) as checkpointer:
        is_first = checkpointer.rank == 0
        with checkpointer.preparing():
            arguments |= _packed(rest, modules, is_first=is_first, has_state=has_state)
            if is_first:
                place.prepare_save()
                if place.is_foreign() and os.listdir(str(place)):
                    displaced = _native.move_aside(str(place))
        info = checkpointer.save(place.name, overwrite=True, **arguments | options.for_save)
    trusted.add(info.id)
    if is_first:
        place.finish_save()
    if displaced:
        warn(displaced)
    return info
