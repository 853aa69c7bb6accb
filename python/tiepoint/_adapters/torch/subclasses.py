"""Tensor subclasses that are made of plain tensors, through PyTorch's own flattening protocol.

A sharded one is stored whole where that is exact: torchao's optimizer state, cut between blocks.
Any other is stored shard by shard, under names that say where, so only its own layout loads it.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from tiepoint._adapters.torch import dtensor, tensors as torch_tensors
from tiepoint._errors import LayoutError
from tiepoint._shard import Shape, Shard

# Of torchao's state: the first two have a fixed share for each block of consecutive elements.
_CODES, _SCALE, _TABLE = "codes", "scale", "qmap"
# Stands for the local shape in what __tensor_flatten__ gives beside the tensors.
_OWN_SHAPE = "its local shape"


def is_composite(tensor: Any) -> bool:
    local = torch_tensors.local_of(tensor)
    return (
        type(local) not in torch_tensors.PLAIN_TYPES
        and hasattr(local, "__tensor_flatten__")
        and not local.is_nested
        and torch_tensors.wrapped_value(local) is None
    )


def _flattened(local: Any) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for attribute in local.__tensor_flatten__()[0]:
        inner = getattr(local, attribute)
        parts = _flattened(inner) if is_composite(inner) else {"": inner}
        result |= {f"{attribute}.{name}".rstrip("."): part for name, part in parts.items()}
    return result


class _Place:
    """Where this rank's part of a tensor lies.

    Attributes:
        suffix: Ends the names of its inner tensors if they are stored shard by shard.
        flat: Its elements in row-major order, if they are consecutive.
    """

    def __init__(self, tensor: Any) -> None:
        self.shape, self.local_shape = (
            tuple(tensor.shape),
            tuple(torch_tensors.local_of(tensor).shape),
        )
        self.is_whole = self.shape == self.local_shape
        self.flat: range | None = None
        self.suffix = ""
        if self.is_whole:
            return
        stand_in = torch.empty(self.local_shape, device="meta")
        pieces = dtensor.pieces_of(tensor._spec, self.shape, stand_in, "a quantized tensor")
        self.suffix = "@" + "+".join(f"{list(p.offset)}{list(p.size)}" for p in pieces)
        if len(pieces) == 1 and self.local_shape[1:] == self.shape[1:]:
            start = pieces[0].offset[0] * math.prod(self.shape[1:])
            self.flat = range(start, start + math.prod(self.local_shape))

    def is_between_blocks(self, names: Any, block: float) -> bool:
        return (
            self.flat is not None
            and {_CODES, _SCALE} <= set(names) <= {_CODES, _SCALE, _TABLE}
            and self.flat.start % block == len(self.flat) % block == 0
        )

    def share(self, name: str, inner: torch.Tensor) -> Any:
        """An inner tensor as a piece of what it would be without sharding."""
        if name == _TABLE:
            return inner
        assert self.flat is not None
        length, start = (
            n * inner.numel() // len(self.flat) for n in (math.prod(self.shape), self.flat.start)
        )
        shape = self.shape if tuple(inner.shape) == self.local_shape else (length,)
        return Shard.flat(inner.view(-1), shape, start)


def inner_tensors(tensor: Any) -> dict[str, Any] | None:
    """The tensors or Shards to store for it, by name. None if it is an ordinary tensor."""
    if type(tensor) in torch_tensors.PLAIN_TYPES or not is_composite(tensor):
        return None
    inner, place = _flattened(torch_tensors.local_of(tensor)), _Place(tensor)
    scales = inner[_SCALE].numel() if _SCALE in inner else 0
    if scales and place.is_between_blocks(inner, math.prod(place.local_shape) / scales):
        return {name: place.share(name, value) for name, value in inner.items()}
    return {name + place.suffix: value for name, value in inner.items()}


def recipe_of(tensor: Any) -> list[Any]:
    """The plain values from which `rebuilt` makes such a tensor again."""
    local = torch_tensors.local_of(tensor)
    context = local.__tensor_flatten__()[1]
    if isinstance(context, list):
        context = [_OWN_SHAPE if isinstance(v, tuple) and v == local.shape else v for v in context]
    return [type(local).__module__, type(local).__qualname__, context]


def rebuilt(
    recipe: list[Any],
    stored: Mapping[str, Shape],
    parameter: Any,
    allocate: Callable[[str, Shape], torch.Tensor],
    label: str,
) -> Any:
    """An unfilled tensor in the parameter's sharding, for inner ones stored with these shapes."""
    module, name, context = recipe
    # A checkpoint must not be able to make a program import anything.
    kind = getattr(sys.modules.get(module), name, None)
    if not (isinstance(kind, type) and issubclass(kind, torch.Tensor)):
        raise LayoutError(f"{label} is a {module}.{name}; import that module before loading")
    place, count = _Place(parameter), parameter.numel()
    shapes = {
        key: shape for key, shape in stored.items() if key.partition("@")[2] == place.suffix[1:]
    }
    if (
        not shapes
        and _SCALE in stored
        and place.is_between_blocks(stored, count / math.prod(stored[_SCALE]))
    ):
        share = math.prod(place.local_shape)
        shapes = {key: (math.prod(shape) * share // count,) for key, shape in stored.items()}
        shapes |= {key: stored[key] for key in stored if key == _TABLE}
        if stored[_CODES] == place.shape:
            shapes[_CODES] = place.local_shape
    if not shapes:
        raise LayoutError(
            f"{label} is a {name}, whose blocks cannot be cut as its parameter now is; resume with "
            "the sharding that saved it, or without the optimizer"
        )
    inner = {key.partition("@")[0]: allocate(key, shape) for key, shape in shapes.items()}
    size = torch.Size(place.local_shape)
    if isinstance(context, list):
        context = [size if value == _OWN_SHAPE else value for value in context]
    strides = torch.empty(size, device="meta").stride()
    local = kind.__tensor_unflatten__(inner, context, size, strides)  # type: ignore[attr-defined]
    return dtensor.like(parameter, local) if torch_tensors.is_dtensor(parameter) else local
