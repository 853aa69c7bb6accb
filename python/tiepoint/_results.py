"""What saves and loads return."""

from __future__ import annotations

import dataclasses
import datetime
import os
from collections.abc import Callable
from typing import Any

from tiepoint import _native


@dataclasses.dataclass(frozen=True)
class Info:
    """The summary of a checkpoint.

    Attributes:
        name: Its name in the run.
        path: Its folder, on the host that holds the store.
        id: Unique to the save that made it.
        sequence: Higher for each commit in the run.
        time: When it was saved.
        step: As given to the save.
        metrics: As given to the save.
        world_size: The number of ranks that saved it.
        size: In bytes.
        parts: The names of the further models.
        ties: Lists of names for one tensor, the kept name first. A part's read "PART/NAME".
        pinned: Whether it is protected from pruning and deletion.
        damage: In a listing, the file that is missing or has the wrong length, or why the manifest
            is unreadable. In that last case, only name, path and pinned hold.
        copied: Whether it was copied, renamed or linked to this name. It is then never pruned.
    """

    name: str
    path: str
    id: str
    sequence: int
    time: datetime.datetime
    step: int | None
    metrics: dict[str, float]
    world_size: int
    size: int
    parts: list[str]
    ties: list[list[str]]
    pinned: bool
    damage: str | None
    copied: bool = False

    def __hash__(self) -> int:
        return hash(self.id)


class Deferred:
    """Stands for a dict that is made when somebody first looks at it."""

    def __init__(self, make: Callable[[], dict[Any, Any]]) -> None:
        self.make = make

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.make(),)


@dataclasses.dataclass(frozen=True)
class Loaded:
    """What a load found.

    Attributes:
        info: The checkpoint that was read.
        model: The model's state_dict.
        parts: The state_dict of each further model that was loaded.
        extra: The restored `extra`.
        missing: What this rank asked for and did not get.
        unexpected: What the checkpoint holds for the given models and optimizers and no rank wants.
    """

    info: Info
    model: dict[str, Any] = dataclasses.field(repr=False)
    parts: dict[str, dict[str, Any]] = dataclasses.field(repr=False)
    extra: dict[Any, Any] = dataclasses.field(repr=False)
    missing: list[str]
    unexpected: list[str]


def _get_extra(loaded: Loaded) -> Any:
    if isinstance(extra := vars(loaded)["extra"], Deferred):
        extra = vars(loaded)["extra"] = extra.make()
    return extra


def _set_extra(loaded: Loaded, extra: Any) -> None:
    vars(loaded)["extra"] = extra


# Set afterwards, so that the dataclass still has a field of this name.
Loaded.extra = property(_get_extra, _set_extra)  # type: ignore[assignment]


def qualified(part: str, name: str) -> str:
    """How results and messages name a tensor of any model."""
    return f"{part}/{name}" if part else name


def info_from(native: _native.Info) -> Info:
    return Info(
        name=native.name,
        path=os.fsdecode(native.path),
        id=native.id,
        sequence=native.sequence,
        time=datetime.datetime.fromtimestamp(native.time, datetime.timezone.utc),
        step=native.step,
        metrics=native.metrics,
        world_size=native.world_size,
        size=native.size,
        parts=native.parts,
        ties=[[qualified(tie.part, name) for name in tie.names] for tie in native.ties],
        pinned=native.pinned,
        damage=native.damage.decode(errors="backslashreplace") or None,
        copied=native.copied,
    )
