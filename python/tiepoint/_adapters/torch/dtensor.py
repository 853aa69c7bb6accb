"""Where a DTensor's local tensor lies in the whole.

PyTorch's own helper gives one offset, which is wrong for a strided shard: that may be several
separate boxes.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from tiepoint._core.layout import Piece
from tiepoint._errors import LayoutError
from tiepoint._shard import Shape

# Stretches of one axis, in the order in which the local tensor holds them.
Runs = list[range]
# A mesh axis that cuts a tensor axis: its length, this rank's place on it, and its split factor.
Cut = tuple[int, int, int]

_PLACES: dict[int, tuple[Shape, Shape | None]] = {}


def pieces_of(spec: Any, shape: Shape, local: torch.Tensor, label: str) -> list[Piece]:
    mesh_shape, coordinate = _place_in(spec.mesh)
    if coordinate is None:
        return []
    try:
        order = getattr(spec, "shard_order", None)
        arguments = shape, spec.placements, order, mesh_shape, coordinate
        local_shape, boxes = _boxes(*arguments, _is_cut_last_by_fsdp(spec))
    except LayoutError as error:
        raise LayoutError(f"{label} {error}") from None
    if not boxes and local.numel() == 0:
        return []
    if local.shape != local_shape:
        raise LayoutError(
            f"{label} has the local shape {list(local.shape)}, but its shape {list(shape)} "
            f"and placements {spec.placements} give this rank {list(local_shape)}; correct the "
            "DTensor, or describe the piece with a tiepoint.Shard"
        )
    if len(boxes) == 1:
        return [Piece(local, boxes[0][0], local_shape)]
    local = local.detach()
    return [Piece(local[where], offset, size) for offset, size, where in boxes]


def _place_in(mesh: Any) -> tuple[Shape, Shape | None]:
    """The mesh's shape, and this rank's coordinate. A mesh works them out anew at each call."""
    place = _PLACES.get(id(mesh))
    if place is None:
        coordinate = mesh.get_coordinate()
        place = tuple(mesh.shape), None if coordinate is None else tuple(coordinate)
        _PLACES[id(mesh)] = place
        weakref.finalize(mesh, _PLACES.pop, id(mesh), None)
    return place


def _is_cut_last_by_fsdp(spec: Any) -> bool:
    """FSDP2 over a strided shard, as of a packed gate and up, cuts the local tensor into plain
    chunks. distribute_tensor gives other rows for the very same placements, so only FSDP2's own
    records tell the two apart."""
    if not any(type(placement).__name__ == "_StridedShard" for placement in spec.placements[1:]):
        return False
    from torch.distributed._composable_state import _module_state_mapping

    return any(
        parameter._sharding_spec.placements == spec.placements
        and parameter._sharding_spec.mesh == spec.mesh
        for module in list(_module_state_mapping)
        for parameter in fsdp2_parameters(module)
    )


def fsdp2_parameters(module: Any) -> list[Any]:
    """FSDP2's records of those that it shards for this very module."""
    if not hasattr(module, "_get_fsdp_state"):
        return []
    state = module._get_fsdp_state()
    groups = (
        state._fsdp_param_groups
        if hasattr(state, "_fsdp_param_groups")
        else [state._fsdp_param_group]
    )
    return [parameter for group in groups if group for parameter in group.fsdp_params]


def like(tensor: Any, local: torch.Tensor) -> torch.Tensor:
    """A DTensor around `local`, laid out as `tensor` is. No rank is contacted."""
    return maker_like(tensor)(local)


