"""The part of a model's load that goes through its own loading code."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from tiepoint._core.model import Handover, Model, Offer
from tiepoint._results import qualified

# A part, and a name in it.
Place = tuple[str, str]


class Unknown(NamedTuple):
    """A stored tensor that has none of the model's names, and that a hook may rename."""

    stored_name: str
    kept_place: Place
    offer: Offer


class ThroughHooks:
    """What one model's hooks are to be offered, and what they took.

    Attributes:
        offers: For the model's own names.
        absent: Its own names for which the checkpoint has nothing, unless a hook makes it.
        unknown: By the name under which the hooks are to see each.
        taken: After the load, the places of those of them that the hooks had a use for.
    """

    def __init__(self, part: str) -> None:
        self._part = part
        self.offers: dict[str, Offer] = {}
        self.absent: list[str] = []
        self.unknown: dict[str, Unknown] = {}
        self.taken: set[Place] = set()

    def choose_among(self, unwanted: Collection[Place]) -> None:
        """Keeps what other ranks load, as the stages of a pipeline do, from the hooks."""
        self.unknown = {n: one for n, one in self.unknown.items() if one.kept_place in unwanted}

    def hand_over(
        self,
        model: Model,
        left: Collection[str],
        metadata: Callable[[], Mapping[str, Any] | None],
        is_strict: bool,
    ) -> list[str]:
        """Returns the names that are still missing."""
        offers = self.offers | {name: one.offer for name, one in self.unknown.items()}
        missing, unexpected = model.hand_over(Handover(offers, left, metadata, is_strict))
        # What a hook has renamed to no purpose cannot be traced back to its stored name.
        if set(unexpected) <= self.unknown.keys():
            self.taken = {one.kept_place for n, one in self.unknown.items() if n not in unexpected}
        # With all of its own names on offer, a model lacks only what its hooks chose to drop.
        return [qualified(self._part, name) for name in missing] if self.absent else []
