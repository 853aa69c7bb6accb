"""Stand-ins for tensors that note where each element comes from, and hold no values."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from tiepoint._core.assembly import Assembly, Axis, Block
from tiepoint._shard import Shape

_Item = TypeVar("_Item")


class NotAMoveError(AttributeError):
    """A rule has done more to these tensors than move their elements."""

    def __init__(self, operation: str, tensor: Assembly) -> None:
        super().__init__(f"its rule uses {operation}")
        self.sources = tensor.sources()


def _replaced(items: Sequence[_Item], index: int, *new: _Item) -> tuple[_Item, ...]:
    return (*items[:index], *new, *items[index + 1 :])


def _strides(shape: Shape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _moved(block: Block, axis: int, distance: int) -> Block:
    return block._replace(offset=_replaced(block.offset, axis, block.offset[axis] + distance))


def _narrowed(block: Block, index: int, begin: int, end: int) -> Block:
    """The block with only the positions [begin, end) of one of its axes."""
    axis = block.axes[index]
    start = block.source_offset[axis.source_axis] + begin * axis.source_step
    shorter = [axis._replace(length=end - begin)] if end - begin > 1 else []
    return _moved(block, axis.axis, begin * axis.step)._replace(
        source_offset=_replaced(block.source_offset, axis.source_axis, start),
        axes=_replaced(block.axes, index, *shorter),
    )


def _within(block: Block, dim: int, begin: int, end: int) -> Iterator[Block]:
    """What the block has in the range [begin, end) of the tensor's axis `dim`."""
    along = [(axis.step, index) for index, axis in enumerate(block.axes) if axis.axis == dim]
    first = block.offset[dim]
    span = sum(step * (block.axes[index].length - 1) for step, index in along)
    if begin <= first and first + span < end:
        yield block
    elif begin <= first + span and first < end:
        step, index = max(along)
        length = block.axes[index].length
        inner = span - step * (length - 1)
        # The positions from `low` to `high` lie wholly within, and the one on either side in part.
        low = max(-((first - begin) // step), 0)
        high = min(max(-((first + inner - end) // step), low), length)
        for start, stop in ((low - 1, low), (low, high), (high, high + 1)):
            if 0 <= start < stop <= length:
                yield from _within(_narrowed(block, index, start, stop), dim, begin, end)


def _reshaped(block: Block, old: Shape, new: Shape) -> Block | None:
    """None if the block is not regular in the new shape."""
    old_strides, strides = _strides(old), _strides(new)
    start = sum(at * stride for at, stride in zip(block.offset, old_strides, strict=True))
    offset = tuple(start // stride % length for stride, length in zip(strides, new, strict=True))
    last, axes = list(offset), []
    for length, old_axis, step, source_axis, source_step in block.axes:
        flat, left, source_stride = step * old_strides[old_axis], length, source_step
        while left > 1:
            dim = next(a for a, stride in enumerate(strides) if stride <= flat and new[a] > 1)
            new_step, rest = divmod(flat, strides[dim])
            taken = min(left, -(-new[dim] // new_step))
            if rest or left % taken or (taken < left and taken * new_step != new[dim]):
                return None
            axes.append(Axis(taken, dim, new_step, source_axis, source_stride))
            last[dim] += (taken - 1) * new_step
            flat, left, source_stride = flat * taken, left // taken, source_stride * taken
    if any(at >= length for at, length in zip(last, new, strict=True)):
        return None
    return block._replace(offset=offset, axes=tuple(axes))


class Traced(Assembly):
    """It has those of a tensor's methods that only move elements."""

    @classmethod
    def of(cls, name: str, shape: Shape) -> Traced:
        return cls(shape, [Block.whole(name, shape)])

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, given: Any = (), named: Any = None) -> Any:
        if method := getattr(cls, function.__name__, None):
            return method(*given, **(named or {}))
        items = [x for one in given for x in (one if isinstance(one, (list, tuple)) else [one])]
        raise NotAMoveError(function.__name__, next(x for x in items if isinstance(x, Traced)))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise NotAMoveError(name, self)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return math.prod(self.shape)

    def contiguous(self) -> Traced:
        return self

    def data_ptr(self) -> int:
        """Some rules copy a tensor that is not aligned."""
        return 0

    @staticmethod
    def cat(parts: Sequence[Traced], dim: int = 0) -> Traced:
        shape, length, blocks = parts[0].shape, 0, []
        dim %= len(shape)
        for part in parts:
            if _replaced(part.shape, dim) != _replaced(shape, dim):
                raise ValueError(f"the shapes {shape} and {part.shape} do not fit together")
            blocks += [_moved(block, dim, length) for block in part.blocks]
            length += part.shape[dim]
        return Traced(_replaced(shape, dim, length), blocks)

    @staticmethod
    def stack(parts: Sequence[Traced], dim: int = 0) -> Traced:
        dim %= parts[0].ndim + 1
        return Traced.cat([p.reshape(*p.shape[:dim], 1, *p.shape[dim:]) for p in parts], dim)

    def narrow(self, dim: int, start: int, length: int) -> Traced:
        dim %= self.ndim
        blocks = [
            _moved(part, dim, -start)
            for block in self.blocks
            for part in _within(block, dim, start, start + length)
        ]
        return Traced(_replaced(self.shape, dim, length), blocks)

    def split(self, sizes: int | Sequence[int], dim: int = 0) -> list[Traced]:
        total = self.shape[dim]
        if isinstance(sizes, int):
            sizes = [min(sizes, total - start) for start in range(0, total, sizes)]
        if sum(sizes) != total:
            raise ValueError(f"the sizes {sizes} do not add up to {total}")
        parts, start = [], 0
        for length in sizes:
            parts.append(self.narrow(dim, start, length))
            start += length
        return parts

    def chunk(self, chunks: int, dim: int = 0) -> list[Traced]:
        return self.split(-(-self.shape[dim] // chunks), dim)

    def squeeze(self, dim: int | None = None) -> Traced:
        if dim is None:
            return self.reshape([length for length in self.shape if length != 1])
        dim %= self.ndim
        return self.reshape(_replaced(self.shape, dim)) if self.shape[dim] == 1 else self

    def unbind(self, dim: int = 0) -> list[Traced]:
        return [part.squeeze(dim) for part in self.split(1, dim)]

    def transpose(self, dim0: int, dim1: int) -> Traced:
        order = list(range(self.ndim))
        order[dim0], order[dim1] = order[dim1], order[dim0]
        blocks = [
            block._replace(
                offset=tuple(block.offset[a] for a in order),
                axes=tuple(axis._replace(axis=order[axis.axis]) for axis in block.axes),
            )
            for block in self.blocks
        ]
        return Traced(tuple(self.shape[a] for a in order), blocks)

    def reshape(self, *sizes: Any) -> Traced:
        given = sizes if sizes and isinstance(sizes[0], int) else sizes[0]
        shape = tuple(self.numel() // -math.prod(given) if n == -1 else n for n in given)
        if math.prod(shape) != self.numel():
            raise ValueError(f"the shape {self.shape} cannot become {shape}")
        blocks = [new for block in self.blocks if (new := _reshaped(block, self.shape, shape))]
        if len(blocks) < len(self.blocks):
            raise NotAMoveError("an irregular reshape", self)
        return Traced(shape, blocks)

    view = reshape

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Traced:
        return self.reshape(*self.shape[:start_dim], -1, *self.shape[end_dim % self.ndim + 1 :])

    def unflatten(self, dim: int, sizes: Sequence[int]) -> Traced:
        return self.reshape(_replaced(self.shape, dim % self.ndim, *sizes))

    def __getitem__(self, index: Any) -> Traced:
        """Takes slices without a step, and one list of positions."""
        result, indices = self, index if isinstance(index, tuple) else (index,)
        for dim, where in enumerate(indices):
            if isinstance(where, slice) and where.step is None:
                kept = range(result.shape[dim])[where]
                result = result.narrow(dim, kept.start, len(kept))
            elif isinstance(where, list) and sum(isinstance(i, list) for i in indices) == 1:
                rows = range(result.shape[dim])
                result = Traced.cat([result.narrow(dim, rows[at], 1) for at in where], dim)
            else:
                raise NotAMoveError("an index", self)
        return result
