"""Builds the native State for one save or load, and keeps alive the memory that it points to."""

from __future__ import annotations

import contextlib
import enum
import gc
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tiepoint import _native
from tiepoint._core import dtypes as _dtypes
from tiepoint._core.frameworks import Buffers as Buffers, Framework
from tiepoint._core.layout import Layout, Piece, framework_of
from tiepoint._core.memory import ConvertedArray, IndirectMemory
from tiepoint._errors import LayoutError
from tiepoint._shard import Shape

STATE_PART = "state"


class Purpose(enum.Enum):
    SAVE = enum.auto()
    SAVE_ASYNC = enum.auto()
    LOAD = enum.auto()


class Claim(enum.IntEnum):
    """How strongly a tie's first name claims to be the kept one, as Tie::Claim."""

    NONE = 0
    PREFERRED = 1
    DECLARED = 2


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Describing many tensors makes many objects and no cycles. The collector's passes over the
    whole heap would take longer than the describing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class StateBuilder:
    """`native` is valid only while this object is alive."""

    def __init__(self, purpose: Purpose, buffers: Buffers) -> None:
        self.native = _native.State()
        self._purpose = purpose
        self._buffers = buffers
        self._alive: list[Any] = []
        self._written: dict[Framework, list[Any]] = {}
        # Tied names share their Memory, so that their bytes move once.
        self._shared: dict[tuple[int, str], _native.Memory] = {}
        for kept in buffers:
            kept.start_over()

    def add(
        self,
        part: str,
        name: str,
        layout: Layout,
        label: str,
        *,
        stored_dtype: str | None = None,
        may_differ: bool = False,
        store_copy: bool = False,
    ) -> None:
        """Adds a tensor. A load converts from `stored_dtype`, if that is another."""
        dtype, shape = stored_dtype or layout.dtype, layout.shape
        converted = dtype != layout.dtype
        if converted and _dtypes.PACKED_PAIRS in (dtype, layout.dtype):
            raise LayoutError(f"{label} cannot be converted from {dtype} to {layout.dtype}")
        pieces = [self._piece(piece, dtype, converted, label) for piece in layout.pieces]
        if dtype == _dtypes.PACKED_PAIRS:
            if not shape:
                raise LayoutError(f"{label} is a scalar of {dtype}; give it an axis")
            shape = _dtypes.in_single_elements(shape)
        self.native.add_tensor(
            part, name, _dtypes.STORED_NAME[dtype], shape, pieces, may_differ, store_copy
        )

    def finish_snapshots(self) -> None:
        """Waits until the device tensors of an asynchronous save are in host memory."""
        for kept in self._buffers:
            kept.finish_snapshots()

    def mark_written(self) -> None:
        """Tells autograd that a load has changed the tensors."""
        for framework, tensors in self._written.items():
            framework.mark_written(tensors)

    def _piece(self, piece: Piece, dtype: str, converted: bool, label: str) -> tuple[Any, ...]:
        local, offset, size, start, padded = piece
        memory: int | _native.Memory
        strides: Shape = ()
        self._alive.append(local)
        if isinstance(local, IndirectMemory):
            memory = self._indirect(local)
        else:
            writes = self._purpose is Purpose.LOAD
            if isinstance(local, np.ndarray):
                place = _locate_array(local, label, writes)
            else:
                framework = framework_of(local)
                place = framework.tensors.locate(local, label, writes)
                if writes:
                    self._written.setdefault(framework, []).append(local)
            # C++ takes one stride for a flat range, and none for elements below a byte.
            awkward = (start is not None and local.ndim != 1) or dtype == _dtypes.PACKED_PAIRS
            if place is None or converted or (place[1] and awkward):
                memory = self._through_python(local, dtype, label)
            else:
                memory, strides = place
        flat = None if start is None else (start, start + math.prod(local.shape))
        if dtype == _dtypes.PACKED_PAIRS:
            offset, size = _dtypes.in_single_elements(offset), _dtypes.in_single_elements(size)
            flat = flat and (flat[0] * 2, flat[1] * 2)
        return offset, size, memory, strides, flat, padded

    def _through_python(self, local: Any, dtype: str, label: str) -> _native.Memory:
        key = id(local), dtype
        if key not in self._shared:
            if isinstance(local, np.ndarray):
                memory = self._indirect(ConvertedArray(local, dtype, label))
            else:
                reached = framework_of(local).reach(
                    local,
                    dtype,
                    label,
                    self._buffers,
                    writes=self._purpose is Purpose.LOAD,
                    is_async=self._purpose is Purpose.SAVE_ASYNC,
                )
                is_copy = isinstance(reached, int)
                memory = _native.Memory.snapshot(reached) if is_copy else self._indirect(reached)
            self._shared[key] = memory
        return self._shared[key]

    def _indirect(self, memory: IndirectMemory) -> _native.Memory:
        self._alive.append(memory)
        return _native.Memory.indirect(memory)


def _locate_array(
    array: np.ndarray[Any, Any], label: str, for_writing: bool
) -> tuple[int, Shape] | None:
    """The address and the strides, none if packed; or None if C++ cannot use the array as it is."""
    if for_writing and not array.flags.writeable:
        raise LayoutError(f"{label} is a read-only array; load into a copy of it")
    if not array.dtype.isnative:
        return None
    if array.flags.c_contiguous:
        return array.ctypes.data, ()
    if any(stride <= 0 or stride % array.itemsize for stride in array.strides):
        return None
    return array.ctypes.data, tuple(stride // array.itemsize for stride in array.strides)
