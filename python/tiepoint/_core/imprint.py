"""How a framework shows that a model and its optimizers would be described as they were before."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Protocol


class Imprint(Protocol):
    """A quick look at all that describing them reads."""

    @property
    def tensors(self) -> list[Any]:
        """The local ones. Imprints that match list them in the same order."""

    @property
    def options(self) -> Mapping[int, Mapping[str, Any]]:
        """By the id of each group of parameters. Nothing in them is stored as a tensor."""

    def matcher(self) -> Callable[[Any], bool]:
        """Whether a later one shows no change but to bytes and options. It holds no tensor."""
