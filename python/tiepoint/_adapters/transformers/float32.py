"""The tensors that a model of transformers or diffusers keeps in float32 when it is cast."""

from __future__ import annotations

import copy
import re
import sys
import weakref
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch.utils._device import _device_constructors

from tiepoint._adapters.transformers import models, names as published_names
from tiepoint._core import frameworks
from tiepoint._core.state import NeedsFloat32
from tiepoint._shard import Shape

# A pattern for whole words of a name, which is how diffusers and transformers 4 match.
_WORDS = r"(^|\.){}($|\.)"
# Building a large model takes a while even on the meta device, so it is done once.
_MADE: weakref.WeakKeyDictionary[Any, list[str]] = weakref.WeakKeyDictionary()


def declarers(submodules: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Those of the named modules that are models of either library."""
    found = models.among(submodules)
    if base := getattr(sys.modules.get("diffusers.models.modeling_utils"), "ModelMixin", None):
        found += [pair for pair in submodules if isinstance(pair[1], base)]
    return found


def of_models(holders: list[tuple[str, Any]], names: Collection[str]) -> dict[str, NeedsFloat32]:
    """As `declared`, with the tensors that a class of transformers just makes in float32.
    from_pretrained leaves those so, and many a router is one."""
    levels = declared(holders, names)
    outer: str | None = None
    for prefix, model in holders:
        if not models.is_pretrained(model) or (outer is not None and prefix.startswith(outer)):
            continue
        # A user's own constructor may do anything, so only the library's are run.
        if not models.own_class(model).__module__.startswith("transformers."):
            continue
        outer = prefix
        if model not in _MADE:
            _MADE[model] = _made_in_float32(model)
        levels |= {prefix + n: NeedsFloat32.ALWAYS for n in _MADE[model] if prefix + n in names}
    return levels


class _NarrowDefault(torch.overrides.TorchFunctionMode):
    """As a default dtype of bfloat16, but for this thread alone."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_default = func in _device_constructors() and (kwargs or {}).get("dtype") is None
        return result.bfloat16() if is_default and result.dtype == torch.float32 else result


def _made_in_float32(model: Any) -> list[str]:
    try:
        with torch.random.fork_rng(devices=[]), torch.device("meta"), _NarrowDefault():
            twin = models.own_class(model)(copy.deepcopy(model.config))
    except Exception:  # Such as for a class with further arguments. It must not cost the save.
        return []
    return [name for name, tensor in twin.state_dict().items() if tensor.dtype == torch.float32]


def declared(holders: Iterable[tuple[str, Any]], names: Collection[str]) -> dict[str, NeedsFloat32]:
    """For those of `names` that need it. Each holder comes with the prefix of its names."""
    levels: dict[str, NeedsFloat32] = {}
    for prefix, model in holders:
        for level, patterns in patterns_of(model).items():
            if not patterns:
                continue
            search = re.compile("|".join(patterns)).search
            for name in names:
                if name.startswith(prefix) and search(name[len(prefix) :]):
                    levels[name] = max(level, levels.get(name, level))
    return levels


def patterns_of(model: Any) -> dict[NeedsFloat32, list[str]]:
    """Neither library offers its matching apart from from_pretrained."""
    usual = getattr(model, "_keep_in_fp32_modules", None) or ()
    usual = [usual] if isinstance(usual, str) else usual
    if not models.is_pretrained(model):
        return {NeedsFloat32.ALWAYS: [_WORDS.format(re.escape(word)) for word in usual]}
    strict = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    form = "{}" if hasattr(model, "get_expanded_tied_weights_keys") else _WORDS
    return {
        level: [form.format(word.replace("*", ".*")) for word in words]
        for level, words in [
            (NeedsFloat32.IN_PLACE_OF_FLOAT16, usual),
            (NeedsFloat32.ALWAYS, strict),
        ]
    }


def of_stored(config: dict[str, Any], shapes: Mapping[str, Shape], dtype: str) -> list[str] | None:
    """The stored names that from_pretrained(dtype=) would hold in float32. None if no installed
    library has the class that `config` names. No code from beside the config is run."""
    library = "diffusers" if "_class_name" in config else "transformers"
    if not frameworks.is_installed(library):
        return None
    try:
        if library == "transformers":
            return _of_transformers(config, shapes, dtype)
        import diffusers

        return list(declared([("", getattr(diffusers, config["_class_name"]))], shapes))
    except Exception:  # A config can fail in any way, and the caller then says that nobody knows.
        return None


def _of_transformers(config: dict[str, Any], shapes: Mapping[str, Shape], dtype: str) -> list[str]:
    import transformers

    if config.get("architectures"):
        kind = getattr(transformers, config["architectures"][0])
        settings = kind.config_class.from_dict(config)
    else:
        settings = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(config)
        kind = transformers.MODEL_MAPPING[type(settings)]
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        model = kind._from_config(settings, dtype=getattr(torch, dtype))
    own = model.state_dict()
    # The stored names from which each of the model's is loaded.
    sources = {name: [name] for name in shapes}
    if others := {name: shape for name, shape in shapes.items() if name not in own}:
        for name, made in published_names.convert(model, others, own).items():
            sources[name] = [made] if isinstance(made, str) else made.sources()
    least = NeedsFloat32.IN_PLACE_OF_FLOAT16 if dtype == "float16" else NeedsFloat32.ALWAYS
    kept = {name for name, level in declared([("", model)], sources).items() if level >= least}
    # A class may also just make a tensor in float32, and from_pretrained leaves it so.
    kept |= {name for name, tensor in own.items() if tensor.dtype == torch.float32}
    return sorted({source for name in kept for source in sources.get(name, ())})
