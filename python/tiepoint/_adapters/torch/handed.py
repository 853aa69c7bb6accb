"""Tells whether a library's hooks have changed a state_dict that they were shown before a save."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from tiepoint._adapters.torch.tensors import view_of


class Handed:
    """A value as it was when it was handed to the hooks."""

    def __init__(self, value: Any) -> None:
        # They are kept so that their ids stay theirs.
        self._parts = list(self._parts_of(value))
        self._marks = list(map(self._mark, self._parts))

    def is_same(self, value: Any) -> bool:
        return list(map(self._mark, self._parts_of(value))) == self._marks

    @classmethod
    def _parts_of(cls, value: Any) -> Iterator[Any]:
        if not isinstance(value, (dict, list, tuple)):
            yield value
            return
        yield len(value)
        for entry in value.items() if isinstance(value, dict) else value:
            yield from cls._parts_of(entry)

    @staticmethod
    def _mark(part: Any) -> Any:
        if type(part) in (int, str):
            return part
        if not isinstance(part, torch.Tensor):
            return id(part), None
        # To set `data` gives a tensor other memory, and leaves its version.
        return id(part), view_of(part), None if part.is_inference() else part._version
