"""A DTensor's placements as plain values: for each, its class's name and its fields."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any

import torch

from tiepoint._adapters.torch import dtensor, tensors as torch_tensors
from tiepoint._errors import LayoutError
from tiepoint._shard import Shape

_FIELDS = {
    "Replicate": (),
    "Shard": ("dim",),
    "_StridedShard": ("dim", "split_factor"),
    "Partial": ("reduce_op",),
    "_NormPartial": ("norm_type",),
}


def words_for(placement: Any) -> list[Any]:
    name = type(placement).__name__
    return [name, {field: getattr(placement, field) for field in _FIELDS.get(name, ())}]


def _placement(name: str, fields: dict[str, Any]) -> Any:
    modules = ("placement_types", "_ops._math_ops")
    found = [vars(sys.modules[f"torch.distributed.tensor.{m}"]).get(name) for m in modules]
    if name not in _FIELDS or not any(found):
        raise LayoutError(f"PyTorch {torch.__version__} has no placement {name!r}")
    return next(filter(None, found))(**fields)


def is_partial(placements: list[Any] | None) -> bool:
    return any("Partial" in name for name, _ in placements or ())


def pattern(anchor: Any, shape: Shape, placements: list[Any]) -> Any:
    """A tensor without memory beside `anchor`. It is replicated where the placements do not fit."""
    if not torch_tensors.is_dtensor(anchor):
        return torch.empty(shape, device="meta")
    if len(placements) != anchor.device_mesh.ndim:
        placements = [["Replicate", {}]] * anchor.device_mesh.ndim
    return dtensor.without_memory(anchor, shape, [_placement(*words) for words in placements])


def are_known(placements: list[Any]) -> bool:
    return all(name in _FIELDS for name, _ in placements)


def reduced(
    placements: list[Any], mesh_shape: list[int], local_of: Callable[[int], torch.Tensor]
) -> torch.Tensor | None:
    """The value of a partial DTensor, from that of each rank of its mesh. None if it is sharded
    too, or reduced in several ways."""
    partial = [words for words in placements if words[0] != "Replicate"]
    if any("Partial" not in words[0] or words != partial[0] for words in partial):
        return None
    stacked = torch.stack([local_of(rank) for rank in range(math.prod(mesh_shape))])
    own = tuple(0 if name == "Replicate" else slice(None) for name, _ in placements)
    terms = torch.unflatten(stacked, 0, mesh_shape)[own].flatten(0, len(partial) - 1)
    fields = partial[0][1]
    if "norm_type" in fields:
        norm: torch.Tensor = torch.linalg.vector_norm(terms, float(fields["norm_type"]), 0)
        return norm
    ways = {"sum": torch.sum, "avg": torch.mean, "max": torch.amax, "min": torch.amin}
    way: Any = ways.get(fields["reduce_op"])
    return None if way is None else torch.as_tensor(way(terms, 0), dtype=terms.dtype)
