"""What a pickle's objects are read as, and the plain values that the common ones stand for."""

from __future__ import annotations

import _compat_pickle
import datetime
import fractions
import os
import sys
import uuid
import zoneinfo
from collections.abc import Callable
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any, ClassVar

import numpy as np

_LONGEST_RANGE = 1 << 20


class Record:
    """What a pickle asked to be called or constructed."""

    name: ClassVar[str]
    is_attribute: ClassVar[bool] = False
    is_call = False
    arguments: tuple[Any, ...]
    entries: list[tuple[Any, Any]]
    items: list[Any]
    state: Any

    def __new__(cls, *arguments: Any, **_: Any) -> Record:
        record = super().__new__(cls)
        record.arguments, record.entries, record.items, record.state = arguments, [], [], None
        return record

    def __init__(self, *_: Any) -> None:
        # A pickle makes an ordinary object with __new__ alone.
        self.is_call = True

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries.append((key, value))

    def append(self, item: Any) -> None:
        self.items.append(item)

    add = append


class Opaque:
    """An object that only its own code could rebuild."""

    def __init__(self, name: str) -> None:
        self.name = name


def stand_in(module: str, name: str) -> Any:
    """What a pickle is given for a class or function that it names."""
    # Protocol 2, which torch.save uses, has the names of Python 2.
    renamed = _compat_pickle.IMPORT_MAPPING.get(module, module), name
    full_name = ".".join(_compat_pickle.NAME_MAPPING.get((module, name), renamed))
    if full_name == "builtins.getattr":
        return _attribute
    if full_name == "copyreg._reconstructor":
        return _reconstructed
    return type("Record", (Record,), {"name": full_name})


def _attribute(owner: Any, name: str) -> type:
    """A class within a class, a method, or an enum's member as early Python 3.11 pickles it."""
    full_name = f"{getattr(owner, 'name', type(owner).__name__)}.{name}"
    return type("Record", (Record,), {"name": full_name, "is_attribute": isinstance(owner, type)})


def _reconstructed(kind: type[Record], _: Any, contents: Any) -> Record:
    """An ordinary object under protocols 0 and 1."""
    record = Record.__new__(kind)
    if isinstance(contents, dict):
        record.entries += contents.items()
    elif contents is not None:
        record.arguments = (contents,)
    return record


def plain_class(kind: Any) -> Any:
    """For a name that was not called."""
    module, _, name = kind.name.rpartition(".")
    if kind.is_attribute and name.isupper():
        return name
    if module == "numpy" and name in (types := {t.__name__: t for t in np.sctypeDict.values()}):
        return types[name]
    return Opaque(kind.name)


def plain_object(record: Record, of: Callable[[Any], Any]) -> Any:
    """The plain value, or an Opaque. `of` reads what the record holds."""
    module, _, name = record.name.rpartition(".")
    library, given, state = module.partition(".")[0], record.arguments, record.state
    if library == "pathlib" and name.endswith("Path"):
        return _path(name, given)
    if name.endswith("Namespace") and not given and isinstance(state or {}, dict):
        return of(dict(record.entries) | (state or {}))
    if library == "omegaconf" and isinstance(state, dict) and state.keys() & {"_content", "_val"}:
        return of(state.get("_content", state.get("_val")))
    if library == "datetime":
        return _time(record, of)
    if _is_dict(record):
        return of(dict(record.entries))
    match record.name, given:
        case "collections.deque", _:
            return of([*(given[0] if given else ()), *record.items])
        case "builtins.range", _:
            numbers = range(*given)
            return Opaque("a very long range") if numbers[_LONGEST_RANGE:] else list(numbers)
        case "builtins.bytearray", _:
            return given[0].encode("latin1") if len(given) == 2 else b"".join(of(given))
        case "builtins.complex", (float(real), float(imaginary)):
            return np.complex128(complex(real, imaginary))
        case "decimal.Decimal" | "fractions.Fraction", (str(text),):
            return text
        case "fractions.Fraction", (int(numerator), int(denominator)):
            return str(fractions.Fraction(numerator, denominator))
        case "uuid.UUID", _:
            return str(uuid.UUID(int=state["int"]))
        case "torch.device", _:
            return ":".join(map(str, given))
        case "numpy.dtype", (str(code), *_) if code[0] in "biufc":
            return np.dtype(code).newbyteorder(state[1])
        case _, (value,) if _is_enum(record):
            return of(value)
    return Opaque(record.name)


def _path(kind: str, parts: tuple[str, ...]) -> str | bytes:
    text = str(PureWindowsPath(*parts) if "Windows" in kind else PurePosixPath(*parts))
    try:
        text.encode()
    except UnicodeEncodeError:
        return os.fsencode(text)
    return text


def _is_dict(record: Record) -> bool:
    """Whether it is a dict whose class adds no state, as those with access by attribute do."""
    state, keys = record.state or {}, {key for key, _ in record.entries}
    return (
        (bool(keys) or record.name.endswith((".AttributeDict", ".EasyDict")))
        and not record.arguments
        and isinstance(state, dict)
        and all(key in keys or str(key).startswith("__") for key in state)
    )


def _is_enum(record: Record) -> bool:
    """Whether it is as an enum's member is pickled: a class called with a value, and no more."""
    return (
        record.is_call
        and record.name.rpartition(".")[2].lstrip("_")[:1].isupper()
        and record.name.partition(".")[0] not in sys.stdlib_module_names - {"http", "signal"}
        and isinstance(record.arguments[0], (str, int, float, tuple, type(None)))
        and not (record.entries or record.items or record.state)
    )


def _time(record: Record, of: Callable[[Any], Any]) -> Any:
    given = record.arguments
    if record.name == "datetime.timedelta":
        return datetime.timedelta(*given).total_seconds()
    kinds: dict[str, Any] = {
        f"datetime.{kind.__name__}": kind
        for kind in (datetime.date, datetime.time, datetime.datetime)
    }
    zones = [_zone(zone) for zone in given[1:]]
    if record.name not in kinds or None in zones:
        return Opaque(record.name)
    return kinds[record.name](of(given[0]), *zones).isoformat()


def _zone(record: Record) -> datetime.tzinfo | None:
    match record.name, record.arguments:
        case "datetime.timezone", (offset, *_):
            return datetime.timezone(datetime.timedelta(*offset.arguments))
        case "pytz._UTC", _:
            return datetime.timezone.utc
        case "zoneinfo.ZoneInfo._unpickle", (key, _):
            try:
                return zoneinfo.ZoneInfo(key)
            except zoneinfo.ZoneInfoNotFoundError:
                return None
    return None
