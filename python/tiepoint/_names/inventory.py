"""The whole job's model, of which a rank may hold a part: its names, shapes and ties."""

from __future__ import annotations

import hashlib
import json
import zlib
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple

from tiepoint._core import layout as _layout
from tiepoint._core.assembly import Kind
from tiepoint._core.model import Model, joined

# As Checkpointer::Gather, with a topic and this rank's bytes.
Gather = Callable[[str, bytes], Mapping[int, bytes]]
_TOPIC = "agree on names= and dtype="


class Inventory(NamedTuple):
    kinds: dict[str, Kind]
    # A declared kept name comes first.
    ties: list[list[str]]
    # Whether the save has an optimizer or `extra`, so that a job may resume from it.
    has_state: bool

    @classmethod
    def of(cls, model: Model, declared: list[list[str]], has_state: bool) -> Inventory:
        own = {name: one for name, one in model.tensors.items() if name not in model.folders}
        kinds = {name: _layout.layout_of(one, repr(name))[:2] for name, one in own.items()}
        # C++ also ties two parameters that are the identical view of one memory.
        views: dict[Hashable, list[str]] = {}
        for name, tensor in own.items():
            views.setdefault(_layout.view_identity(tensor), []).append(name)
        groups = [[name for name in group if name in own] for group in model.groups()]
        ties = [tie for tie in (*declared, *groups, *views.values()) if len(tie) > 1]
        return cls(kinds, joined(ties), has_state)


def _union(inventories: Iterable[Inventory]) -> Inventory:
    """Where they differ on a tensor, C++ says so."""
    kinds: dict[str, Kind] = {}
    ties, has_state = [], False
    for one in inventories:
        kinds |= one.kinds
        ties += one.ties
        has_state |= one.has_state
    return Inventory(kinds, joined(ties), has_state)


class JobInventory:
    """What one rank has heard from the others."""

    def __init__(self, rank: int, world_size: int) -> None:
        self._rank, self._is_alone = rank, world_size == 1
        # Equal while all ranks' inventories are.
        self.version: Mapping[int, bytes] = {}
        self._own = self._all = Inventory({}, [], False)

    @property
    def is_known(self) -> bool:
        return self._is_alone or bool(self.version)

    def share(self, own: Inventory, gather: Gather) -> None:
        """Collective. Each distinct inventory travels once, and only when some rank's is new."""
        text = json.dumps(own).encode()
        digests = gather(_TOPIC, hashlib.blake2b(text, digest_size=16).digest())
        if digests != self.version:
            self.version = {}
            told = gather(_TOPIC, zlib.compress(text) if self._rank in digests else b"")
            self._all = _union(_parsed(told[rank]) for rank in sorted(told))
        self._own, self.version = own, digests

    def around(self, own: Inventory) -> Inventory:
        """A snapshot does not ask the others, so `own` may be newer than what was shared."""
        if own == self._own:
            return self._all
        kinds, ties, has_state = self._all
        others = {name: kind for name, kind in kinds.items() if name not in self._own.kinds}
        their_ties = [tie for tie in ties if tie not in self._own.ties]
        return _union([Inventory(others, their_ties, has_state), own])


def _parsed(told: bytes) -> Inventory:
    kinds, ties, has_state = json.loads(zlib.decompress(told))
    return Inventory(
        {n: (dtype, tuple(shape)) for n, (dtype, shape) in kinds.items()}, ties, has_state
    )
