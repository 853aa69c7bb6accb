"""transformers models: the ties that their classes declare, and what from_pretrained reads."""

from __future__ import annotations

import copy
import functools
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from tiepoint._adapters.torch.tensors import dtype_name
from tiepoint._core import dtypes as _dtypes
from tiepoint._core.model import without_wrappers
from tiepoint._shard import Shard


def _base_class() -> type | None:
    return getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)


def is_pretrained(module: object) -> bool:
    base = _base_class()
    return base is not None and isinstance(module, base)


def among(submodules: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    base = _base_class()
    return [] if base is None else [pair for pair in submodules if isinstance(pair[1], base)]


def own_class(model: object) -> type:
    """The model's class, less those that fully_shard and replicate put in front of it."""
    return next(c for c in type(model).__mro__ if not c.__module__.startswith("torch."))


def twin(model: Any) -> Any:
    """The model as its config describes it, on the meta device."""
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        return own_class(model)(copy.deepcopy(model.config))


def class_ties(model: Any, prefix: str) -> dict[str, str]:
    """The source of each name that from_pretrained ties by itself."""
    if not hasattr(model, "get_expanded_tied_weights_keys"):
        return {prefix + target: prefix + source for target, source in _head_tie(model).items()}
    try:
        ties = model.get_expanded_tied_weights_keys(all_submodels=False)
    except ValueError:
        # The class gives patterns, and wrappers or a pipeline split have changed the names.
        ties = model.all_tied_weights_keys
    return {prefix + target: prefix + source for target, source in ties.items()}


def _head_tie(model: Any) -> dict[str, str]:
    """transformers 4 names no sources. Its one general rule ties the head to the embedding."""
    if not getattr(model.config.get_text_config(decoder=True), "tie_word_embeddings", True):
        return {}
    if (head := model.get_output_embeddings()) is None:
        return {}
    names = {id(module): name for name, module in model.named_modules()}
    target, source = (names.get(id(module)) for module in (head, model.get_input_embeddings()))
    if target is None or source is None or target == source:
        return {}
    return {without_wrappers(f"{target}.weight"): without_wrappers(f"{source}.weight")}


def given_up(model: Any, prefix: str, ties: dict[str, str]) -> set[str]:
    """The names that the model has stopped tying, as it does for Flan-T5's head."""
    in_effect = getattr(model, "all_tied_weights_keys", None)
    if in_effect is None:
        return set()
    return {
        name for name in ties if name.startswith(prefix) and name[len(prefix) :] not in in_effect
    }


def ignores(model: Any, stored_name: str) -> bool:
    """Whether from_pretrained passes over this name in silence, as it does old buffers."""
    patterns = [r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$"]
    patterns += model._keys_to_ignore_on_load_unexpected or ()
    return any(re.search(pattern, stored_name) for pattern in patterns)


def attached_files(model: Any, weights: dict[str, Any], *, untied: bool) -> dict[str, bytes]:
    """The configs as save_pretrained would write them. The model is left as it is."""
    config = copy.deepcopy(model.config)
    vars(config).pop("transformers_weights", None)
    config.architectures = [own_class(model).__name__]
    if (dtype := _widest_dtype(model, weights)) is not None:
        config.dtype = dtype_name(dtype)
    if untied:
        _turn_tying_off(config)
    files = _custom_code(model, config) if model._auto_class is not None else {}
    files["config.json"] = config.to_json_string().encode()
    if model.can_generate() and getattr(model, "generation_config", None) is not None:
        generation = copy.copy(model.generation_config)
        generation.compile_config = None
        files["generation_config.json"] = generation.to_json_string().encode()
    return files


def _widest_dtype(model: Any, weights: dict[str, Any]) -> torch.dtype | None:
    """from_pretrained casts every weight to the config's dtype, so that must hold them all."""
    names: dict[torch.dtype, list[str]] = {}
    for name, value in weights.items():
        dtype = (value.local if isinstance(value, Shard) else value).dtype
        names.setdefault(dtype, []).append(name)
    dtypes = {dtype for dtype in names if _dtypes.is_plain_float(dtype_name(dtype))}
    if len(dtypes) == 2 and torch.float32 in dtypes and torch.float64 not in dtypes:
        patterns = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
        if torch.float16 in dtypes:
            patterns += getattr(model, "_keep_in_fp32_modules", None) or ()
        if all(any(re.search(p, name) for p in patterns) for name in names[torch.float32]):
            dtypes.remove(torch.float32)  # from_pretrained exempts these from the cast.
    return functools.reduce(torch.promote_types, dtypes) if dtypes else None


def _turn_tying_off(config: Any) -> None:
    if getattr(config, "tie_word_embeddings", False):
        config.tie_word_embeddings = False
    for name in config.sub_configs:
        if (sub_config := getattr(config, name, None)) is not None:
            _turn_tying_off(sub_config)


def _custom_code(model: Any, config: Any) -> dict[str, bytes]:
    """The source files of a class that is registered for an auto class. Updates `config`."""
    from transformers.dynamic_module_utils import custom_object_save

    with tempfile.TemporaryDirectory() as folder:
        custom_object_save(object.__new__(own_class(model)), folder, config=config)
        if config._auto_class is not None:
            custom_object_save(config, folder, config=config)
        paths = [path for path in Path(folder).rglob("*") if path.is_file()]
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
