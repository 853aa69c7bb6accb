"""Loads tensors that were stored under their published names into a transformers 5 model.

In memory such a model may stack, join, cut or transpose them, as with the experts of a mixture.
transformers' own rules are run on stand-ins that note where each element comes from. Every rank
then reads just its pieces, straight into place.
"""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tiepoint._adapters.transformers import models as transformers_models
from tiepoint._core.layout import Layout, Piece
from tiepoint._errors import LayoutError, listing
from tiepoint._shard import Shape


class _Axis(NamedTuple):
    """Where a block lies on one axis of an Assembly."""

    begin: int
    end: int
    stored_axis: int | None  # None on an axis that stacking made
    shift: int  # from a place on this axis to the place in the stored tensor

    def moved(self, distance: int) -> _Axis:
        return _Axis(self.begin + distance, self.end + distance, self[2], self.shift - distance)

    def within(self, begin: int, end: int) -> _Axis:
        return self._replace(begin=max(self.begin, begin), end=min(self.end, end))


@dataclasses.dataclass
class Assembly:
    """A tensor made of blocks of stored ones, each given by its name and its axes."""

    shape: Shape
    blocks: list[tuple[str, list[_Axis]]]

    @classmethod
    def of(cls, name: str, shape: Shape) -> Assembly:
        return cls(shape, [(name, [_Axis(0, size, axis, 0) for axis, size in enumerate(shape)])])

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, given: Any = (), named: Any = None) -> Any:
        return getattr(cls, f"_{function.__name__}")(*given, **(named or {}))

    def contiguous(self) -> Assembly:
        return self

    @staticmethod
    def _cat(parts: Sequence[Assembly], dim: int = 0) -> Assembly:
        shape, blocks = list(parts[0].shape), []
        shape[dim] = 0
        for part in parts:
            if _replaced(part.shape, dim, shape[dim]) != shape:
                raise ValueError(
                    f"the shapes {parts[0].shape} and {part.shape} do not fit together"
                )
            blocks += [(n, _replaced(a, dim, a[dim].moved(shape[dim]))) for n, a in part.blocks]
            shape[dim] += part.shape[dim]
        return Assembly(tuple(shape), blocks)

    @staticmethod
    def _stack(parts: Sequence[Assembly], dim: int = 0) -> Assembly:
        dim %= len(parts[0].shape) + 1
        new = _Axis(0, 1, None, 0)
        return Assembly._cat(
            [
                Assembly(
                    (*part.shape[:dim], 1, *part.shape[dim:]),
                    [(name, [*axes[:dim], new, *axes[dim:]]) for name, axes in part.blocks],
                )
                for part in parts
            ],
            dim,
        )

    def _chunk(self, chunks: int, dim: int = 0) -> list[Assembly]:
        length = self.shape[dim]
        step = -(-length // chunks)
        return [
            Assembly(
                tuple(_replaced(self.shape, dim, min(step, length - begin))),
                [
                    (
                        name,
                        _replaced(axes, dim, axes[dim].within(begin, begin + step).moved(-begin)),
                    )
                    for name, axes in self.blocks
                ],
            )
            for begin in range(0, length, step)
        ]

    def _transpose(self, dim0: int, dim1: int) -> Assembly:
        def swapped(items: Sequence[Any]) -> list[Any]:
            return _replaced(_replaced(items, dim0, items[dim1]), dim1, items[dim0])

        return Assembly(tuple(swapped(self.shape)), [(n, swapped(a)) for n, a in self.blocks])

    def sources(self, layout: Layout, label: str) -> Iterator[tuple[str, list[Piece]]]:
        """For each block, the pieces of its stored tensor that fill this rank's `layout`."""
        if layout.shape != self.shape:
            names = listing(list(dict(self.blocks)))
            raise LayoutError(
                f"{label} has the shape {list(layout.shape)}, but {names} make {list(self.shape)}"
            )
        boxes = [box for piece in layout.pieces for box in _boxes(piece)]
        for name, axes in self.blocks:
            pieces = (_piece(axes, local, offset) for local, offset in boxes)
            yield name, [piece for piece in pieces if piece is not None]


def _replaced(items: Sequence[Any], index: int, item: Any) -> list[Any]:
    result = list(items)
    result[index] = item
    return result


def _piece(axes: list[_Axis], local: torch.Tensor, offset: Shape) -> Piece | None:
    shared = [a.within(at, at + n) for a, at, n in zip(axes, offset, local.shape, strict=True)]
    if any(axis.begin >= axis.end for axis in shared):
        return None
    where = [
        axis.begin - at if axis.stored_axis is None else slice(axis.begin - at, axis.end - at)
        for axis, at in zip(shared, offset, strict=True)
    ]
    stored = [axis for axis in shared if axis.stored_axis is not None]
    order = sorted(range(len(stored)), key=lambda index: stored[index].stored_axis or 0)
    view = local[tuple(where)].permute(order)
    return Piece(view, tuple(stored[i].begin + stored[i].shift for i in order), tuple(view.shape))


def _boxes(piece: Piece) -> Iterator[tuple[torch.Tensor, Shape]]:
    """The piece as views that are each one box, with their offsets."""
    if piece.start is None:
        yield piece.local.detach(), piece.offset
        return
    flat, size, at = piece.local.detach().view(-1), piece.size, piece.start
    end = min(at + len(flat), math.prod(size))
    strides = [math.prod(size[axis + 1 :]) for axis in range(len(size))]
    while at < end:
        index = [at // stride % length for stride, length in zip(strides, size, strict=True)]
        axis = next(
            a for a, stride in enumerate(strides) if at % stride == 0 and stride <= end - at
        )
        count = min((end - at) // strides[axis], size[axis] - index[axis])
        view = flat.narrow(0, at - piece.start, count * strides[axis])
        offset = tuple(origin + place for origin, place in zip(piece.offset, index, strict=True))
        yield view.view(*[1] * axis, count, *size[axis + 1 :]), offset
        at += len(view)


def convert(
    model: Any, stored: Mapping[str, Shape], wanted: Mapping[str, Any]
) -> dict[str, str | Assembly]:
    """What the `stored` tensors give for the `wanted` names: one of them, or an Assembly."""
    try:
        from transformers import conversion_mapping, core_model_loading
    except ImportError:
        return {}  # transformers 4 holds its tensors as they are published.
    # transformers looks its rules up by class, and FSDP2 changes that.
    if any(type(m) is not transformers_models.own_class(m) for m in _pretrained_in(model)):
        with torch.device("meta"):
            model = transformers_models.own_class(model)(copy.deepcopy(model.config))
    rules = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, core_model_loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, core_model_loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    result: dict[str, str | Assembly] = {}
    collectors: dict[str, Any] = {}
    for name in sorted(stored, key=core_model_loading.dot_natural_key):
        target, pattern = core_model_loading.rename_source_key(
            name, renamings, converters, model.base_model_prefix, wanted
        )
        if target in wanted and pattern is None:
            result.setdefault(target, name)
        elif target in wanted:
            if target not in collectors:
                collectors[target] = copy.deepcopy(by_pattern[pattern])
            collectors[target].add_tensor(target, name, pattern, _supplier(name, stored[name]))
    for target, collector in collectors.items():
        try:
            made = collector.convert(target, model=model, config=model.config)
        except (AttributeError, TypeError, ValueError) as error:
            steps = ", ".join(type(step).__name__ for step in collector.operations)
            sources = listing(sorted(collector.layer_targets[target]))
            raise LayoutError(
                f"{target!r} cannot be made from {sources} by {steps} ({error}); open the folder "
                "with from_pretrained, and save that model"
            ) from error
        result |= {name: value for name, value in made.items() if name in wanted}
    return result


def _supplier(name: str, shape: Shape) -> Any:
    return lambda: Assembly.of(name, shape)


def _pretrained_in(model: Any) -> list[Any]:
    return [module for module in model.modules() if transformers_models.is_pretrained(module)]
