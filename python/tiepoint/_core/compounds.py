"""Values that the plain tree has no node for, taken apart into values that it has.

Putting one together imports nothing, and runs neither a constructor nor `__setstate__`, so a
checkpoint cannot choose code to run. The kinds are part of the stored format.
"""

from __future__ import annotations

import argparse
import collections
import enum
import random
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tiepoint._core.tree import DICT_TAGS

PAIRS = "pairs"  # the tag of the dict's class, and then each key and its value
ENUM = "enum"  # module, class, and the member's name or a Flag's number
OBJECT = "object"  # module, class, attributes, and what it holds as a subclass of a container


class Parts(NamedTuple):
    kind: str
    items: list[Any]


def _random(version: int, words: tuple[int, ...], gauss: float | None) -> random.Random:
    generator = random.Random()
    generator.setstate((version, words, gauss))
    return generator


def _bit_generator(state: dict[str, Any]) -> Any:
    kinds = (np.random.MT19937, np.random.PCG64, np.random.PCG64DXSM, np.random.Philox)
    generator: Any = {k.__name__: k for k in (*kinds, np.random.SFC64)}[state["bit_generator"]]()
    generator.state = state
    return generator


def _random_state(state: dict[str, Any]) -> np.random.RandomState:
    generator = np.random.RandomState(_bit_generator(state))
    generator.set_state(state)
    return generator


def _range_of(value: range | slice) -> list[Any]:
    return [value.start, value.stop, value.step]


# By kind: the class, what takes a value apart into items, and what makes a value of the items.
_SIMPLE: dict[str, tuple[type, Callable[[Any], list[Any]], Callable[..., Any]]] = {
    "deque": (collections.deque, lambda v: [list(v), v.maxlen], collections.deque),
    "complex": (complex, lambda v: [v.real, v.imag], complex),
    "bytearray": (bytearray, lambda v: [bytes(v)], bytearray),
    "range": (range, _range_of, range),
    "slice": (slice, _range_of, slice),
    "random.Random": (random.Random, lambda v: list(v.getstate()), _random),
    "numpy.Generator": (
        np.random.Generator,
        lambda v: [v.bit_generator.state],
        lambda state: np.random.Generator(_bit_generator(state)),
    ),
    "numpy.RandomState": (np.random.RandomState, lambda v: [v.get_state(False)], _random_state),
}
KIND_OF = {cls: kind for kind, (cls, _, _) in _SIMPLE.items()}
_DEFAULTDICT = "defaultdict"
_FACTORIES = {None: None} | {f.__name__: f for f in (dict, list, set, int, float)}
_DICTS = {tag: cls for cls, tag in DICT_TAGS.items()}
_BASES = (collections.OrderedDict, dict, list, set, tuple, frozenset, str, int, float, object)
KINDS = {PAIRS, ENUM, OBJECT, _DEFAULTDICT, *_SIMPLE}


def take_apart(value: Any, *, objects: bool) -> Parts | None:
    """None for a value that cannot be put together again. Without `objects`, also None for a value
    that has attributes."""
    cls = type(value)
    if cls in DICT_TAGS:
        return Parts(PAIRS, [DICT_TAGS[cls], *(one for pair in value.items() for one in pair)])
    if cls in KIND_OF:
        return Parts(KIND_OF[cls], _SIMPLE[KIND_OF[cls]][1](value))
    if cls is collections.defaultdict:
        found = [name for name, factory in _FACTORIES.items() if factory is value.default_factory]
        return Parts(_DEFAULTDICT, [found[0], dict(value)]) if found else None
    names = [cls.__module__, cls.__qualname__]
    if _imported(*names) is not cls:
        return None
    if isinstance(value, enum.Enum):
        return Parts(ENUM, [*names, value.name if value.name in cls.__members__ else value.value])
    if (base := _base_of(cls)) is None:
        return None
    attributes = _attributes(value)
    if not objects and (attributes or base is object):
        return None
    # str() would give what the subclass prints.
    contents = None if base is object else "".join(value) if base is str else base(value)
    return Parts(OBJECT, [*names, attributes, contents])


def put_together(kind: str, items: list[Any]) -> Any:
    """Rebuilds a value. If its class is not available, the result is the member's name, the
    contents or the attributes."""
    if kind == PAIRS:
        return _DICTS[items[0]](dict(zip(items[1::2], items[2::2], strict=True)))
    if kind == _DEFAULTDICT:
        return collections.defaultdict(_FACTORIES[items[0]], items[1])
    if kind in _SIMPLE:
        return _SIMPLE[kind][2](*items)
    cls = class_for(kind, *items[:2])
    if cls is None:
        return items[2] if items[-1] is None else items[-1]
    if kind == ENUM:
        return cls[items[2]] if isinstance(items[2], str) else cls(items[2])
    return _new_object(cls, *items[2:])


def class_for(kind: str, module: str, name: str) -> Any:
    """The class of an ENUM or an OBJECT. None unless it is imported, and a save would take it."""
    cls = _imported(module, name)
    if not isinstance(cls, type) or issubclass(cls, enum.Enum) != (kind == ENUM):
        return None
    return cls if kind == ENUM or _base_of(cls) else None


def _imported(module: str, name: str) -> Any:
    found: Any = sys.modules.get(module)
    # getattr would make a lazy module import more.
    for word in name.split("."):
        found = getattr(found, "__dict__", {}).get(word)
    return found


def _base_of(cls: type) -> Any:
    """The built-in class that holds all of an instance's data beside its attributes, or None."""
    if cls is types.SimpleNamespace:
        return object
    # Such objects stand for files, processes or calls, which data must not be able to choose.
    is_standard = cls.__module__.partition(".")[0] in sys.stdlib_module_names
    if hasattr(cls, "__del__") or (is_standard and cls is not argparse.Namespace):
        return None
    # The first class that is not written in Python.
    base = next(c for c in cls.__mro__ if c in _BASES or _is_native(c))
    return base if base in _BASES else None


def _is_native(cls: type) -> bool:
    return isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)


def _slots(cls: type) -> dict[str, Any]:
    return {
        name: member
        for one in cls.__mro__
        if "__slots__" in vars(one)
        for name, member in vars(one).items()
        if isinstance(member, types.MemberDescriptorType)
    }


def _attributes(value: Any) -> dict[str, Any]:
    in_slots = {name: getattr(value, name) for name in _slots(type(value)) if hasattr(value, name)}
    return {**getattr(value, "__dict__", {}), **in_slots}


def _new_object(cls: type, attributes: dict[str, Any], contents: Any) -> Any:
    base = _base_of(cls)
    if base is object:
        value = cls() if cls is types.SimpleNamespace else object.__new__(cls)
    else:
        value = base.__new__(cls, contents)
        if issubclass(base, (dict, list, set)):
            base.__init__(value, contents)
    slots = _slots(cls)
    for name, attribute in attributes.items():
        if name in slots:
            slots[name].__set__(value, attribute)
        else:
            vars(value)[name] = attribute
    return value
