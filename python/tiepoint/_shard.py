"""Shard: a piece of a tensor that the caller cut up itself."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from tiepoint._errors import LayoutError

Shape = tuple[int, ...]


def _numbers(values: Sequence[int], what: str) -> Shape:
    try:
        numbers = tuple(map(operator.index, values))
    except TypeError:
        raise LayoutError(f"a Shard's {what} must be a list of integers, not {values!r}") from None
    if not all(0 <= number < 2**62 for number in numbers):
        raise LayoutError(f"a Shard's {what} must not be negative or huge, but is {list(numbers)}")
    return numbers


class Shard:
    """`local` is the box at `offset` of a tensor of global `shape`.

    `local` is a tensor or a NumPy array, and is not copied. With `padded=True`, what lies past the
    shape is padding: it is not saved, and a load zeroes it. A list of Shards is several pieces of
    one tensor.
    """

    __slots__ = ("local", "offset", "padded", "shape", "size", "start")

    def __init__(
        self, local: Any, shape: Sequence[int], offset: Sequence[int], *, padded: bool = False
    ) -> None:
        if not hasattr(local, "shape") or isinstance(local, Shard):
            raise LayoutError(f"a Shard holds a tensor or an array, not a {type(local).__name__}")
        self.local = local
        self.shape = _numbers(shape, "shape")
        self.offset = _numbers(offset, "offset")
        self.size: Shape = tuple(local.shape)
        self.start: int | None = None
        self.padded = bool(padded)

    @classmethod
    def flat(
        cls,
        local: Any,
        shape: Sequence[int],
        start: int,
        *,
        box: tuple[Sequence[int], Sequence[int]] | None = None,
    ) -> Shard:
        """`local` is the flat elements from `start`, of the tensor or of `box=(offset, size)`.

        What runs past the end is padding: it is not saved, and a load zeroes it.
        """
        shard = cls(local, shape, ())
        if box is None:
            box = (0,) * len(shard.shape), shard.shape
        elif not isinstance(box, Sequence) or len(box) != 2:
            raise LayoutError(f"a Shard's box must be (offset, size), not {box!r}")
        shard.offset, shard.size = _numbers(box[0], "box offset"), _numbers(box[1], "box size")
        (shard.start,) = _numbers([start], "start")
        return shard

    def __repr__(self) -> str:
        flat = "" if self.start is None else f", start={self.start}"
        return f"Shard(shape={self.shape}, offset={self.offset}, size={self.size}{flat})"
