"""The methods by which a strategy of Fabric saves and loads."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from tiepoint._adapters.lightning import contents, folder, models, optimizers
from tiepoint._adapters.lightning.opened import Opened
from tiepoint._adapters.lightning.strategy import Saving
from tiepoint._adapters.torch import spanning
from tiepoint._core import tree as _tree
from tiepoint._core.model import Model


def _owner_of(optimizer: Any, modules: Mapping[str, torch.nn.Module]) -> str | None:
    """The module that has all of its parameters."""
    wanted = set(map(id, optimizers.parameters_of(optimizer)))
    return next((k for k, one in modules.items() if wanted <= set(map(id, one.parameters()))), None)


def _name_others(names: torch.nn.Module, given: list[Any]) -> None:
    """Without names, these optimizers' other parameters would be saved and loaded with them."""
    known = set(map(id, names.parameters()))
    others = {id(p): p for one in given for p in optimizers.parameters_of(one)}
    for number, key in enumerate(key for key in others if key not in known):
        names._parameters[f"other_{number}"] = others[key]


def _part_for(key: Any, number: int) -> str:
    """The first module is the model. The others go by their keys, where a folder can."""
    fits = re.fullmatch(r"\w[\w -]*", str(key)) and key not in ("state", "latest", spanning.PART)
    return "" if number == 0 else str(key) if fits else f"module.{number}"


class ForFabric(Saving):
    def save_checkpoint(
        self,
        path: Any,
        state: dict[str, Any],
        storage_options: Any = None,
        filter: Mapping[str, Callable[[str, Any], bool]] | None = None,
    ) -> None:
        self._refuse(storage_options)
        filters = filter or {}
        modules = {key: one for key, one in state.items() if isinstance(one, torch.nn.Module)}
        parts = {key: _part_for(key, number) for number, key in enumerate(modules)}
        owners = {
            key: _owner_of(one, modules)
            for key, one in state.items()
            if optimizers.is_optimizer(one) and key not in filters and key not in modules
        }
        pairs: dict[str, Any] = {}
        outlines: dict[str, Any] = {}

        def add(part: str, owner: str | None, model: Model) -> None:
            own = {key: state[key] for key in owners if owners[key] == owner}
            pairs[part] = model, list(own.values())
            outlines.update(
                zip(own, optimizers.outlines(model.holder(), pairs[part][1]), strict=True)
            )

        for key, module in modules.items():
            model, state_dict = models.described(module), models.unwrapped(module).state_dict()
            if keeps := filters.get(key):
                state_dict = {k: v for k, v in state_dict.items() if keeps(k, v)}
                model = models.as_changed(model, state_dict, self.is_global_zero)
            outlines[key] = models.outline(state_dict)
            add(parts[key], key, model)
        if None in owners.values():
            names = spanning.joined(dict(enumerate(modules.values())))
            _name_others(names, [state[key] for key in owners if owners[key] is None])
            add(spanning.PART, None, spanning.Holder(names))
        others = {key: one for key, one in state.items() if key not in parts and key not in owners}
        rest = self._convert_stateful_objects_in_state(others, filter=filters)
        model, main_optimizers = pairs.pop("", ({}, []))
        folder.save(
            self,
            path,
            {"model": model, "optimizer": main_optimizers, "parts": pairs},
            rest | {contents.KEYS: [parts, owners], folder.OUTLINES: outlines},
            self._tiepoint_options,
            modules=modules,
            has_state=bool(owners or others),
            joined={},
        )

    def load_checkpoint(
        self, path: Any, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> Any:
        if folder.is_stock(path):
            return super().load_checkpoint(path, state, strict=strict, weights_only=weights_only)
        opened = Opened(path, self._tiepoint_options, self)
        if isinstance(state, torch.nn.Module) and opened.has_model():
            opened.load_module(models.unwrapped(state), strict=strict)
            return {}
        if _tree.is_stateful(state):
            _give(state, contents.read(opened, {}, "cpu", weights_only), strict)
            return {}
        state = state or {}
        rest = contents.read(opened, state, "cpu", weights_only, strict=strict)
        for key in [key for key in state if key in rest]:
            if _tree.is_stateful(state[key]):
                _give(state[key], rest.pop(key), strict)
            else:
                state[key] = rest.pop(key)
        return rest


def _give(owner: Any, state_dict: Any, strict: bool) -> None:
    if isinstance(owner, torch.nn.Module):
        models.unwrapped(owner).load_state_dict(state_dict, strict=strict)
    else:
        owner.load_state_dict(state_dict)
