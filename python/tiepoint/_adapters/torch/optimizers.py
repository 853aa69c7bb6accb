"""Optimizers. State and options are stored by parameter name, so they fit any other layout.

A model's entry in the plain values is {name: {"options": {...}, "state": {...}}}. State that has
its parameter's shape is tagged so, stored whole, and loaded in the parameter's sharding.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch

from tiepoint._adapters.torch import fsdp1, subclasses, tensors as torch_tensors
from tiepoint._core import tree as _tree
from tiepoint._core.frameworks import libraries_of
from tiepoint._core.model import Model
from tiepoint._core.tree import OPTIMIZER_KEY, Node, Path
from tiepoint._errors import LayoutError, UsageError
from tiepoint._save import encode as _encode

NOT_OPTIONS = ("params", "param_names")
# In an optimizer's first entry: the options of its groups that have no parameter to go with.
EMPTY_GROUPS = "empty groups"
_STANDARD_KEYS = ("state", "param_groups")


class Share(NamedTuple):
    """A model's tensor in an optimizer's parameter, which under FSDP1 can hold several."""

    names: list[str]
    slot: fsdp1.Slot | None

    def of(self, state: torch.Tensor) -> Any:
        return state if self.slot is None else self.slot.share_of(state)


def layers_of(given: Any) -> list[Any]:
    """The objects on which `step` is called, from the outermost to the one with the state."""
    accelerate = sys.modules.get("accelerate.optimizer")
    if accelerate and isinstance(given, accelerate.AcceleratedOptimizer):
        given = given.optimizer
    zero = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    if not (zero and isinstance(given, zero.ZeroRedundancyOptimizer)):
        return [given]
    if given._overlap_with_ddp:
        raise UsageError("ZeroRedundancyOptimizer with overlap_with_ddp is not supported")
    return [given, given.optim]


class Optimizer:
    """An optimizer without its wrappers, and the model's names for its parameters."""

    def __init__(self, given: Any, names: _Names) -> None:
        layers = layers_of(given)
        given = layers[0]
        if not isinstance(given, torch.optim.Optimizer):
            raise UsageError(
                f"an optimizer must be a torch.optim.Optimizer, not a {type(given).__name__}; "
                "give any other object with a state_dict() in extra="
            )
        self.outer: Any = given
        # It holds the state. ZeroRedundancyOptimizer's has this rank's parameters alone.
        self.local: Any = layers[-1]
        self.local_parameters = [p for group in self.local.param_groups for p in group["params"]]
        self._local_ids = set(map(id, self.local_parameters))
        self._shares = {
            id(parameter): names.shares_of(parameter, group_index, index)
            for group_index, group in enumerate(given.param_groups)
            for index, parameter in enumerate(group["params"])
        }
        if "bitsandbytes" in libraries_of(given) and any(map(self._is_cut, self.local_parameters)):
            raise UsageError(
                f"bitsandbytes' {type(given).__name__} keeps its state in blocks that do not "
                "follow a sharded parameter; use torchao's AdamW8bit with FSDP2, or PyTorch's own"
            )

    def _is_cut(self, parameter: torch.Tensor) -> bool:
        is_flat = any(share.slot for share in self._shares[id(parameter)])
        return is_flat or torch_tensors.is_sharded(parameter)

    def members(self, group: dict[str, Any]) -> Iterator[tuple[torch.Tensor, list[Share]]]:
        for parameter in group["params"]:
            if shares := self._shares[id(parameter)]:
                yield parameter, shares

    def empty_groups(self) -> list[int]:
        groups = enumerate(self.outer.param_groups)
        return [index for index, group in groups if next(self.members(group), None) is None]

    def holds_state_of(self, parameter: torch.Tensor) -> bool:
        # FSDP1 shows a parameter that lies on other ranks as an empty one, and never steps it.
        is_elsewhere = self._shares[id(parameter)][0].slot is not None and parameter.numel() == 0
        return id(parameter) in self._local_ids and not is_elsewhere


class _Names:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._flat_slots: dict[int, list[fsdp1.Slot]] = getattr(model, "flat_slots", {})
        self._by_object = {id(model.tensors[group[0]]): group for group in model.groups()}
        self._by_object |= model.composites
        self._by_view: dict[Hashable, list[str]] = {}

    def shares_of(self, parameter: torch.Tensor, group_index: int, index: int) -> list[Share]:
        if slots := self._flat_slots.get(id(parameter)):
            # A PEFT model leaves its frozen tensors out.
            saved = [slot for slot in slots if id(slot.value) in self._by_object]
            return [Share(self._by_object[id(slot.value)], slot) for slot in saved]
        names = self._by_object.get(id(parameter)) or self._viewed(parameter)
        if names:
            return [Share(names, None)]
        if self._model.leaves_out(parameter):
            return []
        raise LayoutError(
            f"parameter {index} in group {group_index} of the optimizer, of shape "
            f"{list(parameter.shape)}, is not in the model; give the module that holds it, and "
            "make the optimizer after the model is moved, tied and sharded"
        )

    def _viewed(self, parameter: torch.Tensor) -> list[str] | None:
        """A state_dict holds detached views of the parameters."""
        if not self._by_view:
            for name, value in self._model.tensors.items():
                if isinstance(value, torch.Tensor):
                    self._by_view.setdefault(torch_tensors.view_of(value), []).append(name)
        return self._by_view.get(torch_tensors.view_of(parameter))


