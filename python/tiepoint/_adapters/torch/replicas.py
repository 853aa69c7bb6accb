"""The tensors that PyTorch's data-parallel wrappers keep in step on several ranks."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from tiepoint._adapters.torch.stages import Stage


class Replication:
    """What the wrappers in some module trees declare. A DTensor speaks for itself.

    Attributes:
        group: The most ranks that one wrapper spans.
    """

    def __init__(self) -> None:
        self.group = 0
        # The prefix of each wrapper's names, and the ids of the parameters that it ignores.
        self._scopes: list[tuple[str, set[int]]] = []
        self._shards: set[int] = set()

    def add(self, prefix: str, wrapper: nn.Module) -> None:
        if isinstance(wrapper, nn.parallel.DistributedDataParallel):
            self._add_wrapper(prefix, wrapper)
        else:
            self._add_composed(prefix, wrapper)

    def _add_wrapper(self, prefix: str, wrapper: nn.parallel.DistributedDataParallel) -> None:
        kept = {*map(id, wrapper._module_parameters), *map(id, wrapper._delay_all_reduce_params)}
        self._add_scope(prefix, set(map(id, wrapper.parameters())) - kept, wrapper.process_group)

    def _add_composed(self, prefix: str, module: nn.Module) -> None:
        """For a module that has been given to replicate(). Its first forward pass makes a DDP."""
        state = sys.modules["torch.distributed._composable.replicate"].replicate.state(module)
        if state.has_initialized:
            ignored = set(map(id, module.parameters())) - set(map(id, state._param_list))
            self._add_scope(prefix, ignored, state._ddp.process_group)
        else:
            ignored = {id(p) for other in state._init_args[1] for p in other.parameters()}
            mesh = state._init_kwargs.get("device_mesh")
            group = state._init_kwargs.get("process_group") or torch.distributed.group.WORLD
            self._add_scope(prefix, ignored, group if mesh is None else mesh)

    def add_shards(self, shards: Iterable[Any], group: int) -> None:
        self._shards.update(map(id, shards))
        self.group = max(self.group, group)

    def _add_scope(self, prefix: str, ignored: set[int], group: Any) -> None:
        self._scopes.append((prefix, ignored))
        self.group = max(self.group, 0 if group is None else group.size())

    def among(self, tensors: Mapping[str, Any]) -> set[str]:
        """It goes by name, since a hook or PEFT may have made an entry from the parameters."""
        if not self.group:
            return set()
        return {
            name
            for name, value in tensors.items()
            if id(value) in self._shards
            or any(name.startswith(at) and id(value) not in apart for at, apart in self._scopes)
        }


def _wrappers() -> tuple[type[nn.Module], ...]:
    composable = sys.modules.get("torch.distributed._composable.replicate")
    return nn.parallel.DistributedDataParallel, *([composable.DDP] if composable else [])


def facts_of(modules: Iterable[nn.Module]) -> dict[str, Any]:
    """For an Imprint, which has the modules' names."""
    replication, wrappers = Replication(), _wrappers()
    for module in modules:
        if isinstance(module, wrappers):
            replication.add("", module)
    return vars(replication)


def of(stages: Iterable[Stage]) -> Replication:
    replication, wrappers = Replication(), _wrappers()
    for stage in stages:
        for prefix, module in stage.submodules:
            if isinstance(module, wrappers):
                replication.add(stage.plain_name(prefix), module)
        for shards, group in stage.flat.replicated if stage.flat else ():
            replication.add_shards(shards, group)
    return replication