def maker_like(tensor: Any, **changes: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    """As `like`, without holding on to `tensor`. `changes` are to its TensorMeta."""
    kind, spec = type(tensor), tensor._spec

    def make(local: torch.Tensor) -> torch.Tensor:
        meta = spec.tensor_meta._replace(dtype=local.dtype, **changes)
        result: torch.Tensor = kind(
            local, dataclasses.replace(spec, tensor_meta=meta), requires_grad=False
        )
        return result

    return make


def without_memory(beside: Any, shape: Shape, placements: list[Any]) -> torch.Tensor:
    """A DTensor on the mesh of `beside`, whose local tensor is on the meta device."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    mesh, whole = beside.device_mesh, torch.empty(shape, device="meta")
    local_shape, _ = compute_local_shape_and_global_offset(whole.shape, mesh, placements)
    local = torch.empty(local_shape, device="meta")
    return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())


@functools.lru_cache(maxsize=4096)
def _boxes(
    shape: Shape,
    placements: tuple[Any, ...],
    order: Any,
    mesh_shape: Shape,
    coordinate: Shape,
    by_fsdp: bool,
) -> tuple[Shape, list[tuple[Shape, Shape, tuple[slice, ...]]]]:
    """The local shape, and each box's offset, size and place in the local tensor."""
    mesh_axes = list(range(len(placements)))
    ordered = [axis for entry in order or () for axis in entry.mesh_dims]
    cuts: list[list[Cut]] = [[] for _ in shape]
    for axis in ordered + [axis for axis in mesh_axes if axis not in ordered]:
        placement = placements[axis]
        kind = type(placement).__name__
        if kind in ("Shard", "_StridedShard"):
            factor = int(getattr(placement, "split_factor", 1))
            cuts[placement.dim].append((mesh_shape[axis], coordinate[axis], factor))
        elif placement.is_partial():
            raise LayoutError(
                f"is a DTensor placed as {placement}, whose local values are not reduced yet; "
                "redistribute it to Replicate or Shard first"
            )
        elif not placement.is_replicate():
            raise LayoutError(
                f"has the unknown placement {placement}; describe its pieces with tiepoint.Shard"
            )
    runs = [axis_runs(n, axis_cuts, by_fsdp) for n, axis_cuts in zip(shape, cuts, strict=True)]
    boxes = [
        (
            tuple(run.start for run, _ in box),
            tuple(len(run) for run, _ in box),
            tuple(where for _, where in box),
        )
        for box in itertools.product(*map(_with_local_slices, runs))
    ]
    return tuple(sum(map(len, axis)) for axis in runs), boxes


def axis_runs(length: int, cuts: list[Cut], by_fsdp: bool = False) -> Runs:
    """What a rank holds of one axis."""
    in_order = _as_plain_cuts(cuts)
    if in_order is None and by_fsdp and len(cuts) > 1:
        in_order = [*(_as_plain_cuts(cuts[1:]) or cuts[1:]), (*cuts[0][:2], 1)]
    runs = [range(length)]
    for count, index, factor in in_order or cuts:
        chunks = [_chunk(runs, factor, part) for part in range(factor)]
        runs = [run for chunk in chunks for run in _chunk(chunk, count, index)]
    return runs


def _as_plain_cuts(cuts: list[Cut]) -> list[Cut] | None:
    """The same cuts in the order in which they were made, if the split factors only record that.

    FSDP2 cuts what tensor parallelism has cut already, though its mesh axis comes first. Reading
    its placements from left to right gives other sizes when the axis does not divide evenly.
    """
    plain: list[Cut] = []
    for count, index, factor in reversed(cuts):
        position, made = 0, 1
        while made < factor and position < len(plain):
            made *= plain[position][0]
            position += 1
        if made != factor:
            return None
        plain.insert(position, (count, index, 1))
    return plain


def _chunk(runs: Runs, count: int, index: int) -> Runs:
    """One of the `count` chunks that torch.chunk makes of the runs laid end to end."""
    size = -(-sum(map(len, runs)) // count)
    begin, end = index * size, (index + 1) * size
    result = []
    for run in runs:
        if part := run[max(begin, 0) : max(end, 0)]:
            result.append(part)
        begin, end = begin - len(run), end - len(run)
    return result


def _with_local_slices(runs: Runs) -> list[tuple[range, slice]]:
    result, position = [], 0
    for run in runs:
        if run:
            result.append((run, slice(position, position + len(run))))
            position += len(run)
    return result
