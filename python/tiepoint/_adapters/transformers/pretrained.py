"""A transformers model, which is stored as save_pretrained would store it."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any

from tiepoint._adapters.torch.modules import Modules
from tiepoint._adapters.torch.stages import Stage, root_of
from tiepoint._adapters.transformers import float32, models, names, peft_models, tensor_parallel
from tiepoint._core import versions
from tiepoint._core.assembly import Assembly
from tiepoint._core.dtypes import PACKED_PAIRS
from tiepoint._core.layout import Layout, view_identity
from tiepoint._core.model import Published
from tiepoint._shard import Shape


def class_for(stages: list[Stage]) -> type[Modules]:
    for _, model in (pair for stage in stages for pair in models.among(stage.submodules)):
        versions.require(sys.modules["transformers"])
        tensor_parallel.refuse_plain_shards(model)
    root = root_of(stages)
    if peft_models.has_adapter(root):
        return peft_models.Adapted
    return Pretrained if models.is_pretrained(root) else Modules


def facts_of(modules: list[Any]) -> list[Any] | None:
    """For an Imprint: what a save reads of the models of transformers and diffusers among these,
    beside their modules and tensors. None if that cannot be told."""
    facts: list[Any] = []
    for _, model in float32.declarers([("", module) for module in modules]):
        facts.append(float32.patterns_of(model))
        if not models.is_pretrained(model):
            continue
        # Custom code is attached as its files are now.
        if peft_models.has_adapter(model) or model._auto_class is not None:
            return None
        configs = model.config, getattr(model, "generation_config", None)
        try:
            # The quickest deep copy that can be compared. It is never loaded.
            contents = pickle.dumps([config and vars(config) for config in configs])
        except Exception:  # A config may hold anything.
            return None
        ties = models.class_ties(model, "")
        facts += [
            (*map(type, configs), contents),
            (ties, models.given_up(model, "", ties)),
            (id(getattr(model, "_weight_conversions", None)), getattr(model, "_tp_size", None)),
        ]
    return facts


class Pretrained(Modules):
    def __init__(self, stages: list[Stage]) -> None:
        super().__init__(stages)
        self._root = root_of(stages)

    def follows_imprint(self) -> bool:
        return type(self) is Pretrained

    def is_pretrained(self) -> bool:
        return True

    def attached_files(self, *, untied: bool) -> dict[str, bytes]:
        others = {*self.buffers, *self._outside}
        weights = {name: tensor for name, tensor in self.tensors.items() if name not in others}
        return models.attached_files(self._root, weights, untied=untied)

    def published(self, layouts: Mapping[str, Layout], tied: Collection[str]) -> Published:
        # C++ also ties two parameters that are the identical view of one memory.
        views: dict[Hashable, list[str]] = {}
        for name, value in self.tensors.items():
            views.setdefault(view_identity(value), []).append(name)
        tied = {*tied, *(name for group in views.values() if len(group) > 1 for name in group)}
        kinds = {
            name: (layout.dtype, layout.shape)
            for name, layout in layouts.items()
            if layout.dtype != PACKED_PAIRS
        }
        return names.for_save(self._root, kinds, tied)

    def other_names(self, name: str) -> Iterable[str]:
        base = self._root.base_model_prefix
        return (name.removeprefix(f"{base}."), f"{base}.{name}") if base else ()

    def converted(self, stored: Mapping[str, Shape]) -> Mapping[str, str | Assembly]:
        return names.convert(self._root, stored, self.tensors)

    def ignores(self, stored_name: str) -> bool:
        return models.ignores(self._root, stored_name)
