"""Reads a checkpoint of Orbax's, through Orbax, for an import."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from tiepoint._adapters.jax import arrays
from tiepoint._adapters.jax.models import Tree
from tiepoint._core import flat_state, layout as _layout
from tiepoint._core.layout import Described, Layout, Piece
from tiepoint._core.memory import FetchedArray
from tiepoint._errors import CorruptionError, NotFoundError, listing

# A larger array is read when the save gets to it, so that few are in memory at once.
_READ_AT_ONCE_BYTES = 1 << 20
_USUAL_KEYS = ("params", "model")


def read(items: Mapping[str, Path], model_key: str | None) -> tuple[Tree, dict[Any, Any]]:
    """The model and `extra`. `items` are the folders of its trees, by name."""
    # An import must not take the accelerators from a job.
    jax.config.update("jax_platforms", "cpu")
    trees = {name: _without_variables(_Item(folder).tree()) for name, folder in items.items()}
    top = trees if len(trees) > 1 else next(iter(trees.values()))
    path: tuple[str, ...]
    if model_key is None:
        places = [(key,) for key in _USUAL_KEYS] + [(a, b) for a in trees for b in _USUAL_KEYS]
        path = next((one for one in places if isinstance(_at(top, one), dict)), ())
    else:
        path = tuple(filter(None, model_key.split(".")))
    model = Tree(_at(top, path))
    if not model.tensors or "" in model.tensors:
        keys = listing(list(top)) if isinstance(top, dict) else "none"
        raise NotFoundError(f"found no tree of arrays at {'.'.join(path)!r}; the keys are {keys}")
    if not path:
        return model, {}
    del _at(top, path[:-1])[path[-1]]
    return model, {**top, flat_state.MODEL_KEY: list(path)}


def _at(tree: Any, path: tuple[str, ...]) -> Any:
    for key in path:
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree


def _without_variables(tree: Any) -> Any:
    """Orbax stores each Variable of Flax NNX as {"value": array}."""
    if isinstance(tree, list):
        return list(map(_without_variables, tree))
    if not isinstance(tree, dict):
        return tree
    if list(tree) == ["value"] and (
        _layout.is_tensor(tree["value"]) or arrays.is_key(tree["value"])
    ):
        return tree["value"]
    return {key: _without_variables(child) for key, child in tree.items()}


class _Item:
    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        with self._reading() as reader:
            described = reader.metadata(self._folder).item_metadata.tree
        self._leaves, self._structure = jax.tree.flatten(described)

    def tree(self) -> Any:
        later = {at for at, leaf in enumerate(self._leaves) if _size(leaf) > _READ_AT_ONCE_BYTES}
        leaves = self._restore(set(range(len(self._leaves))) - later)
        for at in later:
            leaf = self._leaves[at]
            dtype, shape = arrays.stored_dtype(leaf.dtype), tuple(leaf.shape)
            memory = FetchedArray(functools.partial(self._fetch, at), dtype, repr(leaf.name))
            leaves[at] = Described(Layout(dtype, shape, [Piece(memory, (0,) * len(shape), shape)]))
        return self._structure.unflatten(leaves)

    def _fetch(self, at: int) -> Any:
        return np.asarray(self._restore({at})[at])

    def _restore(self, wanted: Collection[int]) -> list[Any]:
        item = [one if at in wanted else ocp.PLACEHOLDER for at, one in enumerate(self._leaves)]
        ways = self._structure.unflatten(map(_way, self._leaves))
        with self._reading() as reader:
            arguments = ocp.args.PyTreeRestore(self._structure.unflatten(item), restore_args=ways)
            found = self._structure.flatten_up_to(reader.restore(self._folder, args=arguments))
        return [
            one.astype(arrays.stored_dtype(one.dtype), copy=False)
            if type(one) is np.ndarray
            else one
            for one in found
        ]

    @contextlib.contextmanager
    def _reading(self) -> Iterator[Any]:
        try:
            with ocp.PyTreeCheckpointer() as reader:
                yield reader
        except Exception as error:  # Orbax and TensorStore raise all kinds.
            raise CorruptionError(f"Orbax cannot read {str(self._folder)!r}: {error}") from error


def _size(leaf: Any) -> int:
    is_array = getattr(leaf, "dtype", None) is not None
    return math.prod(leaf.shape) * leaf.dtype.itemsize if is_array else 0


def _way(leaf: Any) -> Any:
    if isinstance(leaf, ocp.metadata.ScalarMetadata) or getattr(leaf, "dtype", None) is None:
        return ocp.RestoreArgs()
    # Only as one of JAX's arrays does a typed key get its type back. Those would narrow 64 bits.
    if leaf.dtype == np.uint32:
        return ocp.ArrayRestoreArgs(sharding=jax.sharding.SingleDeviceSharding(jax.devices()[0]))
    return ocp.RestoreArgs(restore_type=np.ndarray)
