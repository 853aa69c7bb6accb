"""PEFT models, of which the adapter alone is saved, as PeftModel.from_pretrained reads it."""

from __future__ import annotations

import json
import sys
from typing import Any

import torch

from tiepoint._adapters.transformers import models as transformers_models
from tiepoint._errors import UsageError, listing

FILE_STEM = "adapter_model"


def _is_peft_model(model: object) -> bool:
    peft = sys.modules.get("peft")
    return peft is not None and isinstance(model, peft.PeftModel)


def has_adapter(model: object) -> bool:
    if transformers_models.is_pretrained(model):
        return bool(getattr(model, "_hf_peft_config_loaded", False))
    return _is_peft_model(model)


def _active_adapter(model: Any) -> str:
    names: list[str] = model.active_adapters if _is_peft_model(model) else model.active_adapters()
    if len(names) != 1:
        raise UsageError(
            f"the active adapters are {listing(names)}, but a folder holds one; choose it with "
            "set_adapter(), or give a state_dict"
        )
    return names[0]


def adapter_tensors(model: Any, tensors: dict[str, Any], trainable: set[int]) -> dict[str, Any]:
    """The active adapter under PEFT's stored names, and whatever else is being trained."""
    from peft import get_peft_model_state_dict

    # PEFT would gather sharded tensors, so it selects and renames stand-ins.
    stand_ins = {
        name: torch.empty(tuple(value.shape), device="meta") for name, value in tensors.items()
    }
    values = {id(stand_ins[name]): value for name, value in tensors.items()}
    selected = get_peft_model_state_dict(
        model, stand_ins, _active_adapter(model), save_embedding_layers=False
    )
    prefix = "" if _is_peft_model(model) else "base_model.model."
    # What is no stand-in was computed, as prompt embeddings are, and must not alias a parameter.
    adapter = {
        prefix + name: values[id(t)] if id(t) in values else t.detach().clone()
        for name, t in selected.items()
    }
    left = trainable - set(map(id, adapter.values()))
    return adapter | {prefix + name: t for name, t in tensors.items() if id(t) in left}


def attached_files(model: Any) -> dict[str, bytes]:
    fields = model.peft_config[_active_adapter(model)].to_dict() | {"inference_mode": True}
    base = model.get_base_model() if _is_peft_model(model) else model
    if not fields.get("base_model_name_or_path"):
        fields["base_model_name_or_path"] = getattr(base, "name_or_path", None) or None
    if fields.get("task_type") is None:
        base_class = transformers_models.own_class(base)
        fields["auto_mapping"] = {
            "base_model_class": base_class.__name__,
            "parent_library": base_class.__module__,
        }
    # Sets are sorted, because all ranks must give the same bytes.
    text = json.dumps(fields, indent=2, sort_keys=True, default=sorted)
    return {"adapter_config.json": text.encode()}
