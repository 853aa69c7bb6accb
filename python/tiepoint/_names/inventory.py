"""The whole job's model, of which a rank may hold a part: its names, shapes and ties."""

from __future__ import annotations

import hashlib
import json
import zlib
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple

from tiepoint._core import arguments as _arguments, layout as _layout
from tiepoint._core.assembly import Kind
from tiepoint._core.model import Model, joined

# As Checkpointer::Gather, with a topic and this rank's bytes.
Gather = Callable[[str, bytes], Mapping[int, bytes]]
_TOPIC = "agree on names= and dtype="
_DIGEST_SIZE = 16


class Inventory(NamedTuple):
    kinds: dict[str, Kind]
    # A declared kept name comes first.
    ties: list[list[str]]
    # Whether the save has an optimizer or `extra`, so that a job may resume from it.
    has_state: bool

    @classmethod
    def of(
        cls, model: Model, rename: _arguments.Rename, declared: list[list[str]], has_state: bool
    ) -> Inventory:
        """It has the names after `rename`, since the ranks' own may clash."""
        new = _arguments.renamed([n for n in model.tensors if n not in model.folders], rename)
        kinds = {new[name]: _layout.layout_of(model.tensors[name], repr(name))[:2] for name in new}
        # C++ also ties two parameters that are the identical view of one memory.
        views: dict[Hashable, list[str]] = {}
        for name in new:
            views.setdefault(_layout.view_identity(model.tensors[name]), []).append(new[name])
        groups = [[new[name] for name in group if name in new] for group in model.groups()]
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
        self.version = b""
        self._version_of_snapshots: bytes | None = None
        self._own = self._all = Inventory({}, [], False)

    @property
    def is_known(self) -> bool:
        return self._is_alone or bool(self.version)

    @property
    def suits_snapshots(self) -> bool:
        """Whether it is what the ranks have shared for a snapshot, and not for some other save."""
        return self.version == self._version_of_snapshots

    def share(self, own: Inventory, gather: Gather, *, for_snapshots: bool) -> None:
        """Collective. Each distinct inventory travels once, and only when some rank's is new."""
        text = json.dumps(own).encode()
        # A rank also says what it knows, which after an interrupt may be less than the others do.
        heard = gather(_TOPIC, _digest(text) + self.version)
        holders = {said[:_DIGEST_SIZE]: rank for rank, said in sorted(heard.items(), reverse=True)}
        version = _digest(b"".join(sorted(holders, key=holders.__getitem__)))
        if any(said[_DIGEST_SIZE:] != version for said in heard.values()):
            self.version = b""
            told = gather(_TOPIC, zlib.compress(text) if self._rank in holders.values() else b"")
            self._all = _union(_parsed(told[rank]) for rank in sorted(told))
        self._own, self.version = own, version
        if for_snapshots:
            self._version_of_snapshots = version

    def around(self, own: Inventory) -> Inventory:
        """Most snapshots do not ask the others, so `own` may be newer than what was shared."""
        if own == self._own:
            return self._all
        kinds, ties, has_state = self._all
        others = {name: kind for name, kind in kinds.items() if name not in self._own.kinds}
        their_ties = [tie for tie in ties if tie not in self._own.ties]
        return _union([Inventory(others, their_ties, has_state), own])


def _digest(text: bytes) -> bytes:
    return hashlib.blake2b(text, digest_size=_DIGEST_SIZE).digest()


def _parsed(told: bytes) -> Inventory:
    kinds, ties, has_state = json.loads(zlib.decompress(told))
    return Inventory(
        {n: (dtype, tuple(shape)) for n, (dtype, shape) in kinds.items()}, ties, has_state
    )
