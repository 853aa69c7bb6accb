"""The methods by which a strategy of Fabric saves and loads."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from tiepoint._adapters.lightning import contents, folder, models, optimizers
from tiepoint._adapters.lightning.opened import Opened
from tiepoint._adapters.lightning.strategy import Saving
from tiepoint._core import tree as _tree


def _owner_of(optimizer: Any, modules: Mapping[str, torch.nn.Module]) -> str | None:
    """The module that has most of its parameters."""
    wanted = set(map(id, optimizers.parameters_of(optimizer)))
    counts = {key: sum(id(p) in wanted for p in one.parameters()) for key, one in modules.items()}
    return max(counts, key=counts.__getitem__, default=None)


def _inner(module: torch.nn.Module) -> Any:
    is_wrapped = isinstance(module, torch.nn.parallel.DistributedDataParallel)
    return module.module if is_wrapped else module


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
        parts = {key: key if number else "" for number, key in enumerate(modules)}
        owners = {
            key: _owner_of(one, modules)
            for key, one in state.items()
            if optimizers.is_optimizer(one) and key not in filters and key not in modules
        }
        pairs: dict[str, Any] = {}
        outlines: dict[str, Any] = {}
        holders: dict[Any, Any] = modules or {None: {}}
        for key, module in holders.items():
            own = {k: state[k] for k, owner in owners.items() if owner == key}
            outlines |= zip(own, optimizers.outlines(module, [*own.values()]), strict=True)
            model: Any = module
            if key is not None:
                state_dict = _inner(module).state_dict()
                if keeps := filters.get(key):
                    state_dict = {k: v for k, v in state_dict.items() if keeps(k, v)}
                    model = models.as_changed(module, state_dict, self.is_global_zero)
                outlines[key] = models.outline(state_dict)
            pairs[parts.get(key, "")] = model, [*own.values()]
        others = {key: one for key, one in state.items() if key not in parts and key not in owners}
        rest = self._convert_stateful_objects_in_state(others, filter=filters)
        model, main_optimizers = pairs.pop("")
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
            opened.load_module(state, strict=strict)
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
        _inner(owner).load_state_dict(state_dict, strict=strict)
    else:
        owner.load_state_dict(state_dict)
