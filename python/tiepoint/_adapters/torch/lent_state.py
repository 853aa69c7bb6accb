"""State that a load gave to a rank which may never step it.

An optimizer such as distributed Muon has all parameters on all ranks, and steps each on one. After
a change of ranks nothing says which, so every rank gets all state, and most of it goes stale. What
has not changed since the load is therefore saved apart. After the next change of ranks it counts
only if no rank has stepped it.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch


class _Lent(NamedTuple):
    # By the parameter's id.
    marks: dict[int, list[Any]]
    # Whether the optimizer may step nothing on some ranks.
    may_split: bool


# By the optimizer's id, since a wrapper may have no hash.
_LENT: dict[int, _Lent] = {}


class _Seen:
    """Equal to another for the same tensor, if that has not been written in between."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = weakref.ref(tensor)
        self._version = None if tensor.is_inference() else tensor._version

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Seen) and (
            self._tensor() is other._tensor() and self._version == other._version
        )


def _marks(value: Any) -> list[Any]:
    if isinstance(value, torch.Tensor):
        return [_Seen(value)]
    if isinstance(value, (dict, list, tuple)):
        items = value.values() if isinstance(value, dict) else value
        return [mark for item in items for mark in _marks(item)]
    return [value if isinstance(value, (int, float, str)) else id(value)]


def note(optimizer: Any, parameters: Iterable[torch.Tensor], *, may_split: bool) -> None:
    """Once a load has given the optimizer these parameters' state."""
    states = getattr(optimizer, "state", {})
    marks = {id(p): _marks(states[p]) for p in parameters if states.get(p)}
    if marks and id(optimizer) not in _LENT:
        weakref.finalize(optimizer, _LENT.pop, id(optimizer), None)
    if marks or id(optimizer) in _LENT:
        _LENT[id(optimizer)] = _Lent(marks, may_split)


def idle(optimizer: Any) -> set[int]:
    """The ids of the parameters whose state is as the load left it."""
    if (lent := _LENT.get(id(optimizer))) is None:
        return set()
    now = {id(p): state for p, state in optimizer.state.items() if id(p) in lent.marks}
    marks = {key: marks for key, marks in lent.marks.items() if _marks(now.get(key)) == marks}
    may_split = lent.may_split or len(marks) < len(lent.marks)
    _LENT[id(optimizer)] = _Lent(marks, may_split)
    return set(marks) if may_split else set()
