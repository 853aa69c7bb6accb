"""Tensors without values, whose operators are the moves of _names/traced.py."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch.utils import _pytree as pytree

from tiepoint._adapters.torch.tensors import dtype_name, dtype_named
from tiepoint._core.assembly import Kind
from tiepoint._names.traced import NotAMoveError, Traced


def trace(function: Callable[[Any], Any], kinds: Mapping[str, Kind]) -> Any:
    """As Framework.trace."""
    made = function({name: StandIn.of(name, kind) for name, kind in kinds.items()})
    if not isinstance(made, Mapping):
        return made
    return {name: one.traced if isinstance(one, StandIn) else one for name, one in made.items()}


class StandIn(torch.Tensor):
    traced: Traced

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, traced: Traced, dtype: torch.dtype) -> StandIn:
        # Not on the meta device, or an index that is made beside it would have no values.
        device = torch.device("cpu")
        tensor = torch.Tensor._make_wrapper_subclass(cls, traced.shape, dtype=dtype, device=device)
        tensor.traced = traced
        return tensor

    @classmethod
    def of(cls, name: str, kind: Kind) -> StandIn:
        return cls(Traced.of(name, kind[1]), dtype_named(kind[0]))

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _: Any, given: Any = (), named: Any = None) -> Any:
        named, name = named or {}, operator.overloadpacket.__name__
        first, *others = (one for one in pytree.tree_leaves((given, named)) if type(one) is cls)
        move = None if "out" in named else _MOVES.get(name)
        if move is None:
            # In inference mode, operators such as reshape arrive before they are broken down.
            if (made := operator.decompose(*given, **named)) is NotImplemented:
                raise NotAMoveError(name, first.traced)
            return made
        bare, options = pytree.tree_map_only(cls, lambda one: one.traced, (given, named))
        # An operator's other tensors must be stand-ins too, unless they are positions.
        moved = bare[0] if isinstance(bare[0], (list, tuple)) else bare[:1]
        is_move = all(isinstance(one, Traced) for one in moved) and len(moved) == 1 + len(others)
        if not is_move or (made := move(*bare, **options)) is None:
            raise NotAMoveError(f"{name} with other values", first.traced)
        for dtype in (*(other.dtype for other in others), named.get("dtype"), given[-1]):
            if isinstance(dtype, torch.dtype) and dtype != first.dtype:
                raise NotAMoveError(f"a cast to {dtype_name(dtype)}", first.traced)
        if isinstance(made, list):
            return [cls(part, first.dtype) for part in made]
        return cls(made, first.dtype)

    def numpy(self, *_: Any, **__: Any) -> NoReturn:
        raise NotAMoveError("NumPy", self.traced)

    def tolist(self) -> NoReturn:
        raise NotAMoveError("tolist", self.traced)

    def __setattr__(self, name: str, value: Any) -> None:
        # This is no operator, and would leave `traced` as it was.
        if name == "data":
            raise NotAMoveError("an assignment to .data", self.traced)
        super().__setattr__(name, value)

    def data_ptr(self) -> int:
        """Some functions copy a tensor that is not aligned."""
        return 0

    def __deepcopy__(self, memo: Any) -> StandIn:
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a stand-in of {self.dtype} {list(self.shape)}>"


def _same(tensor: Traced, *_: Any, **__: Any) -> Traced:
    return tensor


def _view(tensor: Traced, size: Sequence[int] | torch.dtype) -> Traced:
    return tensor if isinstance(size, torch.dtype) else tensor.reshape(size)


def _expand(tensor: Traced, size: Sequence[int], **_: Any) -> Traced:
    padded = (1,) * (len(size) - len(tensor.shape)) + tensor.shape
    shape = [own if new == -1 else new for own, new in zip(padded, size, strict=True)]
    if math.prod(shape) != math.prod(padded):
        raise NotAMoveError("expand", tensor)
    return tensor.reshape(shape)


def _squeeze(tensor: Traced, dim: int | Sequence[int] | None = None) -> Traced:
    axes = range(len(tensor.shape))
    chosen = axes if dim is None else [dim] if isinstance(dim, int) else dim
    ones = {axes[at] for at in chosen if axes and tensor.shape[at] == 1}
    return tensor.reshape([tensor.shape[at] for at in axes if at not in ones])


def _transpose(tensor: Traced, dim0: int = 0, dim1: int = -1) -> Traced:
    if order := list(range(len(tensor.shape))):
        order[dim0], order[dim1] = order[dim1], order[dim0]
    return tensor.permute(order)


def _slice(
    tensor: Traced, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Traced:
    return tensor.slice(dim, start, end, step)


def _split(tensor: Traced, size: int, dim: int = 0) -> list[Traced]:
    return [tensor.slice(dim, at, at + size) for at in range(0, tensor.shape[dim] or 1, size)]


def _index_select(tensor: Traced, dim: int, positions: torch.Tensor) -> Traced:
    return tensor.take(dim, positions.flatten().tolist())


def _index(tensor: Traced, indices: Sequence[torch.Tensor | None]) -> Traced | None:
    """Takes positions or a mask on one axis."""
    *before, index = indices
    if index is None or any(one is not None for one in before):
        return None
    dim, shape = len(before), tensor.shape
    if index.dtype in (torch.bool, torch.uint8):
        if index.shape != shape[dim : dim + 1]:
            return None
        index = index.nonzero().flatten()
    taken = _index_select(tensor, dim, index)
    return taken.reshape((*shape[:dim], *index.shape, *shape[dim + 1 :]))


_MOVES: dict[str, Callable[..., Traced | list[Traced] | None]] = {
    **dict.fromkeys(["alias", "clone", "detach", "_to_copy"], _same),
    **dict.fromkeys(["view", "_unsafe_view"], _view),
    **dict.fromkeys(["t", "transpose"], _transpose),
    "cat": lambda tensors, dim=0: Traced.cat(tensors, dim),
    "expand": _expand,
    "flip": Traced.flip,
    "index": _index,
    "index_select": _index_select,
    "permute": Traced.permute,
    "select": Traced.select,
    "slice": _slice,
    "split": _split,
    "split_with_sizes": lambda tensor, sizes, dim=0: tensor.split(sizes, dim),
    "squeeze": _squeeze,
    "stack": lambda tensors, dim=0: Traced.stack(tensors, dim),
    "unbind": lambda tensor, dim=0: tensor.unbind(dim),
    "unsqueeze": Traced.unsqueeze,
}
