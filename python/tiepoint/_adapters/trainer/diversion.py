"""Takes over what the stock Trainer does by a function, which no subclass can override."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

# The replacement of each function, in this thread.
_diversions: dict[Callable[..., Any], contextvars.ContextVar[Callable[..., Any] | None]] = {}


@contextlib.contextmanager
def diverted(holder: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Inside, this thread's calls of `holder.name` go to `replacement`, which is given the stock
    function first. Other threads and later calls get the stock function."""
    if (stock := getattr(holder, name)) not in _diversions:

        @functools.wraps(stock)
        def switch(*given: Any, **named: Any) -> Any:
            other = _diversions[switch].get()
            return other(stock, *given, **named) if other else stock(*given, **named)

        _diversions[switch] = contextvars.ContextVar(name, default=None)
        setattr(holder, name, switch)
    token = _diversions[getattr(holder, name)].set(replacement)
    try:
        yield
    finally:
        token.var.reset(token)
