"""What saves and loads return."""

from __future__ import annotations

import dataclasses
import datetime
import os
from collections.abc import Callable
from typing import Any

from tiepoint import _native
from tiepoint._errors import LayoutError


@dataclasses.dataclass(frozen=True)
class Timings:
    """Where the time of one save went, in seconds.

    Attributes:
        blocked: For which the call held this rank up.
        waiting: From the first rank's arrival to the last one's.
        writing: From then until all bytes were durable.
        committing: From then until the checkpoint was there, and older ones pruned.
        bytes: Of the checkpoint.
        writers: How many hosts or daemons wrote them.
    """

    blocked: float
    waiting: float
    writing: float
    committing: float
    bytes: int
    writers: int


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
        copied: Whether it was copied, renamed or linked to this name. It is then never pruned,
            except by the mirror that made it.
        rescued: Whether a keeper committed it from a snapshot, after its job had ended.
        nan: The names of the models' parameters that hold a NaN, or None if the save did not look.
        timings: Only on what a save returns.
        diverged: The parameters and optimizer tensors that have a NaN, and the parameters that have
            an infinity, where the last sound commit had none. With any, `latest` passes it over.
        abandoned: Whether it came between the target of a rollback and that rollback, or is a
            rescue that was committed after a rollback or a later trainer had voided it.
        in_memory: Whether it was still in the memory of an earlier job's keepers, which were
            committing it. It then has no sequence, and asking for its path waits for the commit.
        stripped: Whether its optimizer state and `extra` have been removed.
        averaged: Of an average, the names of the checkpoints that it is the mean of.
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
    rescued: bool = False
    nan: list[str] | None = None
    timings: Timings | None = dataclasses.field(default=None, compare=False, repr=False)
    diverged: list[str] = dataclasses.field(default_factory=list)
    abandoned: bool = False
    in_memory: bool = False
    stripped: bool = False
    averaged: list[str] = dataclasses.field(default_factory=list)

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        """As a dataclass's, but it never waits for the path."""
        names = [field.name for field in dataclasses.fields(self) if field.repr]
        return f"Info({', '.join(f'{name}={vars(self)[name]!r}' for name in names)})"


# By the id of an Info that is in memory: what waits until its folder is there.
AWAIT_COMMIT: dict[str, Callable[[], None]] = {}


def _get_path(info: Info) -> Any:
    if wait := AWAIT_COMMIT.get(info.id):
        wait()
    return vars(info)["path"]


# Set afterwards, so that the dataclass still has a field of this name.
Info.path = property(_get_path, lambda info, path: vars(info).update(path=path))  # type: ignore[assignment]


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
        model: The model's state_dict. For one of JAX's, the new tree.
        parts: The same for each further model that was loaded.
        extra: The restored `extra`.
        missing: What this rank asked for and did not get.
        unexpected: What the checkpoint holds for the given models and optimizers and no rank wants.
    """

    info: Info
    model: Any = dataclasses.field(repr=False)
    parts: dict[str, Any] = dataclasses.field(repr=False)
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


def info_from(native: _native.Info, blocked: float = 0.0) -> Info:
    """`blocked` is for the timings of a save, of which C++ has seen only a part."""
    nan, timings = native.nan, native.timings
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
        rescued=native.rescued,
        nan=None if nan is None else [qualified(*pair) for pair in nan],
        timings=None if timings is None else Timings(blocked, *timings[1:]),
        diverged=[qualified(*pair) for pair in native.diverged],
        abandoned=native.abandoned,
        in_memory=native.in_memory,
        stripped=native.stripped,
        averaged=native.averaged,
    )


def why_state_is_gone(info: Info) -> str | None:
    if info.stripped:
        return "has been stripped"
    return "is an average" if info.averaged else None


def refuse_without_state(info: Info) -> None:
    if cause := why_state_is_gone(info):
        raise LayoutError(
            f"the checkpoint {info.name!r} {cause}, and so has no optimizer state and no "
            "extra; load its model alone, or resume from another checkpoint"
        )
