"""The tracer: tensors that hold no values, and note where each of their elements comes from.

A framework's adapter only says which of its operators is which of these moves.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from tiepoint._core.assembly import Assembly, Axis, Block
from tiepoint._errors import UsageError, listing
from tiepoint._shard import Shape

_Item = TypeVar("_Item")
_MOST_NEW_BLOCKS = 50_000


class NotAMoveError(UsageError):
    """A function has done more to its `sources` than move their elements."""

    def __init__(self, operation: str, tensor: Assembly) -> None:
        self.operation, self.sources = operation, tensor.sources()
        super().__init__(
            f"the function in names= uses {operation} on {listing(self.sources)}, but it may only "
            "move elements: rename, view, permute, split, join or drop them"
        )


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


def _regular_parts(block: Block, old: Shape, new: Shape) -> Iterator[Block]:
    """The block in the new shape, halved until each part is regular there."""
    if whole := _reshaped(block, old, new):
        yield whole
        return
    strides = _strides(old)
    _, index = max((axis.step * strides[axis.axis], i) for i, axis in enumerate(block.axes))
    length = block.axes[index].length
    for begin, end in ((0, length // 2), (length // 2, length)):
        yield from _regular_parts(_narrowed(block, index, begin, end), old, new)


class Traced(Assembly):
    """Each move gives a new one. An axis may count from the end."""

    @classmethod
    def of(cls, name: str, shape: Shape) -> Traced:
        return cls(shape, [] if 0 in shape else [Block.whole(name, shape)])

    @staticmethod
    def cat(parts: Sequence[Traced], dim: int) -> Traced:
        shape, length, blocks = parts[0].shape, 0, []
        dim %= len(shape)
        for part in parts:
            if len(part.shape) != len(shape) or _replaced(part.shape, dim) != _replaced(shape, dim):
                raise ValueError(f"the shapes {shape} and {part.shape} do not fit together")
            blocks += [_moved(block, dim, length) for block in part.blocks]
            length += part.shape[dim]
        return Traced(_replaced(shape, dim, length), blocks)

    @staticmethod
    def stack(parts: Sequence[Traced], dim: int) -> Traced:
        return Traced.cat([part.unsqueeze(dim) for part in parts], dim)

    def slice(self, dim: int, start: int | None, end: int | None, step: int = 1) -> Traced:
        dim %= len(self.shape)
        kept = range(self.shape[dim])[start:end:step]
        if step == 1 or len(kept) < 2:
            return self._narrow(dim, kept.start, len(kept))
        # Where there is room, the positions are one column of a matrix with `step` columns.
        begin = min(kept.start, self.shape[dim] - len(kept) * step)
        if begin < 0:
            parts = self.slice(dim, kept.start, kept[-1], step), self._narrow(dim, kept[-1], 1)
            return Traced.cat(parts, dim)
        rows = self._narrow(dim, begin, len(kept) * step)
        matrix = rows.reshape(_replaced(self.shape, dim, len(kept), step))
        return matrix.select(dim + 1, kept.start - begin)

    def select(self, dim: int, position: int) -> Traced:
        dim %= len(self.shape)
        row = self._narrow(dim, range(self.shape[dim])[position], 1)
        return row.reshape(_replaced(self.shape, dim))

    def take(self, dim: int, positions: Iterable[int]) -> Traced:
        dim %= len(self.shape)
        rows, runs = range(self.shape[dim]), [[0, 0]]
        for position in positions:
            if rows[position] != sum(runs[-1]):
                runs.append([rows[position], 0])
            runs[-1][1] += 1
        return Traced.cat([self._narrow(dim, *run) for run in runs], dim)

    def flip(self, dims: Iterable[int]) -> Traced:
        for dim in dims:
            self = self.take(dim, reversed(range(self.shape[dim])))
        return self

    def split(self, sizes: Sequence[int], dim: int) -> list[Traced]:
        dim %= len(self.shape)
        if sum(sizes) != self.shape[dim]:
            raise ValueError(f"the sizes {list(sizes)} do not add up to {self.shape[dim]}")
        ends = itertools.accumulate(sizes)
        return [self._narrow(dim, end - size, size) for end, size in zip(ends, sizes, strict=True)]

    def unbind(self, dim: int) -> list[Traced]:
        return [self.select(dim, position) for position in range(self.shape[dim])]

    def permute(self, dims: Sequence[int]) -> Traced:
        order = [range(len(self.shape))[dim] for dim in dims]
        if sorted(order) != list(range(len(self.shape))):
            raise ValueError(f"{list(dims)} is no order of the axes of {self.shape}")
        blocks = [
            block._replace(
                offset=tuple(block.offset[a] for a in order),
                axes=tuple(axis._replace(axis=order.index(axis.axis)) for axis in block.axes),
            )
            for block in self.blocks
        ]
        return Traced(tuple(self.shape[a] for a in order), blocks)

    def unsqueeze(self, dim: int) -> Traced:
        dim %= len(self.shape) + 1
        return self.reshape((*self.shape[:dim], 1, *self.shape[dim:]))

    def reshape(self, sizes: Sequence[int]) -> Traced:
        count = math.prod(self.shape)
        shape = tuple(count // -math.prod(sizes) if n == -1 else n for n in sizes)
        if math.prod(shape) != count:
            raise ValueError(f"the shape {self.shape} cannot become {shape}")
        parts = (part for one in self.blocks for part in _regular_parts(one, self.shape, shape))
        limit = len(self.blocks) + _MOST_NEW_BLOCKS
        if len(blocks := list(itertools.islice(parts, limit + 1))) > limit:
            raise NotAMoveError(f"a reshape into more than {_MOST_NEW_BLOCKS} pieces", self)
        return Traced(shape, blocks)

    def _narrow(self, dim: int, start: int, length: int) -> Traced:
        blocks = [
            _moved(part, dim, -start)
            for block in (self.blocks if length else ())
            for part in _within(block, dim, start, start + length)
        ]
        return Traced(_replaced(self.shape, dim, length), blocks)
