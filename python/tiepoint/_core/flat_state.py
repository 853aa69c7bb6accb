"""Finds the model in a nested training state, such as DCP and torch.save are given."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from tiepoint._core import layout as _layout
from tiepoint._core.model import without_wrappers
from tiepoint._core.tree import Path, Positions
from tiepoint._errors import UsageError

# In `extra`: the keys that led to the model, so that a DCP reader can put it back there.
MODEL_KEY = "tiepoint.model_key"
# In `extra`: what a tensor was called, where wrappers such as torch.compile had changed its name.
WRAPPED_NAMES = "tiepoint.wrapped_names"
_USUAL_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "module")


def model_path(tensors: Iterable[Path], model_key: str | None) -> Path:
    """The path of the dict that holds the model, given those of all tensors."""
    parents = dict.fromkeys(path[:-1] for path in tensors if isinstance(path[-1], str))
    if model_key is not None:
        named = (path for path in parents if ".".join(map(str, path)) == model_key)
        return next(named, tuple(model_key.split(".")))
    usual = [path for path in parents if 0 < len(path) <= 2 and path[-1] in _USUAL_KEYS]
    usual.sort(key=lambda path: (len(path), _USUAL_KEYS.index(str(path[-1]))))
    if len(usual) > 1 and (len(usual[0]), usual[0][-1]) == (len(usual[1]), usual[1][-1]):
        first, second = (".".join(map(str, path)) for path in usual[:2])
        raise UsageError(f"both {first!r} and {second!r} look like the model; choose by model_key")
    return usual[0] if usual else ()


def split(leaves: Mapping[Path, Any], prefix: Path) -> tuple[dict[str, Any], dict[Any, Any]]:
    """The model's state_dict, and the rest as `extra`. An integer in a path is a list position."""
    model: dict[str, Any] = {}
    extra: dict[Any, Any] = {}
    for path, value in leaves.items():
        if path[:-1] == prefix and isinstance(path[-1], str) and _layout.is_tensor(value):
            model[path[-1]] = value
            continue
        parent = extra
        for key, following in itertools.pairwise(path):
            parent = parent.setdefault(key, Positions() if isinstance(following, int) else {})
        parent[path[-1]] = value
    if model:
        extra[MODEL_KEY] = list(prefix)
    if wrapped := {bare: name for name in model if (bare := without_wrappers(name)) != name}:
        extra[WRAPPED_NAMES] = wrapped
    return model, extra
