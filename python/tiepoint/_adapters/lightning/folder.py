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
            # A checkpoint with `extra` counts as one to resume from.
            files, tensors = _rest.pack(
                rest, tensors_of(modules), is_first=is_first, takes_large=has_state
            )
            arguments |= {"files": files, "overwrite": True} | options.for_save
            arguments["extra"] = {_rest.TENSORS: tensors} if has_state or tensors else {}
            if is_first:
                place.prepare_save()
                if place.is_foreign() and os.listdir(str(place)):
                    displaced = _native.move_aside(str(place))
        step = rest["global_step"] if type(rest.get("global_step")) is int else None
        info = checkpointer.save(place.name, step=step, **arguments)
    trusted.add(info.id)
    if is_first:
        place.finish_save()
    if displaced:
        warn(displaced)
    return info
