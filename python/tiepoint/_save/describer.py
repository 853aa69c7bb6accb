"""Turns the arguments of a save into what C++ takes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from tiepoint import _native
from tiepoint._core import arguments as _arguments
from tiepoint._core.state import Buffers, Purpose, StateBuilder, without_garbage_collection
from tiepoint._names.publisher import Publisher
from tiepoint._save import gather as _save
from tiepoint._save.overlap import LateCopy
from tiepoint._save.reuse import KeptParts


class Describer:
    """Describes the saves of one Checkpointer, until that closes."""

    def __init__(self, buffers: Buffers, rank: int, world_size: int) -> None:
        self._buffers, self._rank, self._world_size = buffers, rank, world_size
        self._kept = KeptParts()
        self._publisher = Publisher(rank, world_size)

    def share_inventory(
        self,
        native: _native.Checkpointer,
        request: _save.Request,
        timeout: float | None,
        preparing: Callable[[], contextlib.AbstractContextManager[None]],
        *,
        for_snapshot: bool = False,
    ) -> None:
        """Comes before `describe`, and is collective where the request needs the whole job's model.
        A snapshot should wait for nobody, so it makes do with the last snapshot's inventory."""
        inventory = self._publisher.inventory
        is_needed = callable(request.names) or request.dtype is not None
        if is_needed and self._world_size > 1 and not (for_snapshot and inventory.suits_snapshots):
            with preparing(), without_garbage_collection():
                own, limit = request.inventory(), _arguments.seconds(timeout)
            inventory.share(
                own,
                lambda topic, told: native.gather(topic, told, limit),
                for_snapshots=for_snapshot,
            )

    def prepare(self, native: _native.Checkpointer, request: _save.Request) -> None:
        with without_garbage_collection():
            state = StateBuilder(Purpose.PREPARE, self._buffers)
            _save.gather(state, request, self._rank, self._world_size, self._publisher)
            state.prepare(native)

    def describe(
        self,
        name: str,
        request: _save.Request,
        purpose: Purpose,
        timeout: float | None,
        late: LateCopy | None = None,
    ) -> tuple[StateBuilder, _native.SaveOptions, float | None]:
        with without_garbage_collection():
            _arguments.text(name, "a checkpoint's name")
            limit, options = _arguments.seconds(timeout), _save.native_options(request)
            state = StateBuilder(purpose, self._buffers, late.takes if late else None, limit)
            job = self._rank, self._world_size, self._publisher
            _save.gather(state, request, *job, late, self._kept.add_part)
            state.follow_queued()
            if late is not None:
                late.keep(state.alive)
                options.report_copied_to(late)
            return state, options, limit

    def forget(self) -> None:
        """Before a load, which may change anything."""
        self._kept = KeptParts()
