"""Which elements of a tensor its blocks hold."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from tiepoint._core.assembly import Assembly, Block
from tiepoint._errors import LimitError, listing
from tiepoint._shard import Shape

_MOST_CELLS = 1 << 26
_MOST_GAPS = 1 << 18

# On one axis: the first position, and the length and the step of each of a block's axes there.
_Positions = tuple[int, tuple[tuple[int, int], ...]]


class Box(NamedTuple):
    offset: Shape
    size: Shape


def gaps_in(assembly: Assembly) -> list[Box] | None:
    """The boxes that no block holds. None if an element is held twice.

    Counting elements would not do, as a repeat can make up for a gap. The ends of the blocks' runs
    cut the tensor into cells, each of which a block holds wholly or not at all.
    """
    shape, blocks = assembly.shape, assembly.blocks
    if len(blocks) == 1 and math.prod(a.length for a in blocks[0].axes) == math.prod(shape):
        return []
    held = [[_positions(block, axis) for block in blocks] for axis in range(len(shape))]
    edges, cells = [], []
    for length, on_axis in zip(shape, held, strict=True):
        runs = {positions: _runs(positions, assembly) for positions in set(on_axis)}
        ends = [end for starts, size in runs.values() for end in (starts, starts + size)]
        edges.append(np.unique(np.concatenate([[0, length], *ends])))
        cells.append({positions: _cells(edges[-1], *run) for positions, run in runs.items()})
    grid = [len(one) - 1 for one in edges]
    _check(math.prod(grid), _MOST_CELLS, assembly)
    is_held = np.zeros(grid, bool)
    for number in range(len(blocks)):
        place = np.ix_(*(of[on_axis[number]] for of, on_axis in zip(cells, held, strict=True)))
        if is_held[place].any():
            return None
        is_held[place] = True
    _check(is_held.size - int(np.count_nonzero(is_held)), _MOST_GAPS, assembly)
    return [
        Box(
            tuple(int(ends[at]) for ends, at in zip(edges, cell, strict=True)),
            tuple(int(ends[at + 1] - ends[at]) for ends, at in zip(edges, cell, strict=True)),
        )
        for cell in np.argwhere(~is_held)
    ]


def _positions(block: Block, axis: int) -> _Positions:
    along = sorted((a.step, a.length) for a in block.axes if a.axis == axis)
    return block.offset[axis], tuple(along)


def _runs(positions: _Positions, assembly: Assembly) -> tuple[np.ndarray[Any, Any], int]:
    """Where the runs of neighbouring positions start, and their one length."""
    starts, size = np.array([positions[0]]), 1
    for step, length in positions[1]:
        if step == size:
            size *= length
        else:
            _check(len(starts) * length, _MOST_CELLS, assembly)
            starts = np.add.outer(np.arange(length) * step, starts).ravel()
    return starts, size


def _cells(edges: np.ndarray[Any, Any], starts: np.ndarray[Any, Any], size: int) -> Any:
    first, end = np.searchsorted(edges, [starts, starts + size])
    counts = end - first
    return np.repeat(end - np.cumsum(counts), counts) + np.arange(counts.sum())


def _check(count: int, limit: int, assembly: Assembly) -> None:
    if count > limit:
        raise LimitError(
            f"making {listing(assembly.sources())} cuts a tensor into {count} pieces, more than "
            f"the limit of {limit}"
        )
