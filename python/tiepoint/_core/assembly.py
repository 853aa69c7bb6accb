"""A tensor that is made of blocks of others, as proto/tiepoint/v1/assembly.proto describes it."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tiepoint import _native
from tiepoint._shard import Shape

# A tensor's dtype and shape.
Kind = tuple[str, Shape]


class Axis(NamedTuple):
    """One of a block's axes. It is longer than 1."""

    length: int
    axis: int
    step: int
    source_axis: int
    source_step: int


class Block(NamedTuple):
    source: str
    source_shape: Shape
    offset: Shape
    source_offset: Shape
    axes: tuple[Axis, ...]

    @classmethod
    def whole(cls, source: str, shape: Shape) -> Block:
        axes = tuple(Axis(length, a, 1, a, 1) for a, length in enumerate(shape) if length > 1)
        return cls(source, shape, (0,) * len(shape), (0,) * len(shape), axes)


@dataclasses.dataclass
class Assembly:
    shape: Shape
    blocks: list[Block]

    def sources(self) -> list[str]:
        return list(dict.fromkeys(block.source for block in self.blocks))

    def is_renaming(self) -> bool:
        first = self.blocks[0]
        whole = Block.whole(first.source, self.shape)
        return len(self.blocks) == 1 and first._replace(axes=tuple(sorted(first.axes))) == (
            whole._replace(axes=tuple(sorted(whole.axes)))
        )

    def native(self, name_of: Callable[[str], str] = str) -> _native.Assembly:
        blocks = [
            (name_of(block.source), *block[1:4], tuple(itertools.chain(*block.axes)))
            for block in self.blocks
        ]
        return _native.Assembly.of(self.shape, blocks)


def inverted(made: Mapping[str, Assembly]) -> dict[str, Assembly]:
    """The inverse assemblies: how each source is made of the tensors in `made`."""
    result: dict[str, Assembly] = {}
    for name, assembly in made.items():
        for block in assembly.blocks:
            axes = tuple(Axis(a.length, *a[3:], *a[1:3]) for a in block.axes)
            result.setdefault(block.source, Assembly(block.source_shape, [])).blocks.append(
                Block(name, assembly.shape, block.source_offset, block.offset, axes)
            )
    return result
