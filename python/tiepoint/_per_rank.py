"""PerRank: a value that differs between ranks on purpose."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any, Generic, Literal, TypeVar

from tiepoint._errors import UsageError

T = TypeVar("T")


class PerRank(Generic[T]):
    """Marks a value in `extra` that differs between ranks, such as RNG state or a data loader.

    Ranks with the same `key` must give the same value. The key defaults to the rank; a data
    loader's is its data-parallel rank. A load fails if the ranks' keys are not those that were
    saved, unless `on_resize="keep"`, which keeps the given value.

    Attributes:
        value: What is saved, and after a load what was saved under this key.
        saved: After a load, the value of every saved key. Each is read when it is asked for.
    """

    def __init__(
        self,
        value: T,
        *,
        key: int | str | None = None,
        on_resize: Literal["error", "keep"] = "error",
    ) -> None:
        if on_resize not in ("error", "keep"):
            raise UsageError(f"on_resize must be 'error' or 'keep', not {on_resize!r}")
        if key is not None and not isinstance(key, str):
            if not hasattr(key, "__index__"):
                raise UsageError(f"a PerRank's key must be an integer or a string, not {key!r}")
            key = operator.index(key)
        self.value = value
        self.key = key
        self.on_resize = on_resize
        self.saved: Mapping[int | str, Any] = {}

    def __repr__(self) -> str:
        return f"PerRank({self.value!r}, key={self.key!r}, on_resize={self.on_resize!r})"
