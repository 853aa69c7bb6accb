"""The methods that a Trainer's subclass overrides to save and load state of its own."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import transformers

from tiepoint._adapters.trainer.diversion import diverted


def overrides(classes: Iterable[type], *names: str) -> list[Any]:
    """The methods of these names in a Trainer's classes, other than transformers' and ours."""
    return [
        vars(kind)[name]
        for kind in classes
        for name in names
        if name in vars(kind) and not kind.__module__.startswith(("transformers.", "tiepoint."))
    ]


def extend(classes: Iterable[type], name: str) -> bool:
    """Whether there are overrides, and each calls the method that it inherits."""
    codes = [getattr(inspect.unwrap(one), "__code__", None) for one in overrides(classes, name)]
    return bool(codes) and all(code and name in code.co_names for code in codes)


def after(part: type, trainer: Any) -> tuple[type, ...]:
    classes = type(trainer).__mro__
    return classes[classes.index(part) + 1 :]


def is_run(part: type, trainer: Any, name: str) -> bool:
    """Whether a subclass's method of this name is called, in front of `part`'s or around it."""
    classes = type(trainer).__mro__
    return bool(overrides(classes[: classes.index(part)], name)) or extend(
        after(part, trainer), name
    )


def run_around(ours: Callable[[], None], part: type, trainer: Any, name: str, *given: Any) -> None:
    """Calls `ours` in place of the stock method `name`, which `part` overrides. The classes between
    the two still do what they add to it. One that replaces it is replaced in turn."""
    if extend(after(part, trainer), name):
        with diverted(transformers.Trainer, name, lambda *_, **__: ours()):
            getattr(super(part, trainer), name)(*given)
    else:
        ours()
