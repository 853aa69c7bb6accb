"""Builds the native State for one save or load, and keeps alive the memory that it points to."""

from __future__ import annotations

import contextlib
import enum
import gc
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tiepoint import _native
from tiepoint._core import dtypes as _dtypes
from tiepoint._core.frameworks import Access, Buffers as Buffers, Framework, of_tensor
from tiepoint._core.layout import Layout, Piece, framework_of
from tiepoint._core.memory import ConvertedArray, Copier, DeviceMemory, IndirectMemory
from tiepoint._errors import LayoutError
from tiepoint._shard import Shape

STATE_PART = "state"


class Purpose(enum.Enum):
    SAVE = enum.auto()
    SAVE_ASYNC = enum.auto()
    # Describes a save that is not made, to learn its size.
    PREPARE = enum.auto()
    LOAD = enum.auto()


_ACCESS = {
    Purpose.SAVE: Access.READ,
    Purpose.SAVE_ASYNC: Access.SNAPSHOT,
    Purpose.PREPARE: Access.SNAPSHOT,
    Purpose.LOAD: Access.WRITE,
}
# What snapshot/packer.cc rounds each piece up to.
_CACHE_LINE = 64


class Claim(enum.IntEnum):
    """How strongly a tie's first name claims to be the kept one, as Tie::Claim."""

    NONE = 0
    PREFERRED = 1
    DECLARED = 2


class Copies(enum.IntEnum):
    """What a save does where several ranks hold the same piece of a tensor, and it differs."""

    # It is refused.
    EQUAL = 0
    # Declared replicas. Each rank's is kept, with a warning and up to a limit on their size.
    MAY_DRIFT = 1
    # They differ in normal use, and each rank's is kept.
    OWN = 2
    # The user's may_differ. Only the lowest rank's is kept.
    UNCHECKED = 3


class NeedsFloat32(enum.IntEnum):
    """Where a cast to 16 bits is to give float32 instead, as Tensor::NeedsFloat32."""

    NO = 0
    IN_PLACE_OF_FLOAT16 = 1
    ALWAYS = 2


