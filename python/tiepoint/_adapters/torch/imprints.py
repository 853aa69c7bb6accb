"""The Imprint of modules and their optimizers, or of a bare state_dict.

Whatever a save comes to read of a module, an optimizer or a tensor must be among the facts here.
Code that PyTorch's state_dict() would call may do anything, so with unknown code there is no
imprint.
"""

from __future__ import annotations

import collections
import itertools
import sys
from collections.abc import Callable, Iterable
from operator import attrgetter, not_
from typing import Any

import numpy as np
import torch
from torch import nn

from tiepoint._adapters.torch import lent_state, modules as torch_modules, replicas
from tiepoint._adapters.torch.optimizers import layers_of, options_of
from tiepoint._adapters.torch.tensors import PLAIN_TYPES
from tiepoint._adapters.transformers import pretrained
from tiepoint._core.imprint import Imprint

_METHODS = frozenset({"state_dict", "_save_to_state_dict", "get_extra_state", "named_modules"})
# It puts FSDP2's sharded parameters back.
_RESHARDS = "FSDPParamGroup._register_state_dict_hooks.<locals>.to_sharded_hook"
# It takes activation checkpointing's name out of the keys.
_RENAMES = "ActivationWrapper._post_state_dict_hook"
_SCALARS = (type(None), bool, int, float, str, np.generic, torch.dtype)


class _OpaqueError(Exception):
    """Only describing it would tell whether it has changed."""


def of(model: list[nn.Module] | dict[Any, Any], optimizers: list[Any]) -> Imprint | None:
    try:
        return _Imprint(model, optimizers)
    except _OpaqueError:
        return None


def _require(condition: object) -> None:
    if not condition:
        raise _OpaqueError


def _walk(module: nn.Module, found: list[nn.Module]) -> None:
    found.append(module)
    for child in module._modules.values():
        if child is not None:
            _walk(child, found)


def _hooks(modules: list[nn.Module], table: str, known: str) -> list[tuple[int, Any]]:
    """Each with its module's position."""
    tables = enumerate(map(attrgetter(table), modules))
    hooks = [(at, hook) for at, by_id in tables if by_id for hook in by_id.values()]
    for hook in {id(hook): hook for _, hook in hooks}.values():
        _require(getattr(hook, "__qualname__", None) == known)
        _require(hook.__module__.startswith("torch.distributed."))
    return hooks


