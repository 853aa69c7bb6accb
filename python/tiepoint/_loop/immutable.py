"""`steps` for trees whose tensors cannot be changed, as JAX's. A step makes new ones, and so does a
resume. Both have to go into the dicts that the caller gave, or the loop would save stale ones."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from tiepoint._core import frameworks
from tiepoint._errors import UsageError
from tiepoint._results import Loaded


class ImmutableTrees:
    def __init__(self, model: Any, parts: Any, extra: Mapping[Any, Any]) -> None:
        self._model, self._parts, self._extra = model, parts, extra
        for what, given in (("the model", model), ("parts", parts), ("extra", extra)):
            if frameworks.is_immutable_tree(given) and not isinstance(given, MutableMapping):
                raise UsageError(
                    f"steps() cannot put a resumed state into {what}, a {type(given).__name__}; "
                    'give a dict such as {"params": ...}, and assign each step\'s result to it'
                )

    def take(self, loaded: Loaded) -> None:
        """The load itself has seen to `extra`."""
        if frameworks.is_immutable_tree(self._model):
            self._model.update(loaded.model)
        for name, part in (self._parts or {}).items():
            if frameworks.is_immutable_tree(part):
                self._parts[name] = loaded.parts[name]

    def watch(self) -> Callable[[], None]:
        """Before a step. The result raises if the step has not replaced what any step must.

        It checks once.
        """
        before = self._stepped()

        def check() -> None:
            now = self._stepped() if before else {}
            for what in list(before):
                old, new = before.pop(what), now.get(what, [])
                if old and len(old) == len(new) and all(map(operator.is_, old, new)):
                    raise UsageError(
                        f"the step has replaced no array of {what}, so steps() would save the old "
                        "ones for ever; read them from the dict that it was given, and assign the "
                        "step's results to that dict"
                    )

        return check

    def _stepped(self) -> dict[str, list[Any]]:
        stepped = {"the model": list(frameworks.immutable_tensors([self._model, self._parts]))}
        for key, value in self._extra.items():
            stepped[f"extra[{key!r}]"] = list(
                frameworks.immutable_tensors(value, of_optimizers=True)
            )
        return stepped
