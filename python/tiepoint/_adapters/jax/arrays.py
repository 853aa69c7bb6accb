"""JAX's arrays, as frameworks.Tensors. They cannot be filled, so a load fills NumPy arrays."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from tiepoint._core import layout as _layout
from tiepoint._core.frameworks import Opened
from tiepoint._core.layout import Layout, Piece
from tiepoint._core.memory import ConvertedArray, FetchedArray, IndirectMemory
from tiepoint._errors import LayoutError
from tiepoint._shard import Shape, Shard

# What safetensors lacks is stored as a wider type that holds each of its values.
_WIDER = {
    **dict.fromkeys(["int2", "int4"], "int8"),
    **dict.fromkeys(["uint2", "uint4"], "uint8"),
    **dict.fromkeys(["float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz"], "bfloat16"),
    "float4_e2m1fn": "float8_e4m3fn",
}
# On a CPU, JAX adopts memory that is aligned so, and copies any other.
_ALIGNMENT = 64


def is_array(value: Any) -> bool:
    """Also for an array's description, and for typed keys."""
    return isinstance(value, (jax.Array, jax.ShapeDtypeStruct))


def is_key(value: Any) -> bool:
    return is_array(value) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def stored_dtype(dtype: Any) -> str:
    return _WIDER.get(dtype.name) or str(dtype.name)


def layout_of(array: Any, label: str) -> Layout:
    if isinstance(array, jax.core.Tracer):
        raise LayoutError(f"{label} is being traced; save outside of jit")
    if array.is_deleted():
        raise LayoutError(
            f"{label} has been deleted, as by a step that it was donated to; give what that step "
            "returned"
        )
    # The replicas on this process's devices count as one.
    shards = {_box(shard.index, array.shape): shard for shard in array.addressable_shards}
    pieces = [Piece(shard.data, *box) for box, shard in shards.items()]
    return Layout(stored_dtype(array.dtype), array.shape, pieces)


def _box(index: tuple[slice, ...], shape: Shape) -> tuple[Shape, Shape]:
    ranges = [range(length)[where] for where, length in zip(index, shape, strict=True)]
    return tuple(one.start for one in ranges), tuple(map(len, ranges))


def is_sharded(array: Any) -> bool:
    return not array.sharding.is_fully_replicated


def view_identity(array: Any) -> Hashable:
    return id(array)


def locate(piece: Any, label: str, for_writing: bool) -> tuple[int, Shape] | None:
    if for_writing:
        raise LayoutError(f"{label} is a JAX array, which cannot be filled; give it in a tree")
    if not _is_on_cpu(piece) or piece.dtype.name in _WIDER:
        return None
    # This waits for the value. The view is not kept, as it would turn donation off.
    view = np.asarray(piece)
    is_own_memory = view.flags.c_contiguous and view.ctypes.data == piece.unsafe_buffer_pointer()
    return (view.ctypes.data, ()) if is_own_memory else None


def _is_on_cpu(piece: Any) -> bool:
    return all(device.platform == "cpu" for device in piece.devices())


def reach(piece: Any, dtype: str, label: str) -> IndirectMemory:
    if _is_on_cpu(piece):
        return ConvertedArray(np.asarray(piece), dtype, label)
    piece.copy_to_host_async()
    return FetchedArray(functools.partial(np.asarray, piece), dtype, label)


def allocate(dtype: str, shape: Shape) -> Any:
    kind = _layout.numpy_dtype(dtype, "a tensor")
    size = math.prod(shape) * kind.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(kind).reshape(shape)


def to_bytes(piece: Any) -> bytes:
    return np.asarray(piece).astype(stored_dtype(piece.dtype), copy=False).tobytes()


def from_bytes(data: bytes, dtype: str, shape: Shape) -> Any:
    return np.frombuffer(data, _layout.numpy_dtype(dtype, "a tensor")).reshape(shape).copy()


def assign(destination: Any, value: Any) -> None:
    destination[...] = value


def moved_beside(value: Any, other: Any) -> Any:
    return value


def sharding_of(like: Any) -> Any:
    """None for an array that is free to move to the devices of those that it is used with."""
    if not getattr(like, "committed", True):
        return None
    sharding = like.sharding
    # eval_shape describes the mesh that is set, without its devices.
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        mesh = jax.sharding.get_mesh()
        if mesh.empty and any(sharding.spec):
            raise LayoutError(f"{sharding} has no devices; load under jax.set_mesh")
        return None if mesh.empty else sharding.update(mesh=mesh)
    return sharding


def twin_of(like: Any, label: str) -> Opened:
    """Unfilled memory for this process's part of such an array."""
    shape, sharding = tuple(like.shape), sharding_of(like)
    dtype = stored_dtype(like.dtype)

    def narrowed(host: Any) -> Any:
        if not isinstance(host, np.ndarray):
            if type(host) is float and not jax.dtypes.issubdtype(like.dtype, np.inexact):
                raise LayoutError(f"{label} is {like.dtype} here, but {host} in the checkpoint")
            return np.asarray(host, like.dtype)
        if like.dtype.name not in _WIDER:
            return host
        if (narrow := host.astype(like.dtype)).astype(dtype).tobytes() != host.tobytes():
            raise LayoutError(f"the checkpoint has values for {label} that {like.dtype} lacks")
        return narrow

    if sharding is None or sharding.is_fully_replicated:

        def replicated(host: Any) -> Any:
            if sharding is None:
                return jax.device_put(narrowed(host))
            return jax.make_array_from_callback(np.shape(host), sharding, lambda _: narrowed(host))

        return Opened(allocate(dtype, shape), replicated)

    indices = sharding.addressable_devices_indices_map(shape)
    boxes = {device: _box(index, shape) for device, index in indices.items()}
    hosts = {box: allocate(dtype, box[1]) for box in dict.fromkeys(boxes.values())}

    def sharded(_: Any) -> Any:
        by_box = {box: narrowed(host) for box, host in hosts.items()}
        return jax.make_array_from_callback(
            shape, sharding, lambda index: by_box[_box(index, shape)], like.dtype
        )

    shards = [Shard(host, shape, box[0]) for box, host in hosts.items()]
    return Opened(shards or _layout.Described(Layout(dtype, shape, [])), sharded)
