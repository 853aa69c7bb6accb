"""How a framework shows that a model and its optimizers would be described as they were before."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Protocol


class Imprint(Protocol):
    """A quick look at everything that describing a model and its optimizers reads."""

    @property
    def tensors(self) -> list[Any]:
        """The local tensors. Imprints that match list them in the same order."""

    @property
    def options(self) -> Mapping[int, Mapping[str, Any]]:
        """The options of each group of parameters, by its id. None is stored as a tensor."""

    def matcher(self) -> Callable[[Any], bool]:
        """A function that says whether a later imprint shows no change but to bytes and options.
        The function holds no tensor."""
