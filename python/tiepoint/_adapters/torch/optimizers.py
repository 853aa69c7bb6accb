"""An optimizer without its wrappers, and the model's names for its parameters."""

from __future__ import annotations

import sys
import zlib
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch

from tiepoint._adapters.torch import fsdp1, tensors as torch_tensors
from tiepoint._core import tree as _tree
from tiepoint._core.model import Model
from tiepoint._errors import LayoutError, UsageError
from tiepoint._load.load_model import ModelNames

NOT_OPTIONS = ("params", "param_names")
# In an optimizer's first entry: the options of its groups that have no parameter to go with.
EMPTY_GROUPS = "empty groups"


class Share(NamedTuple):
    """A model's tensor in an optimizer's parameter, which under FSDP1 can hold several."""

    names: list[str]
    slot: fsdp1.Slot | None

    def of(self, state: torch.Tensor) -> Any:
        return state if self.slot is None else self.slot.share_of(state)

    def refusal_of_blocks(self, path: _tree.Path) -> LayoutError:
        return LayoutError(
            f"{_tree.label_of(path)} is quantized in blocks, which FSDP1's flat parameters cut "
            "anywhere; shard the model with fully_shard"
        )


def layers_of(given: Any) -> list[Any]:
    """The objects on which `step` is called, from the outermost to the one with the state."""
    accelerate = sys.modules.get("accelerate.optimizer")
    if accelerate and isinstance(given, accelerate.AcceleratedOptimizer):
        given = given.optimizer
    # Lightning's and Fabric's wrappers take the class of what they wrap as a second base.
    if {"LightningOptimizer", "_FabricOptimizer"} & {base.__name__ for base in type(given).__mro__}:
        given = given.optimizer
    zero = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    if not (zero and isinstance(given, zero.ZeroRedundancyOptimizer)):
        return [given]
    if given._overlap_with_ddp:
        raise UsageError("ZeroRedundancyOptimizer with overlap_with_ddp is not supported")
    return [given, given.optim]


def options_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in NOT_OPTIONS}


def _groups_of(optimizer: Any) -> list[dict[str, Any]]:
    return list(getattr(optimizer, "param_groups", ()))


class Optimizer:
    """Any object with state_dict() and load_state_dict().

    Attributes:
        outer: The object on which `step` is called.
        local: The one that holds the state. ZeroRedundancyOptimizer's has this rank's share alone.
        outside: The parameters that are not in the model, by names that say their position.
        is_pytorchs: Whether its class is one of PyTorch's own.
    """

    def __init__(self, given: Any, names: _Names) -> None:
        layers = layers_of(given)
        self.outer: Any = layers[0]
        self.local: Any = layers[-1]
        if not _tree.is_stateful(self.outer) or isinstance(self.outer, torch.nn.Module):
            raise UsageError(
                "an optimizer must be an object with state_dict() and load_state_dict() that is no "
                f"module, not a {type(self.outer).__name__}"
            )
        self.is_pytorchs = type(self.local).__module__.startswith("torch.optim.")
        self.local_parameters = [p for group in _groups_of(self.local) for p in group["params"]]
        self._local_ids = set(map(id, self.local_parameters))
        self._names = names
        self._parameters = [p for group in _groups_of(self.outer) for p in group["params"]]
        self.outside: dict[str, torch.Tensor] = {}
        self._shares: dict[int, list[Share]] = {}
        for parameter in self._parameters:
            if (shares := names.shares_of(parameter)) is None:
                self.outside[name := f"#outside the model.{len(self.outside)}"] = parameter
                shares = [Share([name], None)]
            self._shares[id(parameter)] = shares

    def all_shares(self) -> list[Share]:
        return [share for parameter in self._parameters for share in self._shares[id(parameter)]]

    def named_parameters(self) -> list[tuple[list[str], Any]]:
        """Each once, in order. One that does not show its parameters has the model's."""
        if not self._parameters:
            return self._names.of_all_parameters()
        distinct = {id(p): p for p in self._parameters if self._shares[id(p)]}
        return [(self._shares[key][0].names, parameter) for key, parameter in distinct.items()]

    def signature(self) -> int:
        """Equal for optimizers that would deal their parameters out to the ranks alike."""
        names = [type(self.local).__name__, *(share.names[0] for share in self.all_shares())]
        return zlib.crc32(repr(names).encode())

    def device_of(self, parameter: torch.Tensor, model: ModelNames) -> torch.device:
        """Where the parameter is after the load."""
        planned = model.device_for(parameter) if torch_tensors.is_meta(parameter) else None
        return planned or torch_tensors.device_of(parameter)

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

    def drop(self, dropped: list[torch.Tensor], kept: torch.Tensor) -> None:
        """Follows the model, in which the `dropped` parameters have become `kept`."""
        outer = self.outer
        has_kept = any(p is kept for group in _groups_of(outer) for p in group["params"])
        for group in _groups_of(outer):
            for index in reversed(range(len(group["params"]))):
                parameter = group["params"][index]
                if not any(parameter is other for other in dropped):
                    continue
                state = outer.state.pop(parameter, None)
                if has_kept:
                    for key in NOT_OPTIONS:
                        if key in group:
                            del group[key][index]
                else:
                    group["params"][index], has_kept = kept, True
                    outer.state[kept] = state or {}


class _Names:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._flat_slots: dict[int, list[fsdp1.Slot]] = getattr(model, "flat_slots", {})
        self._by_object = {id(model.tensors[group[0]]): group for group in model.groups()}
        self._by_object |= model.composites
        self._by_view: dict[Hashable, list[str]] = {}

    def of_all_parameters(self) -> list[tuple[list[str], Any]]:
        tensors, buffers = self._model.tensors, self._model.buffers
        return [
            (names, tensors[names[0]])
            for names in self._model.groups()
            if isinstance(tensors[names[0]], torch.Tensor) and names[0] not in buffers
        ]

    def shares_of(self, parameter: torch.Tensor) -> list[Share] | None:
        """None for a parameter that is not in the model."""
        if slots := self._flat_slots.get(id(parameter)):
            # A PEFT model leaves its frozen tensors out.
            saved = [slot for slot in slots if id(slot.value) in self._by_object]
            return [Share(self._by_object[id(slot.value)], slot) for slot in saved]
        names = self._by_object.get(id(parameter)) or self._viewed(parameter)
        if names:
            return [Share(names, None)]
        if self._model.leaves_out(parameter):
            return []
        names = self._model.parameter_names().get(id(parameter))
        return [Share(names, None)] if names else None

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
