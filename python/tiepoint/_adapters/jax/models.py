"""A tree of arrays, or a module of Flax NNX, as a model."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from tiepoint._adapters.jax import arrays, trees
from tiepoint._core import layout as _layout
from tiepoint._core.model import Handover, Model


class Tree(Model):
    """Typed keys, and the leaves that are no arrays, are its values."""

    library = "jax"
    keeps_ties = False

    def __init__(self, tree: Any) -> None:
        super().__init__({})
        self._flat = trees.Flat.of(tree)
        self._rebuilds: dict[str, Callable[[Any], Any]] = {}
        self._loaded: Any = None
        for name, leaf in self._flat.leaves.items():
            is_tensor = _layout.is_tensor(leaf) or arrays.is_array(leaf)
            (self.tensors if is_tensor and not arrays.is_key(leaf) else self.values)[name] = leaf

    def fit_to(
        self, part: str, stored: Mapping[str, Mapping[str, Any]], values: Collection[str]
    ) -> None:
        """Puts memory in place of the arrays. A count may be an array on only one side."""
        for name, leaf in list(self.tensors.items()):
            if name in values and leaf.shape == ():
                self.values[name] = self.tensors.pop(name)
            elif arrays.is_array(leaf):
                self.tensors[name], self._rebuilds[name] = arrays.twin_of(leaf, repr(name))
            elif isinstance(leaf, np.ndarray):
                self.tensors[name] = np.empty_like(leaf)
        for name, leaf in list(self.values.items()):
            if type(leaf) in (bool, int, float) and (info := stored.get(part, {}).get(name)):
                del self.values[name]
                self.tensors[name] = arrays.allocate(info.dtype, ())
                self._rebuilds[name] = np.ndarray.item

    def hand_over(self, handover: Handover) -> tuple[list[str], list[str]]:
        new = {n: one for n, one in (self.tensors | self.values).items() if n not in handover.left}
        built = {name: make(new[name]) for name, make in self._rebuilds.items() if name in new}
        self._loaded = self._flat.rebuild(new | built)
        return [], []

    def loaded(self) -> Any:
        return self._loaded
