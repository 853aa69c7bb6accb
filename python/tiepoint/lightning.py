"""Strategies for Lightning's Trainer and Fabric, whose checkpoints resume on any number of ranks.

    trainer = lightning.Trainer(strategy=tiepoint.lightning.DDPStrategy())

Each takes the arguments of Lightning's class of that name, and `checkpointer=`: a dict of the
Checkpointer's options and of these of its `save`: ties, aliases, may_differ and max_file_size.
"""

from __future__ import annotations

import os
from typing import Any, TypeVar

import lightning
from lightning.fabric import strategies as fabric
from lightning.pytorch import strategies as trainer
from lightning.pytorch.core.saving import _load_state

from tiepoint._adapters.lightning import folder
from tiepoint._adapters.lightning.mixins import ForFabric, ForTrainer
from tiepoint._core import versions as _versions
from tiepoint.integration import Options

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
    """In place of `kind.load_from_checkpoint(path)`, for a LightningModule or a data module.

    The result is on the CPU. `hyperparameters` replace the saved ones.
    """
    any_kind: Any = kind
    result: _Module
    if folder.is_stock(path):
        options = {"strict": strict} if issubclass(kind, lightning.LightningModule) else {}
        result = any_kind.load_from_checkpoint(
            path, "cpu", weights_only=weights_only, **options, **hyperparameters
        )
        return result
    opened = folder.Opened(path, Options({}))
    checkpoint = opened.rest(weights_only=weights_only)
    checkpoint.setdefault(any_kind.CHECKPOINT_HYPER_PARAMS_KEY, {}).update(hyperparameters)
    if issubclass(kind, lightning.LightningModule):
        checkpoint["state_dict"] = opened.state_dict(None)
    result = _load_state(kind, checkpoint, strict=strict, **hyperparameters)
    return result