class Place(NamedTuple):
    """A piece of a State that is to be copied into others."""

    tensor: int  # its tensor's position in the part
    piece: int
    local: int  # the position of its local tensor in a list that comes with it
    address: int | None  # None if C++ cannot use the memory
    dtype: str
    label: str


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

    def __init__(
        self,
        purpose: Purpose,
        buffers: Buffers,
        is_late: Callable[[Framework, Any, str], bool] | None = None,
        timeout: float | None = None,
    ) -> None:
        """`is_late` says of a piece, given with its label, whether it is to be copied late."""
        self.native = _native.State()
        self.purpose = purpose
        self._access = _ACCESS[purpose]
        self._buffers = buffers
        self._is_late = is_late
        # What C++ points to.
        self.alive: list[Any] = []
        self._copier: Copier | None = None
        self._written: dict[Framework, list[Any]] = {}
        # Tied names share their Memory, so that their bytes move once.
        self._shared: dict[tuple[int, str], tuple[_native.Memory, bool]] = {}
        self._sizes: dict[tuple[int, str], int] = {}
        buffers.start_over(timeout)

    def add(
        self,
        part: str,
        name: str,
        layout: Layout,
        label: str,
        *,
        stored_dtype: str | None = None,
        copies: Copies = Copies.EQUAL,
        store_copy: bool = False,
        assembly: _native.Assembly | None = None,
        is_buffer: bool = False,
        is_optimizer_state: bool = False,
        replica_group: int = 0,
        needs_float32: NeedsFloat32 = NeedsFloat32.NO,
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
        stored = _dtypes.STORED_NAME[dtype]
        rest = copies, store_copy, assembly, is_buffer, is_optimizer_state
        self.native.add_tensor(
            part, name, stored, shape, pieces, *rest, replica_group, needs_float32
        )

    def include(
        self, other: _native.State, places: Mapping[str, list[Place]], tensors: list[Any]
    ) -> None:
        """Adds these parts of `other`, whose pieces have no more than their addresses."""
        self.alive += tensors
        for part, of_part in places.items():
            if self._is_late is None:
                of_part = [place for place in of_part if place.address is None]
            memories = [
                (tensor, piece, *self._memory_of(tensors[local], address, dtype, label))
                for tensor, piece, local, address, dtype, label in of_part
            ]
            self.native.include(part, other, memories)

    def read_now(self, tensor: Any, dtype: str, label: str) -> bytes:
        """The packed bytes of a small piece. From a device they come as a save's do."""
        framework = framework_of(tensor)
        if framework.tensors.locate(tensor, label, False) is None:
            memory = framework.reach(tensor, dtype, label, self._buffers, Access.READ)
            if isinstance(memory, DeviceMemory):
                count = math.prod(tensor.shape)
                data = bytearray(count * _dtypes.ITEM_SIZE[dtype])
                self.follow_queued()
                memory.copy_out(0, count, memoryview(data))
                return bytes(data)
        return framework.tensors.to_bytes(tensor)

    def follow_queued(self) -> None:
        """Has what was added copied after the work that is now queued on the devices."""
        self._buffers.follow_queued()

    def prepare(self, checkpointer: _native.Checkpointer) -> None:
        """Gets the memory for a snapshot of this ready."""
        checkpointer.prepare(sum(size + _CACHE_LINE for size in self._sizes.values()), self._copier)

    def mark_written(self) -> None:
        """Tells autograd that a load has changed the tensors."""
        for framework, tensors in self._written.items():
            framework.mark_written(tensors)

    def _piece(self, piece: Piece, dtype: str, converted: bool, label: str) -> tuple[Any, ...]:
        local, offset, size, start, padded = piece
        memory: int | _native.Memory
        strides: Shape = ()
        is_late = False
        self.alive.append(local)
        framework = of_tensor(local)
        if framework is None and not isinstance(local, np.ndarray):
            memory = self._indirect(local)
        else:
            writes = self._access is Access.WRITE
            if framework is None:
                place = _locate_array(local, label, writes)
            else:
                place = framework.tensors.locate(local, label, writes)
                if writes:
                    self._written.setdefault(framework, []).append(local)
            # C++ takes one stride for a flat range, and none for elements below a byte.
            awkward = (start is not None and local.ndim != 1) or dtype == _dtypes.PACKED_PAIRS
            address = None
            if place is not None and not converted and not (place[1] and awkward):
                address, strides = place
            memory, is_late = self._memory_of(local, address, dtype, label)
        flat = None if start is None else (start, start + math.prod(local.shape))
        if self.purpose is Purpose.PREPARE:
            count = math.prod(size) if flat is None else flat[1] - flat[0]
            self._sizes[id(local), dtype] = count * _dtypes.ITEM_SIZE[dtype]
        if dtype == _dtypes.PACKED_PAIRS:
            offset, size = _dtypes.in_single_elements(offset), _dtypes.in_single_elements(size)
            flat = flat and (flat[0] * 2, flat[1] * 2)
        return offset, size, memory, strides, flat, padded, is_late

    def _memory_of(
        self, local: Any, address: int | None, dtype: str, label: str
    ) -> tuple[int | _native.Memory, bool]:
        """What of a piece belongs to this call: its memory, and whether that is copied late."""
        access, is_late = self._access, False
        if self._is_late is not None and (framework := of_tensor(local)) is not None:
            is_late = self._is_late(framework, local, label)
            access = Access.LATE_SNAPSHOT if is_late else Access.QUEUED_SNAPSHOT
        if address is None:
            return self._through_python(local, dtype, label, access)
        return address, is_late

    def _through_python(
        self, local: Any, dtype: str, label: str, access: Access
    ) -> tuple[_native.Memory, bool]:
        """The memory, and whether it is copied late."""
        key = id(local), dtype
        if key not in self._shared:
            if isinstance(local, np.ndarray):
                reached = ConvertedArray(local, dtype, label)
            else:
                reached = framework_of(local).reach(local, dtype, label, self._buffers, access)
            if isinstance(reached, DeviceMemory):
                self._copier = reached.copier
            self._shared[key] = self._indirect(reached), reached.is_late
        return self._shared[key]

    def _indirect(self, memory: IndirectMemory) -> _native.Memory:
        self.alive.append(memory)
        return memory.native()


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
