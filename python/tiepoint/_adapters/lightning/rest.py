"""All of a checkpoint but its models and optimizers: a pickle, as Lightning itself would write it.

Large and sharded tensors, such as a callback's average of the weights, are stored beside the
pickle, which has a reference in the place of each.
"""

from __future__ import annotations

import copy
import io
from collections.abc import Callable, Container, Mapping
from typing import Any

import torch
from lightning.fabric.utilities.cloud_io import _load as load_stock_file

from tiepoint._core import layout as _layout
from tiepoint.integration import warn

FILE = "lightning.pt"
# The key in `extra` of the tensors.
TENSORS = "lightning"
# In the pickle: for each reference, the model's name of a tensor with that sharding, or None.
_REFERENCES = "tiepoint.references"
_LARGE_BYTES = 1 << 16
# LightningCLI reads these from the pickle alone.
_STAY_WHOLE = ("hyper_parameters",)


def is_sharded(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not _layout.is_whole(value)


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """With `change` applied to its leaves. Only the containers around a change are copied."""
    if not (isinstance(value, (dict, list)) or type(value) is tuple):
        return change(value)
    entries = value.items() if isinstance(value, dict) else enumerate(value)
    changed = {key: new for key, old in entries if (new := _mapped(old, change)) is not old}
    if not changed:
        return value
    result: Any = list(value) if type(value) is tuple else copy.copy(value)
    for key, new in changed.items():
        result[key] = new
    return tuple(result) if type(value) is tuple else result


def _is_large(value: Any) -> bool:
    is_plain = type(value) is torch.Tensor and value.layout == torch.strided and not value.is_meta
    return (
        is_plain
        and value.is_floating_point()
        and value.is_contiguous()
        and not value.requires_grad
        and value.nbytes >= _LARGE_BYTES
    )


def _sharding(tensor: Any) -> Any:
    return tensor.shape, getattr(tensor, "device_mesh", None), getattr(tensor, "placements", None)


def pack(
    rest: dict[str, Any], models: Mapping[str, Any], *, is_first: bool, takes_large: bool
) -> tuple[dict[str, bytes], dict[str, Any]]:
    """This rank's files and tensors. As in Lightning, the first rank's whole tensors count.

    `models` has the saved models' tensors, by names that `unpack` will be given too.
    """
    like = {_sharding(value): name for name, value in models.items() if is_sharded(value)}
    references: dict[int, str] = {}
    tensors: dict[str, dict[str, Any]] = {"sharded": {}, "whole": {}}

    def refer(value: Any) -> Any:
        if not (is_sharded(value) or (is_first and takes_large and _is_large(value))):
            return value
        if id(value) not in references:
            kind = "sharded" if is_sharded(value) else "whole"
            references[id(value)] = f"tiepoint.{kind}.{len(tensors[kind])}"
            tensors[kind][references[id(value)]] = value
        return references[id(value)]

    rest = {key: one if key in _STAY_WHOLE else _mapped(one, refer) for key, one in rest.items()}
    taken = tensors["sharded"] | tensors["whole"]
    if not is_first:
        return {}, taken
    rest[_REFERENCES] = {key: (like.get(_sharding(t)), t.dtype) for key, t in taken.items()}
    torch.save(rest, contents := io.BytesIO())
    return {FILE: contents.getvalue()}, taken


def _without(rest: dict[str, Any], references: Container[str]) -> dict[str, Any]:
    """Drops each callback's state, and each other entry, that has lost a tensor to a strip."""
    dropped = []
    callbacks = rest.get("callbacks")
    for entries in (callbacks if isinstance(callbacks, dict) else {}, rest):
        for key, one in list(entries.items()):
            if _mapped(one, lambda v: None if type(v) is str and v in references else v) is not one:
                dropped.append(key)
                del entries[key]
    warn(f"the checkpoint has no training state, so {dropped} cannot be restored")
    return rest


def unpack(
    contents: bytes,
    models: Mapping[str, Any],
    fill: Callable[[dict[str, Any]], Mapping[str, Any] | None],
    map_location: Any,
    weights_only: bool | None,
) -> dict[str, Any]:
    """`fill` reads tensors, or gives None if they are gone. One that was sharded as a tensor of
    `models` is so again."""
    rest: dict[str, Any] = load_stock_file(io.BytesIO(contents), map_location, weights_only)
    wanted = {
        key: torch.empty_like(models[like], dtype=dtype) if is_sharded(models.get(like)) else None
        for key, (like, dtype) in rest.pop(_REFERENCES, {}).items()
    }
    if not wanted:
        return rest
    if (tensors := fill(wanted)) is None:
        return _without(rest, wanted)
    whole: dict[str, Any] = _mapped(rest, lambda v: tensors.get(v, v) if type(v) is str else v)
    return whole
