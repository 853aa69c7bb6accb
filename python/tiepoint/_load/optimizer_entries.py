"""A model's optimizer state in the plain tree, as one rank is to see it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from tiepoint._core import tree as _tree
from tiepoint._core.tree import IDLE_STATE, OPTIMIZER_KEY, OPTIMIZER_RECORD_KEY, Node
from tiepoint._load.source import Source

# In the record of an optimizer that is not stored by name.
WHOLE = "state_dict"
WITHOUT_IT = "load without the optimizer"


class Entries(Mapping[str, Node]):
    """By parameter name. Each has "options" and "state". Looking one up refuses it if it differed
    between the ranks, and none of those is this one.

    Attributes:
        stored: The entries as they are stored.
    """

    def __init__(self, source: Source, part: str) -> None:
        self.part = part
        self.stored = source.reserved(OPTIMIZER_KEY, part)
        self._source = source
        self._seen: dict[str, Node] = {}

    def __contains__(self, name: object) -> bool:
        return name in self.stored

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)

    def __getitem__(self, name: str) -> Node:
        if name not in self._seen:
            entry = self.stored[name]
            unused = IDLE_STATE if "state" in entry else None
            seen = {key: self.field(name, key) for key in entry if key != unused}
            self._seen[name] = {"state": seen.pop(IDLE_STATE, {})} | seen
        return self._seen[name]

    def field(self, name: str, key: str) -> Node:
        # Only a per-rank value is a tuple here.
        if type(node := self.stored[name][key]) is not tuple:
            return node
        path = (OPTIMIZER_KEY, self.part, name, key)
        node, is_own = self._source.own(node, path)
        if not is_own:
            raise self._source.other_layout(_tree.label_of(path), WITHOUT_IT)
        return node


def record_of(source: Source, part: str, number: int) -> tuple[Node, bool]:
    """What was saved about the optimizer at that position, as Source.own gives it."""
    records: Node = source.reserved(OPTIMIZER_RECORD_KEY, part)
    return source.own(records.get(number, {}), (OPTIMIZER_RECORD_KEY, part, number))


def whole_beyond(source: Source, part: str, count: int) -> list[int]:
    """The positions from `count` on of the optimizers that this rank saved whole."""
    records: Node = source.reserved(OPTIMIZER_RECORD_KEY, part)
    found = {number: record_of(source, part, number) for number in records if number >= count}
    return [
        number
        for number, (record, is_own) in found.items()
        if WHOLE in record and (is_own or not source.has_same_ranks)
    ]
