"""Copies between host memory and tensors that C++ cannot address, such as a GPU's.

Each copy comes after the work on the stream that was current when the save or load was called. So
a save sees all that was queued there before it, and what is queued after a load sees its values.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import math
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch

from tiepoint._adapters.torch import streams
from tiepoint._adapters.torch.tensors import dtype_named
from tiepoint._core.memory import DeviceMemory, HostCopy, IndirectMemory
from tiepoint._errors import AbortedError

# The most that one copy moves, so that a view with gaps needs little room on its device.
_STEP_BYTES = 4 << 20
_SNAPSHOT_STEP_BYTES = 256 << 20
_ALIGNMENT = 64


def _copyable(tensor: torch.Tensor) -> torch.Tensor:
    # PyTorch has no copy for pairs of four bits.
    tensor = tensor.detach()
    return tensor.view(torch.uint8) if "float4" in str(tensor.dtype) else tensor


def slabs(tensor: torch.Tensor, begin: int, end: int) -> Iterator[torch.Tensor]:
    """A few views that together are the elements [begin, end) in row-major order."""
    if tensor.ndim <= 1 or tensor.is_contiguous():
        yield (tensor if tensor.ndim == 1 else tensor.view(-1))[begin:end]
        return
    row = math.prod(tensor.shape[1:])
    while begin < end:
        index, within = divmod(begin, row)
        if within == 0 and end - begin >= row:
            taken = (end - begin) // row * row
            yield tensor[index : index + taken // row]
        else:
            taken = min(row - within, end - begin)
            yield from slabs(tensor[index], within, within + taken)
        begin += taken


def _pairs(
    host: torch.Tensor, tensor: torch.Tensor, begin: int, step_bytes: int
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Stretches of the flat `host`, each with its view of `tensor` from the element `begin` on."""
    step, done, end = step_bytes // host.itemsize, 0, begin + len(host)
    for first in range(begin, end, step):
        for view in slabs(tensor, first, min(first + step, end)):
            yield host[done : done + view.numel()].view(view.shape), view
            done += view.numel()


class _Copy(HostCopy):
    def __init__(self, tensor: torch.Tensor, label: str, offset: int, *, is_late: bool) -> None:
        self.source = _copyable(tensor)
        self.label = label
        self.offset = offset
        self.is_late = is_late

    def start(self, arena: torch.Tensor) -> None:
        """On the current stream."""
        source = self.source
        host = arena[self.offset : self.offset + source.nbytes].view(source.dtype)
        self.address = arena.data_ptr() + self.offset
        try:
            if streams.runtime(source.device) is None:
                host.view(source.shape).copy_(source.cpu())
                return
            for part, view in _pairs(host, source, 0, _SNAPSHOT_STEP_BYTES):
                streams.transfer(part, view, non_blocking=True)
        except RuntimeError as error:
            raise AbortedError(f"copying {self.label} failed: {error}") from error


class DeviceBuffers:
    """Pinned host memory that is reused: an arena for snapshots, and a small ring for the rest."""

    def __init__(self) -> None:
        self._arena: torch.Tensor | None = None
        self._next_arena: concurrent.futures.Future[torch.Tensor] | None = None
        self._ring: torch.Tensor | None = None
        self._copies: list[_Copy] = []
        self._size = 0
        self._side_streams: dict[torch.device, Any] = {}
        self._late_events: dict[torch.device, Any] = {}
        # A lazy device turns a write to a view into a new value for the whole tensor.
        self.lazy_device_lock = threading.Lock()
        self._settled: set[torch.device] = set()

    def indirect(self, tensor: torch.Tensor, stored_dtype: str, label: str) -> IndirectMemory:
        """Moves `tensor` a bounded amount at a time, while the caller waits."""
        self._settle(tensor.device)
        kind = _StreamlessTensor if streams.runtime(tensor.device) is None else _StreamTensor
        return kind(tensor, stored_dtype, label, self)

    def ring(self, size: int, device: torch.device) -> int:
        if self._ring is None or len(self._ring) < size:
            self._ring = streams.host_memory(size, device)
        return self._ring.data_ptr()

    def start_over(self) -> None:
        self.await_late_copies()
        self._late_events = {}
        self._copies, self._size = [], 0
        self._settled.clear()

    def snapshot(self, tensor: torch.Tensor, label: str, *, is_late: bool) -> HostCopy:
        self._copies.append(_Copy(tensor, label, self._size, is_late=is_late))
        self._size += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        return self._copies[-1]

    def prepare(self) -> None:
        copies, self._copies = self._copies, []
        if copies and not self._has_room():
            pool = concurrent.futures.ThreadPoolExecutor(1, "tiepoint-prepare")
            self._next_arena = pool.submit(streams.host_memory, self._size, _pinning_device(copies))
            pool.shutdown(wait=False)

    def take_snapshots(self) -> None:
        copies, self._copies = self._copies, []
        if not copies:
            return
        if not self._has_room():
            self._arena = streams.host_memory(self._size, _pinning_device(copies))
        assert self._arena is not None
        # The prompt ones first, so that they do not queue behind the rest.
        for is_late in (False, True):
            by_device: dict[torch.device, list[_Copy]] = {}
            for copy in copies:
                if copy.is_late == is_late:
                    by_device.setdefault(copy.source.device, []).append(copy)
            (self._start_late if is_late else self._copy_now)(by_device, self._arena)

    def await_late_copies(self) -> None:
        for device, event in self._late_events.items():
            with streams.on_own_thread(device):
                event.synchronize()

    def follow_late_copies(self) -> None:
        for device, event in self._late_events.items():
            streams.runtime(device).current_stream(device).wait_event(event)

    def _copy_now(self, by_device: dict[torch.device, list[_Copy]], arena: torch.Tensor) -> None:
        with contextlib.ExitStack() as exits:
            for device, copies in by_device.items():
                self._settle(device)
                if runtime := streams.runtime(device):
                    exits.callback(runtime.current_stream(device).synchronize)
                for copy in copies:
                    copy.start(arena)

    def _start_late(self, by_device: dict[torch.device, list[_Copy]], arena: torch.Tensor) -> None:
        for device, copies in by_device.items():
            runtime = streams.runtime(device)
            if device not in self._side_streams:
                self._side_streams[device] = runtime.Stream(device)
            side = self._side_streams[device]
            side.wait_stream(runtime.current_stream(device))
            try:
                with runtime.stream(side):
                    for copy in copies:
                        copy.start(arena)
            finally:
                # A blocking event lets the saving thread sleep instead of spinning.
                self._late_events[device] = side.record_event(runtime.Event(blocking=True))

    def _has_room(self) -> bool:
        """If it has not, the arena is given up, so that two are never held."""
        if self._next_arena is not None:
            # After a failure, making it again raises the cause where the caller can see it.
            future, failed = self._next_arena, self._next_arena.exception()
            self._arena, self._next_arena = None if failed else future.result(), None
        if self._arena is not None and len(self._arena) < self._size:
            self._arena = None
        return self._arena is not None

    def _settle(self, device: torch.device) -> None:
        """Runs XLA's pending work once. Each copy would compile and run its part of it anew."""
        if device.type == "xla" and device not in self._settled:
            self._settled.add(device)
            # Unlike torch_xla.sync(), this leaves the random seed alone.
            sys.modules["torch_xla"]._XLAC._xla_sync_live_tensors(str(device), [], True)