def describe(given: list[Any], model: Model) -> list[Optimizer]:
    names = _Names(model)
    return [Optimizer(one, names) for one in given]


def encode(
    given: list[Any],
    model: Model,
    part: str,
    name_of: Callable[[list[str]], str],
    encoder: _encode.Encoder,
) -> dict[str, Node]:
    """The entries of a model's optimizers. `name_of` picks the stored name for a tensor's names."""
    entries: dict[str, Node] = {}
    for optimizer in describe(given, model):
        states, shared = _state_of(optimizer)
        empty = [optimizer.outer.param_groups[index] for index in optimizer.empty_groups()]
        for group in optimizer.outer.param_groups:
            options = None
            for parameter, shares in optimizer.members(group):
                state = states.get(id(parameter), {}) if optimizer.holds_state_of(parameter) else {}
                for share in shares:
                    name = name_of(share.names)
                    path = (OPTIMIZER_KEY, part, name)
                    if name in entries:
                        raise LayoutError(f"{name!r} is in two optimizers or groups; keep one")
                    if options is None:
                        options = encode_options(group, path, encoder)
                    entries[name] = {
                        "options": options,
                        "state": _encode_state(state, parameter, share, path, encoder),
                    }
                    if shared:
                        entries[name]["shared"] = encoder.entries(shared, (*path, "shared"))
                    if empty:
                        entries[name][EMPTY_GROUPS] = [
                            encode_options(g, path, encoder) for g in empty
                        ]
                    shared, empty = {}, []
    return entries


def encode_options(group: dict[str, Any], path: Path, encoder: _encode.Encoder) -> Node:
    options = {key: value for key, value in group.items() if key not in NOT_OPTIONS}
    return encoder.entries(options, path, _encode.Scope(inline=True))


def _state_of(optimizer: Optimizer) -> tuple[dict[int, Any], dict[str, Any]]:
    """The state of each parameter, by id, and whatever else the optimizer keeps."""
    state_dict = optimizer.local.state_dict()
    if not all(key in state_dict for key in _STANDARD_KEYS):
        raise UsageError(
            f"the state_dict() of {type(optimizer.local).__name__} is not laid out as PyTorch's; "
            "give that optimizer in extra="
        )
    indices = [index for group in state_dict["param_groups"] for index in group["params"]]
    ids = dict(zip(indices, map(id, optimizer.local_parameters), strict=True))
    shared = {key: value for key, value in state_dict.items() if key not in _STANDARD_KEYS}
    if unowned := {key: value for key, value in state_dict["state"].items() if key not in ids}:
        shared["state"] = unowned
    return {ids[key]: value for key, value in state_dict["state"].items() if key in ids}, shared


def _encode_state(
    state: dict[str, Any], parameter: Any, share: Share, path: Path, encoder: _encode.Encoder
) -> dict[Any, Node]:
    like = {
        key: _encode_like_parameter(value, share, (*path, key), encoder)
        for key, value in state.items()
        if isinstance(value, torch.Tensor) and value.shape == parameter.shape and key != "step"
    }
    others = encoder.entries({k: v for k, v in state.items() if k not in like}, path)
    return {key: like[key] if key in like else others[key] for key in state}


def _encode_like_parameter(value: Any, share: Share, path: Path, encoder: _encode.Encoder) -> Node:
    if (inner := subclasses.inner_tensors(value)) is None:
        return _tree.tagged(_tree.LIKE_PARAMETER, encoder.reference(share.of(value), path))
    refuse_composite_in(share, path)
    fields = {
        "recipe": encoder.encode(subclasses.recipe_of(value), path, _encode.Scope(inline=True)),
        "tensors": {name: encoder.reference(part, (*path, name)) for name, part in inner.items()},
    }
    return _tree.tagged(_tree.TENSOR_SUBCLASS, fields)


def refuse_composite_in(share: Share, path: Path) -> None:
    if share.slot is not None:
        raise LayoutError(
            f"{_tree.label_of(path)} is quantized in blocks, which FSDP1's flat parameters cut "
            "anywhere; shard the model with fully_shard"
        )
