"""What a state_dict says of each module beside its entries, such as the module's version.

It is stored as Python literals, by the prefix of the module's names. The root's is always there,
which tells a checkpoint that has nothing to say from one that was not asked.
"""

from __future__ import annotations

import ast
import collections
from collections.abc import Mapping
from typing import Any

from tiepoint._errors import CorruptionError, LayoutError

# The notes of every module for which none are stored.
USUAL = {"version": 1}


def _parsed(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return None


def is_storable(fields: Mapping[Any, Any]) -> bool:
    is_version = fields.keys() == USUAL.keys() and type(fields["version"]) is int
    return is_version or _parsed(repr(fields)) == fields


def encode(by_prefix: Mapping[str, Any] | None) -> dict[str, str]:
    if by_prefix is None:
        return {}
    notes = {prefix: repr(fields) for prefix, fields in by_prefix.items() if fields != USUAL}
    for prefix in notes:
        if not is_storable(by_prefix[prefix]):
            raise LayoutError(
                f"the metadata of {prefix[:-1] or 'the model'!r} holds more than Python's "
                "literals; keep the rest in get_extra_state()"
            )
    return {"": repr(USUAL)} | notes


def decode(notes: Mapping[str, str]) -> dict[str, Any] | None:
    by_prefix = {prefix: _parsed(text) for prefix, text in notes.items()}
    if wrong := [prefix for prefix, fields in by_prefix.items() if not isinstance(fields, dict)]:
        raise CorruptionError(f"the metadata of the module {wrong[0][:-1]!r} cannot be read")
    return by_prefix or None


def attached(state_dict: dict[str, Any], notes: Mapping[str, str]) -> dict[str, Any]:
    """The state_dict with the notes where load_state_dict looks, if it needs any of them."""
    by_prefix = decode(notes) or {}
    # BatchNorm has a version, but needs no note where the state_dict has its statistics.
    if all(one == USUAL or f"{at}running_mean" in state_dict for at, one in by_prefix.items()):
        return state_dict
    result = collections.OrderedDict(state_dict)
    vars(result)["_metadata"] = {prefix[:-1]: fields for prefix, fields in by_prefix.items()}
    return result


def renamed(by_prefix: dict[str, Any], stored_names: Mapping[str, str]) -> dict[str, Any]:
    """The notes for a model whose entries are stored under other names, given by `stored_names`."""
    moved = {}
    for name, stored in stored_names.items():
        while name != stored and name and stored:
            name, stored = (text[: text.rstrip(".").rfind(".") + 1] for text in (name, stored))
            moved[name] = by_prefix.get(stored, USUAL)
    return by_prefix | moved
