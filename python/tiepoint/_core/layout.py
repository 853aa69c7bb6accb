"""Says which local arrays are which pieces of a tensor, for every kind of tensor that is taken."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from tiepoint._core import dtypes as _dtypes, frameworks
from tiepoint._core.pieces import Layout as Layout, Piece as Piece
from tiepoint._errors import LayoutError
from tiepoint._shard import Shape, Shard


class Described:
    """A tensor that is known only by its Layout."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout


def is_shard_list(value: object) -> bool:
    return type(value) is list and bool(value) and all(isinstance(item, Shard) for item in value)


def is_tensor(value: object) -> bool:
    return (
        frameworks.of_tensor(value) is not None
        or isinstance(value, (np.ndarray, Shard, Described))
        or is_shard_list(value)
    )


def is_whole(value: object) -> bool:
    """Whether `value` is a tensor or an array of which this rank holds all."""
    if framework := frameworks.of_tensor(value):
        return not framework.tensors.is_sharded(value)
    return isinstance(value, np.ndarray)


def declares_replicas(value: object) -> bool:
    framework = frameworks.of_tensor(value)
    return framework is not None and framework.declares_replicas(value)


def has_shape(value: Any, shape: Shape) -> bool:
    """True for what is not a framework's tensor, whose shape C++ checks."""
    framework = frameworks.of_tensor(value)
    return framework is None or framework.has_shape(value, shape)


def is_numpy(value: Any) -> bool:
    first = value[0] if type(value) is list else value
    return isinstance(first.local if isinstance(first, Shard) else first, np.ndarray)


def is_meta(value: object) -> bool:
    framework = frameworks.of_tensor(value)
    return framework is not None and framework.is_meta(value)


def framework_of(tensor: object) -> frameworks.Framework:
    """For what is known to be a framework's tensor."""
    framework = frameworks.of_tensor(tensor)
    assert framework is not None
    return framework


def layout_of(value: Any, label: str) -> Layout:
    """Raises a LayoutError that names `label` if `value` is no tensor that can be stored."""
    layout: Layout
    if framework := frameworks.of_tensor(value):
        layout = framework.tensors.layout_of(value, label)
    elif isinstance(value, np.ndarray):
        if isinstance(value, np.ma.MaskedArray):
            raise LayoutError(f"{label} is a masked array; give its data and its mask separately")
        whole = Piece(value, (0,) * value.ndim, value.shape)
        layout = Layout(value.dtype.name, value.shape, [whole])
    elif isinstance(value, Shard) or is_shard_list(value):
        layout = _layout_of_shards(value if isinstance(value, list) else [value], label)
    elif isinstance(value, Described):
        layout = value.layout
    else:
        raise LayoutError(
            f"{label} is a {type(value).__name__}, but a model holds only tensors, arrays, Shards "
            "and lists of Shards; put other values in extra="
        )
    if layout.dtype not in _dtypes.STORED_NAME:
        raise LayoutError(
            f"{label} has the dtype {layout.dtype}, which safetensors cannot hold; convert it, or "
            "view it as one that it can"
        )
    return layout


def _layout_of_shards(shards: list[Shard], label: str) -> Layout:
    kinds, pieces = set(), []
    for shard in shards:
        if not is_whole(shard.local):
            raise LayoutError(
                f"a Shard of {label} holds a {type(shard.local).__name__}; give a plain tensor or "
                "a NumPy array"
            )
        if not len(shard.offset) == len(shard.size) == len(shard.shape):
            raise LayoutError(f"{label} is a {shard!r}, whose numbers of axes differ")
        if shard.start is None and tuple(shard.local.shape) != shard.size:
            raise LayoutError(f"the tensor in a Shard of {label} has changed its shape")
        kinds.add((layout_of(shard.local, label).dtype, shard.shape))
        pieces.append(Piece(shard.local, shard.offset, shard.size, shard.start, shard.padded))
    if len(kinds) > 1:
        raise LayoutError(f"the Shards of {label} differ in dtype or shape: {sorted(kinds)}")
    return Layout(*kinds.pop(), pieces)


def view_identity(value: Any) -> Hashable:
    """Equal for values that are the identical view of one memory, while they are alive."""
    if framework := frameworks.of_tensor(value):
        return framework.tensors.view_identity(value)
    if isinstance(value, np.ndarray) and value.size:
        return value.ctypes.data, value.shape, value.strides, value.dtype
    if isinstance(value, Shard):
        local = view_identity(value.local)
        # One placeholder may stand for the empty pieces of many tensors.
        if 0 not in value.local.shape:
            return local, value.shape, value.offset, value.size, value.start
    if is_shard_list(value):
        return tuple(map(view_identity, value))
    return id(value)


def traits_of(value: Any) -> dict[str, Any]:
    """As Framework.traits_of, for any kind of tensor."""
    if framework := frameworks.of_tensor(value):
        return framework.traits_of(value)
    is_by_columns = isinstance(value, np.ndarray) and value.flags.fnc
    return {"order": "F"} if is_by_columns else {}


def with_traits(value: Any, traits: dict[str, Any]) -> Any:
    """An unfilled tensor or array like the new, whole `value`. Without traits, `value` itself."""
    if framework := frameworks.of_tensor(value):
        return framework.with_traits(value, traits)
    return np.empty_like(value, order="F") if "order" in traits else value


def allocate(dtype: str, shape: Shape, label: str, adapter: frameworks.Tensors | None) -> Any:
    """A new, whole tensor in CPU memory, or without an adapter an array."""
    if dtype not in _dtypes.STORED_NAME:
        raise LayoutError(f"{label} is stored as {dtype}, for which Python has no dtype")
    if adapter is not None:
        return adapter.allocate(dtype, shape)
    return np.empty(shape, numpy_dtype(dtype, label))


def numpy_dtype(dtype: str, label: str) -> np.dtype[Any]:
    try:
        return np.dtype(dtype)
    except TypeError:
        raise LayoutError(
            f"{label} is stored as {dtype}, which NumPy lacks; load it into a torch tensor"
        ) from None
