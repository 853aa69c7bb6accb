"""PyTorch's tensors: dense ones, DTensors and ShardedTensors."""

from __future__ import annotations

import functools
import sys
from collections.abc import Hashable
from typing import Any

import torch

from tiepoint._adapters.torch import dtensor
from tiepoint._core.layout import Layout, Piece
from tiepoint._errors import LayoutError
from tiepoint._shard import Shape

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_SPARSE_LAYOUTS = {torch.sparse_coo: "coo", torch.sparse_csr: "csr", torch.sparse_csc: "csc"}
_DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.")
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}


def dtype_name(dtype: torch.dtype) -> str:
    return _DTYPE_NAMES[dtype]


@functools.cache
def dtype_named(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise LayoutError(f"PyTorch {torch.__version__} has no dtype {name}; use a newer release")
    return dtype


def _is_instance(tensor: torch.Tensor, module_name: str, class_name: str) -> bool:
    # These modules are slow to import, and whoever has such a tensor has imported them.
    module = sys.modules.get(module_name)
    return module is not None and isinstance(tensor, getattr(module, class_name))


def is_dtensor(tensor: torch.Tensor) -> bool:
    return _is_dtensor_class(tensor.__class__)


@functools.lru_cache(maxsize=256)
def _is_dtensor_class(kind: type) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and issubclass(kind, module.DTensor)


def _is_sharded_tensor(tensor: torch.Tensor) -> bool:
    return _is_instance(tensor, "torch.distributed._shard.sharded_tensor", "ShardedTensorBase")


def is_sharded(tensor: torch.Tensor) -> bool:
    return type(tensor) not in PLAIN_TYPES and (is_dtensor(tensor) or _is_sharded_tensor(tensor))


def is_ordinary(tensor: Any) -> bool:
    """Whether it is a dense tensor or DTensor that has memory of its own."""
    local = local_of(tensor)
    return (
        type(local) in PLAIN_TYPES
        and local.layout is torch.strided
        and (local.is_cpu or local.is_cuda)
        and not local.is_nested
    )


def local_of(tensor: Any) -> Any:
    """What this rank holds of a DTensor. Any other tensor is itself."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def is_meta(tensor: Any) -> bool:
    if type(tensor) in PLAIN_TYPES:
        return bool(tensor.is_meta)
    if is_dtensor(tensor):
        return bool(tensor._local_tensor.is_meta)
    return not _is_sharded_tensor(tensor) and tensor.is_meta


def layout_of(tensor: Any, label: str) -> Layout:
    if type(tensor) not in PLAIN_TYPES:
        if is_dtensor(tensor):
            local = _dense(tensor._local_tensor, label)
            shape = tuple(tensor.shape)
            pieces = dtensor.pieces_of(tensor._spec, shape, local, label)
            return Layout(_DTYPE_NAMES[tensor.dtype], shape, pieces)
        if _is_sharded_tensor(tensor):
            pieces = [
                Piece(
                    _dense(shard.tensor, label),
                    tuple(shard.metadata.shard_offsets),
                    tuple(shard.tensor.shape),
                )
                for shard in tensor.local_shards()
            ]
            return Layout(_DTYPE_NAMES[tensor.dtype], tuple(tensor.size()), pieces)
    local = _dense(tensor, label)
    shape = tuple(local.shape)
    return Layout(_DTYPE_NAMES[local.dtype], shape, [Piece(local, (0,) * len(shape), shape)])


def wrapped_value(tensor: Any) -> torch.Tensor | None:
    """The one inner tensor that holds a subclass's whole value, as in torchao's float8 training."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return None
    # That scale is worked out again after every step.
    names = [name for name in tensor.__tensor_flatten__()[0] if name != "_precomputed_scale"]
    inner: torch.Tensor | None = getattr(tensor, names[0]) if len(names) == 1 else None
    is_alike = inner is not None and (inner.dtype, inner.shape) == (tensor.dtype, tensor.shape)
    return inner if is_alike else None


def _dense(tensor: Any, label: str) -> torch.Tensor:
    """`tensor`, if its memory holds its value."""
    if type(tensor) not in PLAIN_TYPES:
        if _is_instance(
            tensor, "torch.distributed._functional_collectives", "AsyncCollectiveTensor"
        ):
            return _dense(tensor.wait(), label)
        if torch.nn.parameter.is_lazy(tensor):
            raise LayoutError(f"{label} is not initialised yet; run the model once first")
        if (value := wrapped_value(tensor)) is not None:
            return _dense(value, label)
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise LayoutError(
                f"{label} is a {type(tensor).__name__}, whose value is not its memory; give the "
                "plain tensors that it is made of"
            )
    attributes = tensor.__dict__
    if attributes:
        if "ds_id" in attributes:
            raise LayoutError(
                f"{label} is a placeholder for a ZeRO-3 parameter; give its DeepSpeed engine as "
                "the model"
            )
        if attributes.get("_fsdp_flattened"):
            raise LayoutError(f"{label} is a piece of an FSDP unit; give the FSDP module itself")
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise LayoutError(
            f"{label} is a sparse, nested or quantized tensor; give the dense tensors that it is "
            "made of"
        )
    result: torch.Tensor = tensor
    return result


def locate(tensor: torch.Tensor, label: str, for_writing: bool) -> tuple[int, Shape] | None:
    """The address and the strides, none if packed; or None if C++ cannot use the memory."""
    if tensor.is_meta:
        raise LayoutError(
            f"{label} is on the meta device, so it has no memory; materialise it or leave it out"
        )
    count = tensor.numel()
    if count == 0:
        return 0, ()
    strides: Shape = ()
    if not tensor.is_contiguous():
        strides = tensor.stride()
        axes = list(zip(tensor.shape, strides, strict=True))
        if for_writing and any(length > 1 and stride == 0 for length, stride in axes):
            raise LayoutError(f"{label} is an expanded view; load into a clone of it")
        count = 1 + sum((length - 1) * stride for length, stride in axes)
    # A lazy device has no storage.
    if not (tensor.is_cpu or tensor.is_cuda):
        return None
    # FSDP and others shrink a storage to free it, while tensors still refer to it.
    if tensor.untyped_storage().nbytes() < (tensor.storage_offset() + count) * tensor.itemsize:
        raise LayoutError(f"the memory of {label} has been freed; give the tensor that owns it")
    if tensor.is_cuda or tensor.is_conj() or tensor.is_neg() or 0 in strides:
        return None
    return tensor.data_ptr(), strides


def is_sparse(tensor: Any) -> bool:
    return type(tensor) in PLAIN_TYPES and tensor.layout in _SPARSE_LAYOUTS


def sparse_parts(tensor: Any) -> list[Any]:
    listed = tensor.detach().to_sparse_coo()
    layout = _SPARSE_LAYOUTS[tensor.layout]
    return [layout, list(tensor.shape), listed.is_coalesced(), listed._indices(), listed._values()]


def from_sparse_parts(
    layout: str, shape: Shape, is_coalesced: bool, indices: Any, values: Any
) -> torch.Tensor:
    listed = torch.sparse_coo_tensor(
        indices, values, shape, is_coalesced=is_coalesced, check_invariants=True
    )
    kinds = {name: kind for kind, name in _SPARSE_LAYOUTS.items()}
    return listed if layout == "coo" else listed.to_sparse(layout=kinds[layout])


def odd_strides(tensor: torch.Tensor) -> list[int] | None:
    """Those of a tensor that is not contiguous. Kernels may round otherwise for other strides."""
    if tensor.is_contiguous():
        return None
    axes = sorted((step, n) for step, n in zip(tensor.stride(), tensor.shape, strict=True) if n > 1)
    reach = 1
    for step, length in axes:
        if step < reach:  # Elements share memory, so nothing can be loaded into such a tensor.
            return None
        reach += step * (length - 1)
    return list(tensor.stride())


def view_of(tensor: Any) -> Hashable:
    """Equal for a tensor and what detach() makes of it, while both are alive."""
    local, spec = tensor, None
    if type(tensor) not in PLAIN_TYPES and is_dtensor(tensor):
        local, spec = tensor._local_tensor, tensor._spec
    if type(local) not in PLAIN_TYPES or local.layout is not torch.strided or local.is_nested:
        return id(tensor)
    # A lazy device has no storage to compare.
    if torch._is_functional_tensor(local):
        return id(tensor)
    # Meta and empty tensors have no address.
    place = local.data_ptr() if local.numel() and not local.is_meta else 0
    place = place or (local.untyped_storage()._cdata, local.storage_offset())
    view = local.shape, local.stride(), local.dtype, local.is_conj(), local.is_neg()
    return local.device, place, view, spec


def view_identity(tensor: Any) -> Hashable:
    """As view_of, but one empty placeholder may stand for the pieces of many tensors."""
    is_empty = is_dtensor(tensor) and tensor._local_tensor.numel() == 0
    return id(tensor) if is_empty else view_of(tensor)


def allocate(dtype: str, shape: Shape) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype_named(dtype), device="cpu")


