"""Keeps the description of each model and its optimizers from one save or snapshot to the next.

1. The framework takes an Imprint of them. Without one, they are described afresh.
2. Unless it matches that of the kept description, they are described into a blueprint. That is
   kept if it reads nothing but the imprint's tensors and options.
3. The blueprint is copied into the call's state. The optimizers' options, the memory on devices and
   the choice of what is copied late are always the call's own.

What is kept holds no model, optimizer or tensor, so it keeps none of their memory alive.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from tiepoint import _native
from tiepoint._core import frameworks
from tiepoint._core.imprint import Imprint
from tiepoint._core.layout import Layout
from tiepoint._core.model import Model, describe
from tiepoint._core.state import Place, StateBuilder
from tiepoint._core.tree import Key, Node
from tiepoint._save.encode import Encoder, Options
from tiepoint._save.gather import Added, Part, add_part
from tiepoint._save.overlap import LateCopy


class KeptParts:
    """The descriptions that one Checkpointer keeps, by part."""

    def __init__(self) -> None:
        self._kept: dict[str, _Kept] = {}

    def add_part(
        self, state: StateBuilder, encoder: Encoder, part: Part, late: LateCopy | None
    ) -> Added:
        """As gather.add_part."""
        # The description is put back only if this call succeeds.
        kept = self._kept.pop(part.name, None)
        choices = part.choices()
        if choices is None or (imprint := _imprint_of(part)) is None:
            return add_part(state, encoder, part, late)
        if kept is not None and kept.choices == choices and kept.matches(imprint):
            description, tensors = kept.description, [imprint.tensors[at] for at in kept.positions]
            description.renew_options(imprint, encoder)
        else:
            model = describe(part.model)
            if not model.follows_imprint():
                return add_part(state, encoder, part._replace(model=model), late)
            description, tensors = _describe(state, encoder, part._replace(model=model))
            positions = description.positions_in(imprint, tensors)
            kept = None
            if positions is not None:
                kept = _Kept(choices, imprint.matcher(), description, positions)
        if late is not None:
            for optimizer in part.optimizers:
                late.add_optimizer(optimizer, description.holder)
        state.include(description.native, description.places, tensors)
        encoder.include(description.aside)
        if kept is not None:
            self._kept[part.name] = kept
        return description.added


def _imprint_of(part: Part) -> Imprint | None:
    imprints = (one.imprint(part.model, part.optimizers) for one in frameworks.in_use())
    return next(filter(None, imprints), None)


class _Holder(Model):
    """What an overlapped copy asks of a model, without the model."""

    def __init__(self, model: Model) -> None:
        super().__init__({})
        self._rewritten = model.rewritten_by_forward()

    def rewritten_by_forward(self) -> Collection[int] | None:
        return self._rewritten


class _Description(NamedTuple):
    native: _native.State
    places: dict[str, list[Place]]
    added: Added
    aside: dict[Key, Node]
    options: list[Options]
    holder: _Holder

    def positions_in(self, imprint: Imprint, tensors: list[Any]) -> list[int] | None:
        """Where the imprint has these tensors. None if it does not vouch for the description."""
        groups = {options.group for options in self.options}
        if not self.added.is_repeatable or groups != imprint.options.keys():
            return None
        by_id = {id(tensor): at for at, tensor in enumerate(imprint.tensors)}
        positions = [by_id.get(id(tensor), -1) for tensor in tensors]
        return None if -1 in positions else positions

    def renew_options(self, imprint: Imprint, encoder: Encoder) -> None:
        """In place, since the entries of a group's parameters share one node."""
        for group, node, path, scope in self.options:
            node.clear()
            node.update(encoder.entries(imprint.options[group], path, scope))


class _Kept(NamedTuple):
    choices: tuple[Any, ...]
    matches: Callable[[Imprint], bool]
    description: _Description
    positions: list[int]


def _describe(state: StateBuilder, encoder: Encoder, part: Part) -> tuple[_Description, list[Any]]:
    """The description, and the tensors that its places count."""
    blueprint = _Blueprint(state)
    own = encoder.for_state(blueprint)
    added = add_part(blueprint, own, part, None)
    places = {part.name: [], **blueprint.places}
    holder = _Holder(part.model.holder())
    description = _Description(blueprint.native, places, added, own.aside, own.options, holder)
    return description, blueprint.alive


class _Blueprint(StateBuilder):
    """Notes where its pieces are, and reaches no memory that belongs to one call."""

    def __init__(self, call: StateBuilder) -> None:
        super().__init__(call.purpose, frameworks.Buffers())
        self._call = call
        self.places: dict[str, list[Place]] = collections.defaultdict(list)
        self._counts: collections.Counter[str] = collections.Counter()
        self._found: list[tuple[int, int | None, str, str]] = []

    def add(self, part: str, name: str, layout: Layout, label: str, **options: Any) -> None:
        self._found = []
        super().add(part, name, layout, label, **options)
        number = self._counts[part]
        self.places[part] += [Place(number, at, *found) for at, found in enumerate(self._found)]
        self._counts[part] += 1

    def read_now(self, tensor: Any, dtype: str, label: str) -> bytes:
        return self._call.read_now(tensor, dtype, label)

    def _memory_of(
        self, local: Any, address: int | None, dtype: str, label: str
    ) -> tuple[int | _native.Memory, bool]:
        self._found.append((len(self.alive) - 1, address, dtype, label))
        return address or 0, False
