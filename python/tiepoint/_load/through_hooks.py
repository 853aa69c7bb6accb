"""The part of a model's load that goes through its own loading code."""

from __future__ import annotations

from collections.abc import Callable, Collection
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
        unknown: By the name under which the hooks are to see each.
        values: The same for the stored entries that are no tensors.
        misnamed: After the load, the names that the hooks made and that no module took.
        taken: After the load, the places of those of them that the hooks had a use for.
    """

    def __init__(self, part: str) -> None:
        self._part = part
        self.offers: dict[str, Offer] = {}
        self.unknown: dict[str, Unknown] = {}
        self.values: dict[str, Callable[[], Any]] = {}
        self.misnamed: list[str] = []
        self.taken: set[Place] = set()

    def choose_among(self, unwanted: Collection[Place]) -> None:
        """Offers the hooks only tensors that no rank wants, and so none of another pipeline
        stage."""
        self.unknown = {n: one for n, one in self.unknown.items() if one.kept_place in unwanted}

    def hand_over(self, model: Model, rest: Handover) -> list[str]:
        """Adds the offers and values to `rest`, and returns the names that are still missing."""
        offers = self.offers | {name: one.offer for name, one in self.unknown.items()}
        values = {name: finish() for name, finish in self.values.items()}
        missing, unexpected = model.hand_over(rest._replace(offers=offers, values=values))
        # A value is never unexpected: another rank may use it, and this rank cannot tell.
        unexpected = [name for name in unexpected if name not in values]
        self.misnamed = [qualified(self._part, n) for n in unexpected if n not in self.unknown]
        self.taken = {one.kept_place for n, one in self.unknown.items() if n not in unexpected}
        return [qualified(self._part, name) for name in missing]
