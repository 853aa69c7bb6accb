"""Tells whether a load goes into the state that the job's snapshots are taken from."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from tiepoint._core import tree as _tree


def _owners(value: Any, depth: int = 3) -> Iterator[Any]:
    """The modules, optimizers and other objects with a state_dict() among a call's arguments."""
    if isinstance(value, (Mapping, list, tuple)):
        for one in (value.values() if isinstance(value, Mapping) else value) if depth else ():
            yield from _owners(one, depth - 1)
    elif _tree.is_stateful(value):
        yield value


class SnapshotOwners:
    """Remembers the objects that snapshots were taken from. C++ compares only the memory of a
    snapshot and of a load, and so misses an owner that hands out copies."""

    def __init__(self) -> None:
        self._owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def note(self, model: Any, *others: Any) -> None:
        # A state_dict is long, and holds no owner.
        for owner in _owners([None if isinstance(model, Mapping) else model, *others]):
            with contextlib.suppress(TypeError):
                self._owners[id(owner)] = owner

    def are_among(self, *given: Any) -> bool | None:
        """Whether a load's arguments include an owner. None lets C++ decide by the memory."""
        if all(one is None for one in given):
            return False
        return any(id(owner) in self._owners for owner in _owners(given)) or None
