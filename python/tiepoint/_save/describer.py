"""Turns the arguments of a save into what C++ takes."""

from __future__ import annotations

from tiepoint import _native
from tiepoint._core import arguments as _arguments
from tiepoint._core.state import Buffers, Purpose, StateBuilder, without_garbage_collection
from tiepoint._save import gather as _save
from tiepoint._save.overlap import LateCopy
from tiepoint._save.reuse import KeptParts


class Describer:
    """Of one Checkpointer, until that closes."""

    def __init__(self, buffers: Buffers, rank: int, world_size: int) -> None:
        self._buffers, self._rank, self._world_size = buffers, rank, world_size
        self._kept = KeptParts()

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
            _save.gather(state, request, self._rank, self._world_size, late, self._kept.add_part)
            state.follow_queued()
            if late is not None:
                late.keep(state.alive)
                options.report_copied_to(late)
            return state, options, limit

    def forget(self) -> None:
        """Before a load, which may change anything."""
        self._kept = KeptParts()
