"""How a tensor is described to C++: its dtype, its shape, and the pieces that this rank holds."""

from __future__ import annotations

from typing import Any, NamedTuple

from tiepoint._shard import Shape


class Piece(NamedTuple):
    """As a Shard. `local` is a dense tensor or an array, or memory that can only be written."""

    local: Any
    offset: Shape
    size: Shape
    start: int | None = None
    padded: bool = False


class Layout(NamedTuple):
    dtype: str
    shape: Shape
    pieces: list[Piece]
