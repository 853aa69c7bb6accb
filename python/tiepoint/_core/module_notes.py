"""What a state_dict says of each module beside its entries, such as the module's version.

It is stored as Python literals, by the prefix of the module's names. The root's is always there,
which tells a checkpoint that has nothing to say from one that was not asked.
"""

from __future__ import annotations

import ast
from collections.abc import Mapping
from typing import Any

from tiepoint._errors import CorruptionError, LayoutError

# That of every module for which none is stored.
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
