"""What a cast of a whole stored model makes of each tensor. convert/cast_rule.h has the rule."""

from __future__ import annotations

from collections.abc import Iterable

from tiepoint import _native
from tiepoint._core import dtypes as _dtypes, frameworks
from tiepoint._errors import UsageError
from tiepoint._load.source import Source


def ask_classes(source: Source, parts: Iterable[str], dtype: str) -> dict[str, list[str]]:
    """For each part whose config names a class that an installed library has: the names that must
    stay in float32."""
    asked = {}
    for part in parts if _dtypes.ITEM_SIZE[dtype] == 2 else ():
        shapes = {name: tensor.shape for name, tensor in source.tensors[part].items()}
        if (names := frameworks.float32_of_class(source.config(part), shapes, dtype)) is not None:
            asked[part] = names
    return asked


def dtypes_for(source: Source, part: str, dtype: str) -> dict[str, str]:
    """By the names of the part's own tensors."""
    is_recorded = source.checkpoint.declares_float32(part)
    asked = {} if is_recorded else ask_classes(source, [part], dtype)
    planned = _native.plan_cast(source.checkpoint, part, _dtypes.STORED_NAME[dtype], asked)
    if planned is None:
        raise UsageError(
            f"the class in the config.json of {source.info.name!r} may need some tensors in "
            "float32, and no installed library knows it; install transformers or diffusers, or "
            "load without dtype= and cast the tensors yourself"
        )
    return {name: _dtypes.FROM_STORED_NAME.get(one, one) for name, one in planned.items()}
