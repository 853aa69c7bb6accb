"""Copies between host memory and tensors that C++ cannot address, such as a GPU's.

Each copy is queued on the stream that was current when the save or load was called. So a save
sees all work that was queued there before it, and work that is queued after a load sees its values.
"""

from __future__ import annotations

import contextlib
import math
import queue
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch

from tiepoint._adapters.torch.tensors import dtype_named
from tiepoint._core.memory import IndirectMemory

# Powers of two, because PyTorch rounds pinned allocations up to one.
_BOUNCE_BYTES = 4 << 20
_BOUNCE_BUFFERS = 8
_LARGEST_SHARED_BLOCK = 1 << 30
_ALIGNMENT = 64


def _current_stream(device: torch.device) -> Any:
    """None on the CPU, and on devices such as XLA's that order all their work themselves."""
    module = None if device.type == "cpu" else getattr(torch, device.type, None)
    if module is None or not hasattr(module, "current_stream"):
        return None
    return module.current_stream(device)


def _host_buffer(size: int, *, pinned: bool) -> torch.Tensor:
    # A tensor made in inference mode could not be written by a later call outside it.
    with torch.inference_mode(False):
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)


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


class DeviceBuffers:
    """Pinned host memory, allocated when it is first needed and then reused."""

    def __init__(self) -> None:
        self._bounce: queue.LifoQueue[torch.Tensor | None] = queue.LifoQueue()
        for _ in range(_BOUNCE_BUFFERS):
            self._bounce.put(None)
        self._blocks: list[torch.Tensor] = []
        self._used: list[int] = []
        self._busy_streams: list[Any] = []
        # A lazy device turns a write to a view into a new value for the whole tensor.
        self.lazy_device_lock = threading.Lock()
        self._settled: set[torch.device] = set()

    def indirect(self, tensor: torch.Tensor, stored_dtype: str, label: str) -> IndirectMemory:
        """Moves `tensor` a bounded amount at a time, while the caller waits."""
        self._settle(tensor.device)
        return _IndirectTensor(tensor, stored_dtype, label, self)

    @contextlib.contextmanager
    def bounce_buffer(self) -> Iterator[torch.Tensor]:
        buffer = self._bounce.get()
        try:
            if buffer is None:
                buffer = _host_buffer(_BOUNCE_BYTES, pinned=True)
            yield buffer
        finally:
            self._bounce.put(buffer)

    def start_over(self) -> None:
        """Lets snapshots reuse their memory. The save that they were made for must have ended."""
        self.finish_snapshots()
        self._used = [0] * len(self._blocks)
        self._settled.clear()

    def snapshot(self, tensor: torch.Tensor) -> int:
        """Starts a packed copy of `tensor`, and returns its address."""
        self._settle(tensor.device)
        source = _copyable(tensor)
        stream = _current_stream(tensor.device)
        room = self._reserve(source.numel() * source.itemsize, pinned=stream is not None)
        copy = room.view(source.dtype).view(source.shape)
        if stream is None:
            copy.copy_(source.cpu())
        else:
            if stream not in self._busy_streams:
                self._busy_streams.append(stream)
            _transfer(copy, source, non_blocking=True)
        return copy.data_ptr()

    def finish_snapshots(self) -> None:
        while self._busy_streams:
            self._busy_streams.pop().synchronize()

    def _settle(self, device: torch.device) -> None:
        """Runs XLA's pending work once. Each copy would compile and run its part of it anew."""
        if device.type == "xla" and device not in self._settled:
            self._settled.add(device)
            # Unlike torch_xla.sync(), this leaves the random seed alone.
            sys.modules["torch_xla"]._XLAC._xla_sync_live_tensors(str(device), [], True)

    def _reserve(self, size: int, *, pinned: bool) -> torch.Tensor:
        padded = -(-size // _ALIGNMENT) * _ALIGNMENT
        for index, block in enumerate(self._blocks):
            begin = self._used[index]
            if begin + padded <= len(block):
                self._used[index] += padded
                return block[begin : begin + size]
        # Blocks grow with the state, so that there are few and little of the last is left unused.
        usual = min(max(sum(self._used) // 8, _BOUNCE_BYTES), _LARGEST_SHARED_BLOCK)
        length = 1 << (max(padded, usual) - 1).bit_length()
        self._blocks.append(_host_buffer(length, pinned=pinned))
        self._used.append(padded)
        return self._blocks[-1][:size]


def _transfer(destination: torch.Tensor, source: torch.Tensor, *, non_blocking: bool) -> None:
    """The one copy between pinned memory and a device, on the thread's current stream."""
    destination.copy_(source, non_blocking=non_blocking)


class _IndirectTensor(IndirectMemory):
    def __init__(
        self, tensor: torch.Tensor, stored_dtype: str, label: str, buffers: DeviceBuffers
    ) -> None:
        super().__init__(stored_dtype, label)
        self._tensor = _copyable(tensor)
        self._stored_dtype = torch.uint8 if "float4" in stored_dtype else dtype_named(stored_dtype)
        self._stream = _current_stream(tensor.device)
        self._buffers = buffers
        is_lazy = self._stream is None and not tensor.is_cpu
        self._turn = buffers.lazy_device_lock if is_lazy else contextlib.nullcontext()

    def copy_out(self, begin: int, end: int, buffer: memoryview) -> None:
        with self._turn:
            for host, view in self._pairs(begin, end, buffer):
                if self._stream is None:
                    host.copy_(view.cpu())
                    continue
                with self._pinned_like(host) as pinned:
                    _transfer(pinned, view, non_blocking=False)
                    host.copy_(pinned)

    def copy_in(self, begin: int, end: int, buffer: memoryview) -> None:
        with self._turn, torch.inference_mode(self._tensor.is_inference()):
            for host, view in self._pairs(begin, end, buffer):
                if self._stream is None:
                    # A lazy device may read its source later, when the buffer is gone.
                    view.copy_(host if view.is_cpu else host.to(view.dtype, copy=True))
                    continue
                with self._pinned_like(host) as pinned:
                    _transfer(view, pinned.copy_(host), non_blocking=False)

    def _pairs(
        self, begin: int, end: int, buffer: memoryview
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Stretches of `buffer` that fit a bounce buffer, each with its view of the tensor."""
        host = torch.frombuffer(buffer, dtype=self._stored_dtype)
        step, done = _BOUNCE_BYTES // host.itemsize, 0
        for first in range(begin, end, step):
            for view in slabs(self._tensor, first, min(first + step, end)):
                yield host[done : done + view.numel()].view(view.shape), view
                done += view.numel()

    @contextlib.contextmanager
    def _pinned_like(self, host: torch.Tensor) -> Iterator[torch.Tensor]:
        device = self._tensor.device
        module = getattr(torch, device.type)
        # A library thread starts on device 0, where it must not create a context.
        with (
            module.device(device),
            module.stream(self._stream),
            self._buffers.bounce_buffer() as buffer,
        ):
            yield buffer[: host.nbytes].view(host.dtype).view(host.shape)
