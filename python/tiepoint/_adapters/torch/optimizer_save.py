"""Saves optimizers. State and options go by parameter name, so that they fit any other layout.

A model's entry in the plain values is {name: {"options": {...}, "state": {...}}}. State that has
its parameter's shape is tagged so, stored whole, and loaded in the parameter's sharding. Each
optimizer also has a record, which for one that cannot go by name holds all of it.
"""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

import torch

from tiepoint._adapters.torch import (
    lent_state,
    state_tensors,
    subclasses,
    tensors as torch_tensors,
    whole_optimizer,
)
from tiepoint._adapters.torch.optimizers import (
    EMPTY_GROUPS,
    NOT_OPTIONS,
    Optimizer,
    Share,
    describe,
    options_of,
)
from tiepoint._core import tree as _tree
from tiepoint._core.model import Model
from tiepoint._core.state import Copies
from tiepoint._core.tree import OPTIMIZER_KEY, OPTIMIZER_RECORD_KEY, Node, Path
from tiepoint._save import encode as _encode

_STANDARD_KEYS = ("state", "param_groups")
_OPTIONS = _encode.Scope(
    inline=True, copies=Copies.OWN, in_object=True, tensor=lambda *_: None, in_options=True
)


def encode(
    given: list[Any],
    model: Model,
    part: str,
    name_of: Callable[[list[str]], str],
    encoder: _encode.Encoder,
) -> dict[str, Node]:
    """The entries of a model's optimizers. `name_of` picks the stored name for a tensor's names."""
    entries: dict[str, Node] = {}
    optimizers = describe(given, model)
    names = [[name_of(share.names) for share in one.all_shares()] for one in optimizers]
    uses = collections.Counter(name for own in names for name in own)
    for number, optimizer in enumerate(optimizers):
        path = (OPTIMIZER_RECORD_KEY, part, number)
        state_dict = optimizer.local.state_dict()
        if all(uses[name] == 1 for name in names[number]) and _goes_by_name(optimizer, state_dict):
            save = _SaveByName(optimizer, state_dict, model, part, name_of, encoder)
            entries |= save.entries
            encoder.put(path, save.record())
        else:
            encoder.put(path, whole_optimizer.encode(optimizer, state_dict, path, name_of, encoder))
    return entries


def encode_options(group: dict[str, Any], path: Path, encoder: _encode.Encoder) -> Node:
    return encoder.entries(options_of(group), path, _OPTIONS)


def _has_names(value: Any) -> bool:
    return isinstance(value, dict) and all(type(key) is str for key in value)


def _goes_by_name(optimizer: Optimizer, state_dict: Any) -> bool:
    """Whether it is laid out as PyTorch's, with nothing about a parameter in any other place."""
    if optimizer.outside or not optimizer.all_shares() or type(state_dict) is not dict:
        return False
    states, groups = map(state_dict.get, _STANDARD_KEYS)
    if not (isinstance(states, dict) and type(groups) is list and all(map(_has_names, groups))):
        return False
    numbers = iter(range(len(optimizer.local_parameters)))
    expected = [[next(numbers) for _ in group["params"]] for group in optimizer.local.param_groups]
    if [group.get("params") for group in groups] != expected:
        return False
    owned = range(len(optimizer.local_parameters))
    if not all(
        type(key) is not int or (key in owned and _has_names(states[key])) for key in states
    ):
        return False
    options = [[group[key] for key in group if key not in NOT_OPTIONS] for group in groups]
    elsewhere = state_tensors.tensors_in([_shared(state_dict), options])
    if any(tensor.numel() > 1 or torch_tensors.is_sharded(tensor) for tensor in elsewhere):
        return False
    return optimizer.is_pytorchs or not (
        state_tensors.shared_storages(states) or _nests_positions(_shared(state_dict))
    )


def _shared(state_dict: dict[Any, Any]) -> dict[Any, Any]:
    """What belongs to no parameter."""
    shared = {key: value for key, value in state_dict.items() if key not in _STANDARD_KEYS}
    if unowned := {k: v for k, v in state_dict["state"].items() if type(k) is not int}:
        shared["state"] = unowned
    return shared


def _nests_positions(value: Any) -> bool:
    """Whether it holds the state_dict of an inner optimizer, or a dict that may go by position."""
    if not isinstance(value, dict):
        return False
    return (
        "param_groups" in value
        or not _has_names(value)
        or any(map(_nests_positions, value.values()))
    )


