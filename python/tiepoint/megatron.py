"""Megatron Core's sharded state dicts, saved and loaded as its dist_checkpointing does.

A ShardedTensor is stored whole under its `key`: in the model, or in `extra` if it is an
optimizer's. ShardedObjects, and the first rank's other values, go in `extra` too. With a `config`,
the model's files get the names that transformers publishes.
"""

from __future__ import annotations

import concurrent.futures
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import megatron.core
import torch
from megatron.core.dist_checkpointing import mapping

from tiepoint import Checkpointer, Info, LayoutError, Shard
from tiepoint._adapters.megatron.names import ToPublished
from tiepoint._adapters.torch.tensors import dtype_name, dtype_named
from tiepoint._core import versions as _versions
from tiepoint._errors import listing
from tiepoint._names.publisher import as_json
from tiepoint._shard import Shape

__all__ = ["load", "save", "save_async"]

_versions.require(megatron.core)

_Shards = dict[str, list[Shard]]
_ABSENT: Any = object()
_DTYPES_KEY = "tiepoint.dtypes:"


@dataclasses.dataclass
class _Built:
    """A ShardedTensorFactory, with what it has made."""

    factory: Any
    made: Any


_SHARDED = (mapping.ShardedBase, mapping.LocalNonpersistentObject, _Built)


def save(checkpointer: Checkpointer, name: str, sharded: Mapping[str, Any], **options: Any) -> Info:
    """Checkpointer.save of a sharded state dict, which takes the place of `model` and `extra`."""
    return checkpointer.save(name, **_to_save(checkpointer, sharded, options))


def save_async(
    checkpointer: Checkpointer, name: str, sharded: Mapping[str, Any], **options: Any
) -> concurrent.futures.Future[Info]:
    """The same for Checkpointer.save_async."""
    return checkpointer.save_async(name, **_to_save(checkpointer, sharded, options))


def load(
    checkpointer: Checkpointer,
    name: str | Info,
    sharded: Mapping[str, Any],
    *,
    strict: bool = True,
    cast: bool = False,
    timeout: float | None = None,
) -> dict[str, Any]:
    """Fills the ShardedTensors in place, and returns the plain state dict, with all saved values.

    Args:
        strict: Refuse a tensor or an object that the checkpoint lacks, and a model's tensor that no
            rank wants. Otherwise what is lacking keeps its given value.
    """
    with checkpointer.preparing():
        tree = _built(dict(sharded))
        tensors = list(_find(mapping.ShardedTensor, tree))
        keys = dict.fromkeys(one.unique_key for one in _find(mapping.ShardedObject, tree))
    wanted = {"common": None} | ({"objects": keys} if keys else {})
    found = checkpointer.load(name, extra=wanted, timeout=timeout)
    with checkpointer.preparing():
        if (shapes := found.extra.get("shapes")) is None:
            raise LayoutError(f"tiepoint.megatron did not save {found.info.name!r}; use `load`")
        objects = {
            k: _with_keys(held[0], _from_text) for k, held in keys.items() if held is not None
        }
        lacking = ({one.key for one in tensors} - shapes.keys()) | (keys.keys() - objects.keys())
        if strict and lacking:
            raise LayoutError(
                f"the checkpoint {found.info.name!r} lacks {listing(sorted(lacking))}; pass "
                "strict=False to load the rest"
            )
        for tensor in tensors:
            tensor.init_data("cpu", torch.zeros)
        model, state = _shards([one for one in tensors if one.key in shapes], shapes)
    extra = {"optimizer": state} if state else {}
    checkpointer.load(found.info, model, extra=extra, strict=strict, cast=cast, timeout=timeout)
    result: dict[str, Any] = _restored(tree, _with_keys(found.extra["common"], _from_text), objects)
    return result


