"""`steps` for trees whose tensors cannot be filled, as JAX's. A resume makes new trees, and they
have to go into the dicts that the caller gave."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping
from typing import Any

from tiepoint._core import frameworks
from tiepoint._errors import UsageError
from tiepoint._results import Loaded


def check(given: Mapping[str, Any]) -> None:
    """`given` has the arguments `model`, `parts` and `extra`."""
    for name in ("model", "parts", "extra"):
        if frameworks.is_immutable_tree(given[name]) and not isinstance(
            given[name], MutableMapping
        ):
            raise UsageError(
                f"steps() cannot put a resumed state into the {name}, a "
                f'{type(given[name]).__name__}; give a dict such as {{"state": ...}}, and assign '
                "each step's result to it"
            )


def take(given: Mapping[str, Any], loaded: Loaded, extra: dict[Any, Any]) -> None:
    """`extra` is the dict that the load has filled, and that is to replace the caller's values."""
    updated: set[int] = set()

    def kept(old: Any, new: Any) -> Any:
        """Updates a dict in place, as the caller may hold on to it. A dict that was given twice can
        keep only one state."""
        if not isinstance(old, MutableMapping) or id(old) in updated:
            return new
        updated.add(id(old))
        old.update(new)
        return old

    if frameworks.is_immutable_tree(given["model"]):
        kept(given["model"], loaded.model)
    for name, part in (given["parts"] or {}).items():
        if frameworks.is_immutable_tree(part):
            given["parts"][name] = kept(part, loaded.parts[name])
    for key, value in given["extra"].items():
        if frameworks.is_immutable_tree(value):
            extra[key] = kept(value, extra[key])
