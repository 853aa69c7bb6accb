"""Says which local arrays are which pieces of a tensor, for every kind of tensor that is taken."""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Hashable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from tiepoint._core import dtypes as _dtypes
from tiepoint._errors import LayoutError
from tiepoint._shard import Shape, Shard


class Piece(NamedTuple):
    """As a Shard. `local` is a dense tensor or an array, or memory that can only be written."""

    local: Any
    offset: Shape
    size: Shape
    start: int | None = None
    padded: bool = False


class Layout(NamedTuple):
    dtype: str
    shape: Shape
    pieces: list[Piece]


class Described:
    """A tensor that is known only by its Layout."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout


@functools.cache
def torch_tensors() -> ModuleType:
    """The adapter, imported on first use because it imports torch."""
    from tiepoint._adapters.torch import tensors as torch_tensors

    return torch_tensors


@functools.cache
def paddle_tensors() -> ModuleType:
    from tiepoint._adapters.paddle import tensors as paddle_tensors

    return paddle_tensors


def adapter_of(tensor: object) -> ModuleType:
    return paddle_tensors() if is_paddle_tensor(tensor) else torch_tensors()


@functools.cache
def has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def framework(like: object = None) -> ModuleType | None:
    """The adapter that makes new tensors, or None if they are to be NumPy arrays."""
    if is_paddle_tensor(like) or ("paddle" in sys.modules and "torch" not in sys.modules):
        return paddle_tensors()
    return torch_tensors() if has_torch() else None


def is_paddle_tensor(value: object) -> bool:
    paddle = sys.modules.get("paddle")
    return paddle is not None and isinstance(value, paddle.Tensor)


def is_torch_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_shard_list(value: object) -> bool:
    return type(value) is list and bool(value) and all(isinstance(item, Shard) for item in value)


def is_tensor(value: object) -> bool:
    return (
        is_torch_tensor(value)
        or isinstance(value, (np.ndarray, Shard, Described))
        or is_shard_list(value)
        or is_paddle_tensor(value)
    )


def is_whole(value: object) -> bool:
    """Whether `value` is a tensor or an array of which this rank holds all."""
    if is_torch_tensor(value):
        return not torch_tensors().is_sharded(value)
    return isinstance(value, np.ndarray) or is_paddle_tensor(value)


def is_numpy(value: Any) -> bool:
    first = value[0] if type(value) is list else value
    return isinstance(first.local if isinstance(first, Shard) else first, np.ndarray)


def is_meta(value: object) -> bool:
    return is_torch_tensor(value) and torch_tensors().is_meta(value)


def layout_of(value: Any, label: str) -> Layout:
    """Raises a LayoutError that names `label` if `value` is no tensor that can be stored."""
    layout: Layout
    if is_torch_tensor(value):
        layout = torch_tensors().layout_of(value, label)
    elif isinstance(value, np.ndarray):
        if isinstance(value, np.ma.MaskedArray):
            raise LayoutError(f"{label} is a masked array; give its data and its mask separately")
        whole = Piece(value, (0,) * value.ndim, value.shape)
        layout = Layout(value.dtype.name, value.shape, [whole])
    elif isinstance(value, Shard) or is_shard_list(value):
        layout = _layout_of_shards(value if isinstance(value, list) else [value], label)
    elif isinstance(value, Described):
        layout = value.layout
    elif is_paddle_tensor(value):
        layout = paddle_tensors().layout_of(value, label)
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
    if is_torch_tensor(value) or is_paddle_tensor(value):
        identity: Hashable = adapter_of(value).view_identity(value)
        return identity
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


def allocate(dtype: str, shape: Shape, label: str, adapter: ModuleType | None) -> Any:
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