def device_of(tensor: Any) -> torch.device:
    """Where a tensor that is on the meta device belongs, or where any other is."""
    if is_meta(tensor) and is_dtensor(tensor):
        return torch.device(tensor.device_mesh.device_type)
    device: torch.device = torch.device("cpu") if is_meta(tensor) else tensor.device
    return device


def allocate_like(
    tensor: Any, dtype: str | None = None, device: torch.device | None = None
) -> torch.Tensor:
    """A new tensor with the sharding and the strides of a dense tensor or a DTensor."""
    local = tensor._local_tensor if is_dtensor(tensor) else tensor
    new = torch.empty_like(
        local.detach(),
        dtype=local.dtype if dtype is None else dtype_named(dtype),
        device=device or device_of(tensor),
    )
    return new if local is tensor else dtensor.like(tensor, new)


def install(placeholder: Any, value: torch.Tensor) -> None:
    """Gives a meta tensor its value. It stays the object that modules and optimizers hold."""
    value = value.detach()
    if isinstance(placeholder, torch.nn.Parameter):
        value = torch.nn.Parameter(value, requires_grad=placeholder.requires_grad)
    value.__dict__.update(placeholder.__dict__)
    value.__class__ = placeholder.__class__
    torch.utils.swap_tensors(placeholder, value)  # type: ignore[no-untyped-call]


def assign(destination: torch.Tensor, value: torch.Tensor) -> None:
    with torch.inference_mode(destination.is_inference()), torch.no_grad():
        destination.copy_(value)


def moved_beside(value: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return value.to(other.device)


def to_bytes(tensor: torch.Tensor) -> bytes:
    packed = tensor.detach().cpu().resolve_conj().resolve_neg()
    flat = packed.clone(memory_format=torch.contiguous_format).view(-1)
    return flat.view(torch.uint8).numpy().tobytes()


def from_bytes(data: bytes, dtype: str, shape: Shape) -> torch.Tensor:
    if not data:
        return allocate(dtype, shape)
    return torch.frombuffer(bytearray(data), dtype=dtype_named(dtype)).view(shape).clone()
