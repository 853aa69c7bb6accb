"""Checks of what callers pass, so that a mistake is named before C++ sees it."""

from __future__ import annotations

import datetime
import fnmatch
import numbers
import operator
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

from tiepoint import _native
from tiepoint._core import dtypes as _dtypes, frameworks
from tiepoint._core.state import STATE_PART
from tiepoint._core.tree import RESERVED_KEYS
from tiepoint._errors import UsageError, warn

Target = str | os.PathLike[str]
Transport = Literal["auto", "grpc"]
Rename = Mapping[str, str] | Callable[[str], str] | None
Patterns = str | Iterable[str]


def text(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise UsageError(f"{what} must be a string, not {value!r}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise UsageError(f"{what} is not valid Unicode: {value!r}") from None
    return value


def integer(value: Any, what: str, low: int, high: int) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or not low <= number <= high:
        raise UsageError(f"{what} must be an integer from {low} to {high}, not {value!r}")
    return number


def seconds(value: object) -> float | None:
    if value is None:
        return None
    if not isinstance(value, numbers.Real) or not float(value) > 0:
        raise UsageError(f"timeout must be a positive number of seconds, not {value!r}")
    return float(value)


def choice(value: object, what: str, *options: str) -> str:
    if not isinstance(value, str) or value not in options:
        raise UsageError(f"{what} must be {' or '.join(map(repr, options))}, not {value!r}")
    return value


def float_dtype(dtype: Any) -> str:
    """The name of a dtype that is given as that of any framework, or as text."""
    is_scalar_type = isinstance(dtype, type) and hasattr(dtype, "dtype")
    name = dtype.__name__ if is_scalar_type else str(dtype).rpartition(".")[2]
    name = _dtypes.FROM_STORED_NAME.get(name.upper().replace("FP", "F"), name)
    if not _dtypes.is_plain_float(name):
        raise UsageError(f"dtype must be float16, bfloat16, float32 or float64, not {dtype!r}")
    return name


def mapping(value: Any, what: str) -> Mapping[Any, Any]:
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise UsageError(f"{what} must be a dict, not a {type(value).__name__}")
    return value


def extra(value: Any) -> Mapping[Any, Any]:
    given = mapping(value, "extra")
    if reserved := [key for key in RESERVED_KEYS if key in given]:
        raise UsageError(f"the key {reserved[0]!r} of extra is reserved; choose another")
    return given


def target(value: Target) -> str:
    if not isinstance(value, (str, os.PathLike)) or not os.fspath(value):
        raise UsageError(f"the target must be a folder, or a grpc:// or s3:// URL, not {value!r}")
    name = os.fsdecode(value)
    if name.startswith("~"):
        name = os.fsdecode(_native.expand_home(os.fsencode(name)))
        if name.partition("/")[0] == "~":
            warn(
                f"{name!r} is a run in a folder named '~' in {os.getcwd()!r}, so that is used; "
                "move it to your home folder"
            )
    # The process may change its working directory later.
    return name if ":/" in name else os.path.join(os.getcwd(), name)


def connect_options(timeout: float, transport: str, token: str | None) -> _native.ConnectOptions:
    limit = seconds(timeout)
    if limit is None:
        raise UsageError("timeout must be a positive number of seconds, not None")
    grpc_only = choice(transport, "transport", "auto", "grpc") == "grpc"
    return _native.ConnectOptions(limit, grpc_only, text(token or "", "token"))


def set_retention(
    options: _native.JobOptions,
    keep_last: int | None,
    keep_best: int | None,
    best_metric: str | None,
    best_mode: str,
    keep_every: int | None,
    keep_state: int | None,
) -> None:
    if keep_last is not None:
        options.keep_last = integer(keep_last, "keep_last", 1, 2**31 - 1)
    if keep_best is not None:
        options.keep_best = integer(keep_best, "keep_best", 1, 2**31 - 1)
    if keep_every is not None:
        options.keep_every = integer(keep_every, "keep_every", 1, 2**63 - 1)
    if keep_state is not None:
        options.keep_state = integer(keep_state, "keep_state", 1, 2**31 - 1)
    options.best_metric = text(best_metric or "", "best_metric")
    options.best_is_highest = choice(best_mode, "best_mode", "min", "max") == "max"


def set_schedule(options: _native.JobOptions, save_every: object, stop_on: object) -> None:
    if isinstance(save_every, datetime.timedelta):
        options.save_every_seconds(save_every.total_seconds())
    elif save_every is not None:
        what = "save_every, unless it is a timedelta,"
        options.save_every_steps = integer(save_every, what, 1, 2**63 - 1)
    signals = stop_on if isinstance(stop_on, (list, tuple, set, frozenset)) else [stop_on]
    options.stop_on = [integer(one, "a signal in stop_on", 1, 64) for one in signals]


def matcher(patterns: Patterns, what: str) -> Callable[[str], bool]:
    """Whether a name is one of `patterns`, or matches one as a shell would."""
    if not isinstance(patterns, Iterable):
        raise UsageError(f"{what} must be a list of patterns, not {patterns!r}")
    exact = {patterns} if isinstance(patterns, str) else {text(p, what) for p in patterns}
    if not exact:
        return exact.__contains__
    expression = re.compile("|".join(map(fnmatch.translate, exact)))
    return lambda name: name in exact or expression.match(name) is not None


def renamed(names: Iterable[str], rename: Rename) -> dict[str, str]:
    """The new name for each of `names`."""
    if rename is None:
        return {name: name for name in names}
    if not isinstance(rename, Mapping) and not callable(rename):
        raise UsageError(f"rename must be a dict or a function, not {rename!r}")
    old_names: dict[str, str] = {}
    for name in names:
        new = rename.get(name, name) if isinstance(rename, Mapping) else rename(name)
        if old_names.setdefault(text(new, f"what rename gives for {name!r}"), name) != name:
            raise UsageError(f"rename gives {new!r} for both {old_names[new]!r} and {name!r}")
    return {old: new for new, old in old_names.items()}


def models(model: Any, optimizer: Any, parts: Any) -> dict[str, tuple[Any, list[Any]]]:
    """Each model with its optimizers, by part. The main model's part is ""."""
    given = {} if model is None and optimizer is None else {"": (model, optimizer)}
    for part, value in mapping(parts, "parts").items():
        if text(part, "a part's name") in ("", STATE_PART):
            raise UsageError(f"a part cannot be named {part!r}; choose another name")
        is_pair = isinstance(value, tuple)
        if is_pair and frameworks.is_immutable_tree(value):
            is_pair = len(value) == 2 and value[1] is None
        if is_pair and len(value) != 2:
            raise UsageError(f"parts[{part!r}] must be a model or (model, optimizer)")
        given[part] = value if is_pair else (value, None)
    result = {}
    for part, (one_model, optimizers) in given.items():
        if not isinstance(optimizers, (list, tuple)):
            optimizers = [] if optimizers is None else [optimizers]
        if one_model is None and optimizers:
            raise UsageError("an optimizer takes its parameters' names from its model; give both")
        result[part] = one_model, list(optimizers)
    return result
