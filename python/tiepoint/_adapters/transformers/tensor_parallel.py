"""Models that transformers has cut by a `tp_plan` into plain tensors, as 5.1 to 5.15 do, and as
earlier releases do for some layers. Nothing in such a tensor says that it is a shard."""

from __future__ import annotations

import sys
import weakref
from typing import Any

from tiepoint._adapters.torch.tensors import is_dtensor
from tiepoint._adapters.transformers import models
from tiepoint._core.model import without_wrappers
from tiepoint._errors import UsageError, listing

_WHOLE_SIZES: weakref.WeakKeyDictionary[Any, dict[str, int]] = weakref.WeakKeyDictionary()


def plain_shards(model: Any) -> list[str]:
    """The plain parameters that are smaller than the config says."""
    if not models.is_pretrained(model) or (getattr(model, "_tp_size", None) or 1) == 1:
        return []
    if model not in _WHOLE_SIZES:
        whole = models.twin(model).named_parameters(remove_duplicate=False)
        _WHOLE_SIZES[model] = {name: parameter.numel() for name, parameter in whole}
    sizes = _WHOLE_SIZES[model]
    return [
        name
        for name, parameter in model.named_parameters()
        if not is_dtensor(parameter)
        # PEFT moves a layer that it adapts to `base_layer`.
        and parameter.numel() < sizes.get(without_wrappers(name).replace(".base_layer", ""), 0)
    ]


def refuse_plain_shards(model: Any) -> None:
    if names := plain_shards(model):
        raise UsageError(
            f"the tp_plan of transformers {sys.modules['transformers'].__version__} has cut "
            f"{listing(names)} into plain tensors, which do not say what part of the whole they "
            "are; install transformers 5.16 or later, whose shards are DTensors"
        )