def _to_save(
    checkpointer: Checkpointer, sharded: Mapping[str, Any], options: dict[str, Any]
) -> dict[str, Any]:
    with checkpointer.preparing():
        if options.get("config") is not None and options.get("names", "published") == "published":
            options = options | {"names": ToPublished(as_json(options["config"]))}
        tree = _built(dict(sharded))
        # Only the main replica counts. Padding in the others is whatever their memory held.
        tensors = list(filter(_is_main, _find(mapping.ShardedTensor, tree)))
        if empty := [one.key for one in tensors if one.data is None]:
            raise LayoutError(f"the ShardedTensors {listing(empty)} have no data")
        model, state = _shards(tensors, {})
        objects = filter(_is_main, _find(mapping.ShardedObject, tree))
        extra = {
            "optimizer": state,
            "shapes": {one.key: tuple(one.global_shape) for one in tensors},
            # The list tells a saved None from an object that is lacking.
            "objects": {one.unique_key: [_with_keys(one.data, _as_text)] for one in objects},
        }
        if checkpointer.rank == 0:
            extra["common"] = {} if (common := _common(tree)) is _ABSENT else common
            extra["common"] = _with_keys(extra["common"], _as_text)
        return dict(model=model, extra=extra, **options)


def _with_keys(value: Any, changed: Callable[[Any], Any]) -> Any:
    if type(value) is dict:
        return {changed(key): _with_keys(entry, changed) for key, entry in value.items()}
    return [_with_keys(item, changed) for item in value] if type(value) is list else value


def _as_text(key: Any) -> Any:
    """The distributed optimizer's dicts have keys such as (torch.bfloat16, torch.float32)."""
    if type(key) is tuple and key and all(isinstance(item, torch.dtype) for item in key):
        return _DTYPES_KEY + ",".join(map(dtype_name, key))
    return key


def _from_text(key: Any) -> Any:
    if isinstance(key, str) and key.startswith(_DTYPES_KEY):
        return tuple(map(dtype_named, key.removeprefix(_DTYPES_KEY).split(",")))
    return key


def _is_main(sharded: Any) -> bool:
    return bool(mapping.is_main_replica(sharded.replica_id))


def _shards(tensors: list[Any], stored: Mapping[str, Shape]) -> tuple[_Shards, _Shards]:
    """The model's and the optimizers', by key."""
    model: _Shards = {}
    state: _Shards = {}
    for tensor in tensors:
        # A vocabulary is padded to fit the tensor parallel size, which may have changed.
        is_padded = tensor.allow_shape_mismatch and tensor.key in stored
        shape = stored[tensor.key] if is_padded else tensor.global_shape
        local = tensor.data.detach()[(None,) * tensor.prepend_axis_num]
        # Chained optimizers put a prefix before it.
        shards = state if "optimizer" in tensor.key.split(".")[:2] else model
        shards.setdefault(tensor.key, []).append(
            Shard(local, shape, tensor.global_offset, padded=is_padded)
        )
    return model, state


def _built(value: Any) -> Any:
    if isinstance(value, mapping.ShardedTensorFactory):
        return _Built(value, _built(value.build()))
    if not any(_find(mapping.ShardedTensorFactory, value)):
        return value
    if isinstance(value, dict):
        return {key: _built(entry) for key, entry in value.items()}
    return list(map(_built, value))


def _find(kind: Any, value: Any) -> Iterator[Any]:
    if isinstance(value, kind):
        yield value
    elif isinstance(value, _Built):
        yield from _find(kind, value.made)
    elif isinstance(value, (dict, list)):
        for entry in value.values() if isinstance(value, dict) else value:
            yield from _find(kind, entry)


def _common(value: Any) -> Any:
    """What is left without the sharded values."""
    if isinstance(value, _SHARDED):
        return _ABSENT
    if not any(_find(_SHARDED, value)):
        return value
    if isinstance(value, list):
        return [None if item is _ABSENT else item for item in map(_common, value)]
    left = {key: entry for key in value if (entry := _common(value[key])) is not _ABSENT}
    return left or _ABSENT


def _restored(given: Any, common: Any, objects: Mapping[str, Any]) -> Any:
    if isinstance(given, _Built):
        return given.factory.merge_fn(_restored(given.made, _ABSENT, objects))
    if isinstance(given, mapping.LocalNonpersistentObject):
        return given.unwrap()
    if isinstance(given, mapping.ShardedObject):
        return objects.get(given.unique_key, given.data)
    if isinstance(given, mapping.ShardedTensor):
        return given.data
    if not any(_find(_SHARDED, given)):
        return given if common is _ABSENT else common
    if isinstance(given, list):
        items = dict(enumerate(common if isinstance(common, list) else []))
        return [_restored(one, items.get(i, _ABSENT), objects) for i, one in enumerate(given)]
    saved = common if isinstance(common, dict) else {}
    return saved | {k: _restored(v, saved.get(k, _ABSENT), objects) for k, v in given.items()}
