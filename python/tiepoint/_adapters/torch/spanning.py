"""For the integrations whose optimizers may have parameters of several models, or of none."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from tiepoint._core.model import Model, describe

# The part that has such optimizers, and no tensors of its own.
PART = "optimizers"


def joined(modules: Mapping[int, nn.Module]) -> nn.Module:
    """What names their parameters: each module under its position."""
    return nn.ModuleDict({str(number): module for number, module in modules.items()})


class Holder(Model):
    """What a save is given as the model of PART."""

    def __init__(self, names: Any) -> None:
        super().__init__({}, file_stem="no_model")
        self._names = names

    def holder(self) -> Model:
        return describe(self._names)
