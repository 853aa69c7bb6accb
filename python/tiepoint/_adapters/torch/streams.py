"""The calls to a device's runtime: streams, events and pinned memory."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from tiepoint._errors import LimitError

_REGISTER_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device
_CAPTURE_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


def runtime(device: torch.device) -> Any:
    """Such as torch.cuda. None on the CPU, and on devices such as XLA's that order all their work
    themselves."""
    module = None if device.type == "cpu" else getattr(torch, device.type, None)
    return module if hasattr(module, "current_stream") else None


@functools.cache
def _cuda_driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@contextlib.contextmanager
def on_own_thread(device: torch.device) -> Iterator[None]:
    """Around device calls on one of our threads, while the trainer does anything on its own."""
    with contextlib.ExitStack() as exits:
        if device.type == "cuda" and torch.version.cuda:
            # While any thread captures a CUDA graph, a wait on another thread would ruin the
            # capture, unless that thread has opted out. PyTorch has no call for that.
            exchange = _cuda_driver().cuThreadExchangeStreamCaptureMode
            mode = ctypes.byref(ctypes.c_int(_CAPTURE_RELAXED))
            exchange(mode)
            exits.callback(exchange, mode)
        # A new thread starts on device 0, where it must not create a context.
        exits.enter_context(runtime(device).device(device))
        yield


def transfer(destination: torch.Tensor, source: torch.Tensor, *, non_blocking: bool) -> None:
    """The one copy between the host and a device, on the thread's current stream."""
    if source.is_conj() or source.is_neg():
        # copy_ would do this on the host, before a copy that does not block has arrived.
        source = source.resolve_conj().resolve_neg()
    destination.copy_(source, non_blocking=non_blocking)


def host_memory(size: int, device: torch.device) -> torch.Tensor:
    """Bytes on a page's boundary, touched, and pinned if the device has streams."""
    size = -(-max(size, 1) // mmap.PAGESIZE) * mmap.PAGESIZE
    if size > os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE:
        raise LimitError(f"a snapshot of {size:,} bytes does not fit in this host's memory")
    # A tensor made in inference mode could not be written by a later call outside it.
    with torch.inference_mode(False):
        if runtime(device) is not None and device.type != "cuda":
            block = _pinned_by_pytorch(size + mmap.PAGESIZE)
            return block[-block.data_ptr() % mmap.PAGESIZE :][:size]
        # PyTorch's own pinned memory comes in powers of two. This mapping is a shared one, so that
        # forking a data loader neither copies it nor moves it from under the device.
        mapping = mmap.mmap(-1, size)
        memory = torch.frombuffer(mapping, dtype=torch.uint8)
    memory[:: mmap.PAGESIZE].zero_()
    if device.type == "cuda":
        _register(memory, device)
        unpin = weakref.finalize(
            memory, _unregister, mapping, memory.data_ptr(), device, os.getpid()
        )
        unpin.atexit = False
    return memory


def _pinned_by_pytorch(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


def _register(memory: torch.Tensor, device: torch.device) -> None:
    cudart = runtime(device).cudart()
    with on_own_thread(device):
        code = cudart.cudaHostRegister(memory.data_ptr(), len(memory), _REGISTER_PORTABLE)
        if int(code) != 0:
            # The runtime keeps the error for the next kernel's check, which must not be the user's.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=device)
            raise LimitError(
                f"cannot pin {len(memory):,} bytes of host memory for {device}: "
                + cudart.cudaGetErrorString(code)
            )


def _unregister(_mapping: mmap.mmap, address: int, device: torch.device, process: int) -> None:
    """Holding the mapping keeps it in place until the driver has let go of it."""
    if os.getpid() == process:
        with on_own_thread(device):
            runtime(device).cudart().cudaHostUnregister(address)
