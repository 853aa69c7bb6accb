"""Memory that C++ cannot address itself, and so reaches through Python."""

from __future__ import annotations

import abc
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from tiepoint import _native
from tiepoint._core import dtypes as _dtypes
from tiepoint._core.layout import numpy_dtype
from tiepoint._errors import as_status


class IndirectMemory(abc.ABC):
    """A piece's elements as packed bytes of `dtype`, the stored one.

    Library threads call `read` and `write`, several at once and for a few MiB each. The buffer is
    theirs, and must not be kept.
    """

    # Whether a snapshot may read it after the call has returned.
    is_late = False

    def __init__(self, dtype: str, label: str) -> None:
        self.dtype = dtype
        self.label = label
        self._views: list[IndirectMemory] = []

    def native(self) -> _native.Memory:
        """It is valid only while this object is alive."""
        return _native.Memory.indirect(self)

    def view(self, origin: int, size: list[int], strides: list[int]) -> _native.Memory | None:
        """As ViewableMemory::ViewOf, in shard/geometry/device_memory.h."""
        unit = _dtypes.ITEM_SIZE[self.dtype]
        view = self.strided(origin // unit, size, [stride // unit for stride in strides])
        if view is None:
            return None
        self._views.append(view)
        return view.native()

    def strided(self, origin: int, size: list[int], strides: list[int]) -> IndirectMemory | None:
        """Some of the elements in another order. With None, C++ moves them a run at a time."""
        return None

    def read(self, offset: int, buffer: memoryview) -> tuple[str, str] | None:
        return self._run(self.copy_out, offset, buffer)

    def write(self, offset: int, buffer: memoryview) -> tuple[str, str] | None:
        return self._run(self.copy_in, offset, buffer)

    @abc.abstractmethod
    def copy_out(self, begin: int, end: int, buffer: memoryview) -> None:
        """Fills `buffer` with the elements [begin, end) in row-major order."""

    @abc.abstractmethod
    def copy_in(self, begin: int, end: int, buffer: memoryview) -> None:
        """Sets the elements [begin, end) from `buffer`."""

    def _run(
        self, copy: Callable[[int, int, memoryview], None], offset: int, buffer: memoryview
    ) -> tuple[str, str] | None:
        item_size = _dtypes.ITEM_SIZE[self.dtype]
        try:
            if buffer:
                copy(offset // item_size, (offset + len(buffer)) // item_size, buffer)
        except Exception as error:
            return self._failure(error)
        return None

    def _failure(self, error: Exception) -> tuple[str, str]:
        return as_status(error, f"copying {self.label} failed")


class DeviceMemory(IndirectMemory):
    """On a device that copies by itself. shard/geometry/device_memory.h has the contract."""

    copier: Copier

    def native(self) -> _native.Memory:
        return _native.Memory.device(self)

    def pinned(self, size: int) -> int | tuple[str, str]:
        try:
            return self.pin(size)
        except Exception as error:
            return self._failure(error)

    def start_read(self, offset: int, buffer: memoryview) -> tuple[str, str] | None:
        return self._run(self.start_copy_out, offset, buffer)

    def await_read(self, address: int) -> tuple[str, str] | None:
        try:
            self.await_copy_out(address)
        except Exception as error:
            return self._failure(error)
        return None

    @abc.abstractmethod
    def pin(self, size: int) -> int:
        """The address of that much pinned memory, on a page's boundary."""

    @abc.abstractmethod
    def start_copy_out(self, begin: int, end: int, buffer: memoryview) -> None:
        """As `copy_out`, into pinned memory and without waiting."""

    @abc.abstractmethod
    def await_copy_out(self, address: int) -> None:
        """Waits for the copy that was last started into the buffer at that address."""


class Copier(abc.ABC):
    """As DeviceCopier, in shard/geometry/device_memory.h."""

    def call(self, method: str, *arguments: Any) -> tuple[str, str] | None:
        try:
            getattr(self, method)(*arguments)
        except Exception as error:
            return as_status(error, "taking a snapshot from a device failed")
        return None

    @abc.abstractmethod
    def pin(self, address: int, size: int) -> None: ...

    @abc.abstractmethod
    def unpin(self, address: int) -> None:
        """Raises if the pages must stay."""

    @abc.abstractmethod
    def await_queued(self) -> None: ...

    @abc.abstractmethod
    def read_all(self, reads: list[tuple[Any, int, memoryview]]) -> None:
        """Each is a DeviceMemory, a byte offset in it, and the buffer to fill."""


class FetchedArray(IndirectMemory):
    """For a save. `fetch` gives the whole array for the first read, and the last one drops it."""

    def __init__(self, fetch: Callable[[], np.ndarray[Any, Any]], dtype: str, label: str) -> None:
        super().__init__(dtype, label)
        self._fetch = fetch
        self._lock = threading.Lock()
        self._fetched: ConvertedArray | None = None
        self._unread = 0

    def copy_out(self, begin: int, end: int, buffer: memoryview) -> None:
        with self._lock:
            if self._fetched is None:
                array = self._fetch()
                self._fetched = ConvertedArray(array, self.dtype, self.label)
                self._unread = array.size
            fetched = self._fetched
            self._unread -= end - begin
            if self._unread <= 0:
                self._fetched = None
        fetched.copy_out(begin, end, buffer)

    def copy_in(self, begin: int, end: int, buffer: memoryview) -> None:
        raise NotImplementedError


class ConvertedArray(IndirectMemory):
    """An array of another dtype or byte order, or with strides that C++ does not take."""

    def __init__(self, array: np.ndarray[Any, Any], dtype: str, label: str) -> None:
        super().__init__(dtype, label)
        self._array = np.asarray(array)
        self._stored_dtype = numpy_dtype(dtype, label)

    def strided(self, origin: int, size: list[int], strides: list[int]) -> IndirectMemory | None:
        if not self._array.flags.c_contiguous:
            return None
        steps = [stride * self._array.itemsize for stride in strides]
        view = np.lib.stride_tricks.as_strided(self._array.reshape(-1)[origin:], size, steps)
        return ConvertedArray(view, self.dtype, self.label)

    def copy_out(self, begin: int, end: int, buffer: memoryview) -> None:
        np.frombuffer(buffer, self._stored_dtype)[:] = self._flat()[begin:end]

    def copy_in(self, begin: int, end: int, buffer: memoryview) -> None:
        self._flat()[begin:end] = np.frombuffer(buffer, self._stored_dtype)

    def _flat(self) -> Any:
        """The array in one dimension. NumPy's `flat` is slow, so it is only for strided arrays."""
        return self._array.reshape(-1) if self._array.flags.c_contiguous else self._array.flat
