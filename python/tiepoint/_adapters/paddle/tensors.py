"""PaddlePaddle's dense tensors."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Hashable
from typing import Any

import paddle

from tiepoint._core import versions as _versions
from tiepoint._core.layout import Layout, Piece
from tiepoint._core.memory import IndirectMemory
from tiepoint._errors import LayoutError
from tiepoint._shard import Shape

_versions.require(paddle)


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("paddle.")


def layout_of(tensor: Any, label: str) -> Layout:
    if tensor.is_dist():
        raise LayoutError(f"{label} is an auto-parallel tensor; give its piece as a tiepoint.Shard")
    shape = tuple(tensor.shape)
    if 0 not in shape and not (tensor.is_dense() and tensor._is_initialized()):
        raise LayoutError(f"{label} is sparse or has no memory; give a dense tensor")
    return Layout(dtype_name(tensor.dtype), shape, [Piece(tensor, (0,) * len(shape), shape)])


def is_sharded(tensor: Any) -> bool:
    """An auto-parallel tensor is refused."""
    return False


def locate(tensor: Any, label: str, for_writing: bool) -> tuple[int, Shape] | None:
    """The address and the strides, none if packed; or None if C++ cannot use the memory."""
    if 0 in tensor.shape:
        return 0, ()
    if not tensor.place.is_cpu_place():
        return None
    if tensor.is_contiguous():
        return tensor.data_ptr(), ()
    strides = tuple(tensor.strides)
    return (tensor.data_ptr(), strides) if min(strides) > 0 else None


def view_identity(tensor: Any) -> Hashable:
    if 0 in tensor.shape or not (tensor.is_dense() and tensor._is_initialized()):
        return id(tensor)
    view = tuple(tensor.shape), tuple(tensor.strides), dtype_name(tensor.dtype)
    return str(tensor.place), tensor.data_ptr(), view


def allocate(dtype: str, shape: Shape, place: Any = None) -> Any:
    """A new tensor, by default on the CPU."""
    if not isinstance(getattr(paddle, dtype, None), paddle.dtype):
        raise LayoutError(f"Paddle {paddle.__version__} has no dtype {dtype}")
    return paddle.empty(list(shape), getattr(paddle, dtype), device=place or paddle.CPUPlace())


def assign(destination: Any, value: Any) -> None:
    with paddle.no_grad():
        paddle.assign(moved_beside(value, destination), destination)


def moved_beside(value: Any, other: Any) -> Any:
    return value._copy_to(other.place, True)


def to_bytes(tensor: Any) -> bytes:
    packed = tensor.detach().cpu().contiguous()
    return ctypes.string_at(packed.data_ptr(), _size(packed)) if _size(packed) else b""


def from_bytes(data: bytes, dtype: str, shape: Shape) -> Any:
    tensor = allocate(dtype, shape)
    if len(data) != _size(tensor):
        raise LayoutError(f"{len(data)} bytes are not a {dtype} tensor of shape {list(shape)}")
    if data:
        ctypes.memmove(tensor.data_ptr(), data, len(data))
    return tensor


def _size(tensor: Any) -> int:
    return 0 if 0 in tensor.shape else int(tensor._numel() * tensor.element_size())


class IndirectTensor(IndirectMemory):
    """A tensor on a device, or of another dtype than the stored one."""

    # Paddle's eager mode keeps state that threads share.
    _turn = threading.Lock()

    def __init__(self, tensor: Any, dtype: str, label: str, *, for_writing: bool) -> None:
        super().__init__(dtype, label)
        if for_writing and not tensor.is_contiguous():
            raise LayoutError(f"{label} is a strided view; load into a contiguous copy of it")
        # Gives this handle on the memory one axis, and leaves the caller's as it is.
        self._flat = paddle.Tensor()
        packed = tensor if tensor.is_contiguous() else tensor.detach().clone().contiguous()
        self._flat.get_tensor()._share_data_with(packed.get_tensor())
        self._flat.get_tensor()._set_dims([packed._numel()])

    def copy_out(self, begin: int, end: int, buffer: memoryview) -> None:
        with self._turn:
            buffer[:] = to_bytes(self._flat._slice(begin, end))

    def copy_in(self, begin: int, end: int, buffer: memoryview) -> None:
        with self._turn:
            value = from_bytes(bytes(buffer), self.dtype, (end - begin,))
            assign(self._flat._slice(begin, end), value.astype(self._flat.dtype))