def _is_plain_option(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(map(_is_plain_option, value))
    if type(value) in PLAIN_TYPES:
        return value.layout is torch.strided and bool(value.numel() == 1)
    return isinstance(value, _SCALARS)


def _attribute_names(tensors: list[Any]) -> list[tuple[int, list[str]]]:
    """Libraries mark their placeholders with attributes."""
    tables = list(map(attrgetter("__dict__"), tensors))
    return [(at, list(table)) for at, table in itertools.compress(enumerate(tables), tables)]


class _Imprint:
    def __init__(self, model: list[nn.Module] | dict[Any, Any], optimizers: list[Any]) -> None:
        self.tensors: list[Any] = []
        self.options: dict[int, dict[str, Any]] = {}
        self._facts: list[Any] = []
        self._given: dict[int, Any] = {}
        self._sharded: list[Any] = []
        if isinstance(model, dict):
            _require(not optimizers)
            self._add_state_dict(model)
        else:
            self._add_modules(model)
            for optimizer in optimizers:
                self._add_optimizer(optimizer)
            self._given.pop(id(None), None)
        self._add_memory()

    def matcher(self) -> Callable[[Any], bool]:
        # torch.compile's check of class, dtype, device, shape, strides, requires_grad and dispatch
        # keys, such as that of a conjugate. Reading those in Python takes several times as long.
        guards = torch._C._dynamo.guards.TensorGuards(
            *self.tensors, *self._sharded, dynamic_dims_sizes=None, dynamic_dims_strides=None
        )
        facts = self._facts
        return lambda later: later._facts == facts and guards.check(*later.tensors, *later._sharded)

    def _add_state_dict(self, state_dict: dict[Any, Any]) -> None:
        """Each call of state_dict() makes new tensors on the same memory, so no id is a fact."""
        _require(type(state_dict) in (dict, collections.OrderedDict))
        names, ids = list(state_dict), list(map(id, state_dict.values()))
        _require(set(map(type, names)) == {str})
        self._given = dict(zip(ids, state_dict.values(), strict=True))
        self._facts += [names, repr(getattr(state_dict, "_metadata", None))]
        if len(self._given) < len(ids):
            numbers = dict(zip(self._given, itertools.count()))
            self._facts.append([numbers[one] for one in ids])

    def _add_modules(self, stages: list[nn.Module]) -> None:
        modules: list[nn.Module] = []
        for stage in stages:
            _walk(stage, modules)
        kinds = list(map(type, modules))
        for name, kind in itertools.product(_METHODS, set(kinds)):
            _require(getattr(kind, name) is getattr(nn.Module, name))
        _require(all(vars(module).keys().isdisjoint(_METHODS) for module in modules))
        renaming = _hooks(modules, "_state_dict_hooks", _RENAMES)
        for hook in {hook for _, hook in _hooks(modules, "_state_dict_pre_hooks", _RESHARDS)}:
            hook()
        _require((of_libraries := pretrained.facts_of(modules)) is not None)
        self._facts += [
            kinds,
            [at for at, _ in renaming],
            list(map(attrgetter("_version"), modules)),
            of_libraries,
            replicas.facts_of(modules),
            torch_modules.rewritten_by_forward(modules),
        ]
        self._add_entries(map(attrgetter("_modules"), modules), are_tensors=False)
        self._add_entries(map(attrgetter("_parameters"), modules))
        self._add_buffers(modules)

    def _add_optimizer(self, given: Any) -> None:
        optimizer, *inner = layers_of(given)
        usual = torch.optim.Optimizer.state_dict
        _require(not inner and getattr(type(optimizer), "state_dict", None) is usual)
        own = vars(optimizer)
        _require("state" in own and "state_dict" not in own)
        _require(not optimizer._optimizer_state_dict_pre_hooks)
        _require(not optimizer._optimizer_state_dict_post_hooks)
        self._facts += [type(given), type(optimizer), lent_state.idle(optimizer)]
        for group in optimizer.param_groups:
            options = self.options[id(group)] = options_of(group)
            _require(all(type(key) is str and _is_plain_option(options[key]) for key in options))
            self._facts.append(id(group))
            self._add_tensors(group["params"])
        self._add_tensors(optimizer.state)
        self._add_entries(optimizer.state.values())

    def _add_memory(self) -> None:
        """What the guards of `matcher` do not see. A `map` for each fact keeps the loops in C."""
        given = list(self._given.values())
        dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
        self._facts.append(kinds := list(map(type, given)))
        self._sharded = [one for one, kind in zip(given, kinds, strict=True) if kind is dtensor]
        self.tensors = tensors = [
            one._local_tensor if type(one) is dtensor else one for one in given
        ]
        _require(set(map(type, tensors)).issubset(PLAIN_TYPES))
        others = itertools.filterfalse(attrgetter("is_cpu"), tensors)
        _require(all(map(attrgetter("is_cuda"), others)))
        try:
            storages = list(map(torch.Tensor.untyped_storage, tensors))
            addresses = list(map(torch.Tensor.data_ptr, tensors))
        except RuntimeError:  # A sparse tensor has no storage.
            raise _OpaqueError from None
        self._facts += [
            addresses,
            list(map(torch.Tensor.storage_offset, tensors)),
            list(map(torch.UntypedStorage.nbytes, storages)),
            # Empty tensors have no address, and are tied by their storage.
            [one._cdata for one in itertools.compress(storages, map(not_, addresses))],
            _attribute_names(tensors),
            _attribute_names(self._sharded),
        ]
        if self._sharded:
            self._add_specs(list(map(attrgetter("_spec"), self._sharded)))

    def _add_specs(self, specs: list[Any]) -> None:
        names = [name for name in ("mesh", "tensor_meta", "shard_order") if hasattr(specs[0], name)]
        self._facts += [list(map(attrgetter(name), specs)) for name in names]
        # Some releases take a strided shard for equal to a plain one, hence the ids.
        placements = list(map(attrgetter("placements"), specs))
        self._facts += [list(map(id, placements)), placements]

    def _add_buffers(self, modules: list[nn.Module]) -> None:
        """Those that are not saved may be anything, and new at every step."""
        saved, unsaved = [], set()
        holders = [(at, module) for at, module in enumerate(modules) if module._buffers]
        for _, module in holders:
            buffers, left_out = module._buffers, module._non_persistent_buffers_set
            saved.append({name: one for name, one in buffers.items() if name not in left_out})
            unsaved |= {id(one) for name, one in buffers.items() if name in left_out}
        self._add_entries(saved)
        self._facts += [[at for at, _ in holders], unsaved & self._given.keys()]

    def _add_entries(self, given: Iterable[Any], *, are_tensors: bool = True) -> None:
        tables = list(given)
        _require(set(map(type, tables)) <= {dict, collections.OrderedDict})
        self._facts += [list(map(len, tables)), list(itertools.chain.from_iterable(tables))]
        values = [value for table in tables for value in table.values()]
        if are_tensors:
            self._add_tensors(values)
        else:
            self._facts.append(list(map(id, values)))

    def _add_tensors(self, tensors: Iterable[Any]) -> None:
        """An id says which are one. If another tensor has got it, the other facts tell."""
        self._facts.append(ids := list(map(id, tensors)))
        self._given.update(zip(ids, tensors, strict=True))