def _pinning_device(copies: list[_Copy]) -> torch.device:
    devices = [copy.source.device for copy in copies]
    return next(filter(streams.runtime, devices), devices[0])


class _IndirectTensor(IndirectMemory):
    def __init__(
        self, tensor: torch.Tensor, stored_dtype: str, label: str, buffers: DeviceBuffers
    ) -> None:
        super().__init__(stored_dtype, label)
        self._tensor = _copyable(tensor)
        self._stored_dtype = torch.uint8 if "float4" in stored_dtype else dtype_named(stored_dtype)
        self._buffers = buffers

    def strided(self, origin: int, size: list[int], strides: list[int]) -> IndirectMemory | None:
        tensor = self._tensor
        if not tensor.is_contiguous():
            return None
        view = tensor.as_strided(size, strides, int(tensor.storage_offset()) + origin)
        return type(self)(view, self.dtype, self.label, self._buffers)

    def _pairs(self, begin: int, buffer: memoryview) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        host = torch.frombuffer(buffer, dtype=self._stored_dtype)
        return _pairs(host, self._tensor, begin, _STEP_BYTES)


class _StreamlessTensor(_IndirectTensor):
    """On a lazy device, or on the CPU and of another dtype or with strides that C++ refuses."""

    def copy_out(self, begin: int, end: int, buffer: memoryview) -> None:
        with self._turn():
            for host, view in self._pairs(begin, buffer):
                host.copy_(view.cpu())

    def copy_in(self, begin: int, end: int, buffer: memoryview) -> None:
        with self._turn(), torch.inference_mode(self._tensor.is_inference()):
            for host, view in self._pairs(begin, buffer):
                # A lazy device may read its source later, when the buffer is gone.
                view.copy_(host if view.is_cpu else host.to(view.dtype, copy=True))

    def _turn(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self._tensor.is_cpu else self._buffers.lazy_device_lock


class _StreamTensor(_IndirectTensor, DeviceMemory):
    def __init__(
        self, tensor: torch.Tensor, stored_dtype: str, label: str, buffers: DeviceBuffers
    ) -> None:
        super().__init__(tensor, stored_dtype, label, buffers)
        self._runtime = streams.runtime(tensor.device)
        self._stream = self._runtime.current_stream(tensor.device)
        self._events: dict[int, Any] = {}

    def pin(self, size: int) -> int:
        return self._buffers.ring(size, self._tensor.device)

    def copy_out(self, begin: int, end: int, buffer: memoryview) -> None:
        with self._on_stream():
            for host, view in self._pairs(begin, buffer):
                streams.transfer(host, view, non_blocking=False)

    def copy_in(self, begin: int, end: int, buffer: memoryview) -> None:
        with self._on_stream(), torch.inference_mode(self._tensor.is_inference()):
            for host, view in self._pairs(begin, buffer):
                streams.transfer(view, host, non_blocking=False)

    def start_copy_out(self, begin: int, end: int, buffer: memoryview) -> None:
        address = torch.frombuffer(buffer, dtype=torch.uint8).data_ptr()
        with self._on_stream():
            try:
                for host, view in self._pairs(begin, buffer):
                    streams.transfer(host, view, non_blocking=True)
            finally:
                self._events[address] = self._stream.record_event()

    def await_copy_out(self, address: int) -> None:
        with streams.on_own_thread(self._tensor.device):
            self._events.pop(address).synchronize()

    @contextlib.contextmanager
    def _on_stream(self) -> Iterator[None]:
        with streams.on_own_thread(self._tensor.device), self._runtime.stream(self._stream):
            yield