class _SaveByName:
    def __init__(
        self,
        optimizer: Optimizer,
        state_dict: dict[Any, Any],
        model: Model,
        part: str,
        name_of: Callable[[list[str]], str],
        encoder: _encode.Encoder,
    ) -> None:
        self._optimizer, self._model, self._part, self._encoder = optimizer, model, part, encoder
        self._tensors = state_tensors.TensorEncoder(
            encoder, compares_views=not optimizer.is_pytorchs
        )
        self._idle = lent_state.idle(optimizer.local)
        self._unstepped: dict[str, list[str]] = {}
        self._has_undeclared = False
        self.entries: dict[str, Node] = {}
        states = {
            id(p): state_dict["state"].get(n) for n, p in enumerate(optimizer.local_parameters)
        }
        groups = optimizer.outer.param_groups
        # ZeroRedundancyOptimizer tells its inner optimizer of new options only at the next step.
        saved_groups = state_dict["param_groups"] if optimizer.local is optimizer.outer else groups
        for group, saved_group in zip(groups, saved_groups, strict=True):
            options = None
            for parameter, shares in optimizer.members(group):
                for share in shares:
                    name = name_of(share.names)
                    if options is None:
                        path = (OPTIMIZER_KEY, part, name)
                        options = _tree.own(self._options(group, saved_group, path))
                    self.entries[name] = {"options": options}
                    if optimizer.holds_state_of(parameter):
                        self._add_state(name, states[id(parameter)], parameter, share)
        name, first = next(iter(self.entries.items()))
        path = (OPTIMIZER_KEY, part, name)
        if shared := _shared(state_dict):
            scope = self._tensors.scope({})
            first["shared"] = _tree.own(encoder.encode(shared, (*path, "shared"), scope))
        if empty := optimizer.empty_groups():
            nodes = [self._options(groups[index], saved_groups[index], path) for index in empty]
            first[EMPTY_GROUPS] = _tree.own(nodes)

    def record(self) -> Node:
        """What a load needs to know of this rank, beside the entries."""
        record: dict[str, Node] = {"undeclared": True} if self._has_undeclared else {}
        if self._unstepped or not self._optimizer.is_pytorchs:
            record |= {**self._unstepped, "signature": self._optimizer.signature()}
        return record

    def _options(self, group: dict[str, Any], saved: dict[str, Any], path: Path) -> Node:
        node = encode_options(saved, path, self._encoder)
        self._encoder.options.append(_encode.Options(id(group), node, path, _OPTIONS))
        return node

    def _add_state(self, name: str, state: Any, parameter: Any, share: Share) -> None:
        is_idle = id(parameter) in self._idle
        is_whole = share.slot is None and not torch_tensors.is_sharded(parameter)
        if is_whole and (is_idle or (not state and parameter.requires_grad)):
            self._unstepped.setdefault("idle" if state else "without", []).append(name)
        if not state:
            return
        # Another library's optimizer may keep different state for a replica on purpose.
        is_replica = self._optimizer.is_pytorchs and self._model.is_replica(
            share.names[0], parameter
        )
        is_declared = not is_whole or is_replica
        self._has_undeclared |= not is_declared
        path: Path = (OPTIMIZER_KEY, self._part, name, *([_tree.IDLE_STATE] if is_idle else []))
        copies = Copies.MAY_DRIFT if is_declared else Copies.OWN
        like = {
            key: self._like_parameter(value, parameter, share, (*path, key), copies)
            for key, value in state.items()
            if key != "step" and _is_like(value, parameter)
        }
        cut = state_tensors.cut_of(parameter, is_flat=share.slot is not None)
        scope = self._tensors.scope({state_tensors.OWN_PARAMETER: parameter}, cut)
        others = self._encoder.entries(
            {k: v for k, v in state.items() if k not in like}, path, scope
        )
        node = {key: like[key] if key in like else others[key] for key in state}
        # The ranks' lists of a subclass's inner tensors are to be joined.
        is_joined = not is_whole and any(subclasses.is_composite(state[key]) for key in like)
        field = _tree.IDLE_STATE if is_idle else "state"
        self.entries[name][field] = node if is_joined else _tree.own(node)

    def _like_parameter(
        self, value: Any, parameter: Any, share: Share, path: Path, copies: Copies
    ) -> Node:
        if share.slot is None:
            encode = self._tensors.like_parameter
            return self._tensors.once(value, lambda: encode(value, parameter, path, copies))
        if subclasses.is_composite(value):
            raise share.refusal_of_blocks(path)
        reference = self._encoder.reference(share.of(value), path, copies=copies)
        return _tree.tagged(_tree.LIKE_PARAMETER, reference)


def _is_like(value: Any, parameter: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and not torch_tensors.is_sparse(value)
        and value.shape == parameter.shape
        and getattr(value, "placements", None) == getattr(parameter, "placements", None)
    )
