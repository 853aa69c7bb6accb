"""Strategies for Lightning's Trainer and Fabric, whose checkpoints resume on any number of ranks.

    trainer = lightning.Trainer(strategy=tiepoint.lightning.DDPStrategy())

Each takes the arguments of Lightning's class of that name, and `checkpointer=`: a dict of the
Checkpointer's options and of these of its `save`: ties, aliases, may_differ and max_file_size.
With "rescue", the Trainer's strategies take a snapshot after each step that is not saved.

Importing this module also lets `load_from_checkpoint`, LightningCLI, the loggers and Lightning's
own strategies open these checkpoints, which are folders.
"""

from __future__ import annotations

import os
from typing import Any, TypeVar

import lightning
from lightning.fabric import strategies as fabric
from lightning.pytorch import strategies as trainer

from tiepoint._adapters.lightning import as_files, last
from tiepoint._adapters.lightning.fabric import ForFabric
from tiepoint._adapters.lightning.trainer import ForTrainer
from tiepoint._core import versions as _versions

__all__ = [
    "DDPStrategy",
    "FabricDDPStrategy",
    "FabricModelParallelStrategy",
    "FabricSingleDeviceStrategy",
    "ModelParallelStrategy",
    "SingleDeviceStrategy",
    "load_from_checkpoint",
]

_versions.require(lightning)
as_files.install()
last.install()

_Module = TypeVar("_Module")


class SingleDeviceStrategy(ForTrainer, trainer.SingleDeviceStrategy):  # type: ignore[misc]
    pass


class DDPStrategy(ForTrainer, trainer.DDPStrategy):  # type: ignore[misc]
    pass


class ModelParallelStrategy(ForTrainer, trainer.ModelParallelStrategy):  # type: ignore[misc]
    pass


class FabricSingleDeviceStrategy(ForFabric, fabric.SingleDeviceStrategy):  # type: ignore[misc]
    pass


class FabricDDPStrategy(ForFabric, fabric.DDPStrategy):  # type: ignore[misc]
    pass


class FabricModelParallelStrategy(ForFabric, fabric.ModelParallelStrategy):  # type: ignore[misc]
    pass


def load_from_checkpoint(
    kind: type[_Module],
    path: str | os.PathLike[str],
    *,
    strict: bool | None = None,
    weights_only: bool | None = None,
    **hyperparameters: Any,
) -> _Module:
    """`kind.load_from_checkpoint(path)`, with the result on the CPU."""
    any_kind: Any = kind
    options = {"strict": strict} if issubclass(kind, lightning.LightningModule) else {}
    result: _Module = any_kind.load_from_checkpoint(
        path, "cpu", weights_only=weights_only, **options, **hyperparameters
    )
    return result
