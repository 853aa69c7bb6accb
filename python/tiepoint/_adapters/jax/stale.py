"""Notices a loop that keeps its state where `steps` cannot see it.

A step makes new arrays, and so does a resume. A loop that puts them only into its own variables
would have the old ones saved for ever, or would go on from the state before the resume.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping
from typing import Any

from tiepoint._adapters.jax import arrays, trees
from tiepoint._core import frameworks
from tiepoint._errors import UsageError, listing, warn

_ADVICE = (
    "read the state from the dicts or modules that steps() was given, and put each step's results "
    "back into them"
)
# The field in which each library's nodes count the updates.
_COUNTERS = {"optax": "count", "flax": "step"}


class Watch:
    """Made before a step, and called after it. `given` is what `steps` reads, by argument."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given = given
        self._needed, self._usual = self._arrays()
        self._updates = max(_counts(list(given.values())), default=0)

    def __call__(self) -> None:
        needed, usual = self._arrays()
        if stale := _unchanged(self._needed, needed):
            raise UsageError(
                f"the step has replaced no array of {stale[0]}, so steps() would save the old ones "
                f"for ever; {_ADVICE}"
            )
        if (updates := max(_counts(list(self._given.values())), default=0)) < self._updates:
            raise UsageError(
                f"the state had {self._updates} updates before the step and has {updates} now, so "
                f"the step has not gone on from the resumed one; {_ADVICE}"
            )
        if stale := _unchanged(self._usual, usual):
            warn(
                f"the step has replaced no array of {listing(stale)}; unless that is frozen, "
                + _ADVICE
            )

    def _arrays(self) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        """By label, those that any step replaces, and those that may also be frozen."""
        model, optimizer, parts, extra = map(
            self._given.get, ("model", "optimizer", "parts", "extra")
        )
        needed = {"the model": _arrays_in([model, parts]), "the optimizer": _arrays_in(optimizer)}
        for key, value in (extra or {}).items():
            states = [
                node for node in trees.nodes_in(value) if "optax" in frameworks.libraries_of(node)
            ]
            needed[f"extra[{key!r}]"] = _arrays_in(states)
        usual = {
            f"{name}[{key!r}]": _arrays_in(value)
            for name, given in (("model", model), ("parts", parts), ("extra", extra))
            for key, value in (given.items() if isinstance(given, Mapping) else ())
            # A lone array, such as a base key, is often a constant.
            if not arrays.is_array(value)
        }
        return needed, usual


def _arrays_in(value: Any) -> list[Any]:
    return list(filter(arrays.is_array, trees.nodes_in(value)))


def _unchanged(before: Mapping[str, list[Any]], now: Mapping[str, list[Any]]) -> list[str]:
    return [
        label
        for label, old in before.items()
        if old and len(old) == len(now.get(label, ())) and all(map(operator.is_, old, now[label]))
    ]


def _counts(value: Any) -> Iterator[int]:
    for node in trees.nodes_in(value):
        for library in _COUNTERS.keys() & frameworks.libraries_of(node):
            fields = getattr(node, "_fields", None) or getattr(node, "__dataclass_fields__", ())
            count: Any = getattr(node, _COUNTERS[library]) if _COUNTERS[library] in fields else None
            if type(count) is int or (arrays.is_array(count) and count.shape == ()):
                yield int(count)
