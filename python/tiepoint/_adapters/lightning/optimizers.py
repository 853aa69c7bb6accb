"""Optimizers' state_dicts, for whoever wants them as Lightning has them: by position.

They are stored by name, and a module's on_load_checkpoint runs before there is an optimizer to
load them into. So a save keeps an outline of each optimizer, from which a stand-in can be made.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tiepoint._adapters.lightning.rest import is_sharded
from tiepoint._adapters.torch import lent_state
from tiepoint._core import tree as _tree
from tiepoint._core.model import describe

# An optimizer's "class" by name, and its "groups". Each has its "param_names", and for each
# parameter the model's names for it, its shape and its dtype.
Outline = dict[str, Any]


def _groups_of(optimizer: Any) -> list[dict[str, Any]]:
    return list(getattr(optimizer, "param_groups", ()))


def is_optimizer(value: Any) -> bool:
    return _tree.is_stateful(value) and hasattr(value, "param_groups")


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in _groups_of(optimizer) for parameter in group["params"]]


def outlines(module: Any, optimizers: Sequence[Any]) -> list[Outline]:
    model = describe(module)
    in_state_dict = {id(model.tensors[group[0]]): group for group in model.groups()}
    names = {**model.parameter_names(), **in_state_dict, **model.composites}

    def outline(parameter: Any) -> Any:
        shape = () if torch.nn.parameter.is_lazy(parameter) else parameter.shape
        return names.get(id(parameter), []), list(shape), parameter.dtype

    def groups(optimizer: Any) -> list[dict[str, Any]]:
        return [
            {"params": list(map(outline, group["params"])), "param_names": group.get("param_names")}
            for group in _groups_of(optimizer)
        ]

    return [{"class": type(one).__name__, "groups": groups(one)} for one in optimizers]


def have_same_names(first: Sequence[Outline], second: Sequence[Outline]) -> bool:
    def names(outline: Outline) -> set[str]:
        return {
            name for group in outline["groups"] for own, _, _ in group["params"] for name in own
        }

    return list(map(names, first)) == list(map(names, second))


def note_lent(optimizer: Any) -> None:
    """After a load_state_dict on several ranks, which may give a rank state that another steps."""
    whole = [parameter for parameter in parameters_of(optimizer) if not is_sharded(parameter)]
    lent_state.note(optimizer, whole, may_split=not type(optimizer).__module__.startswith("torch."))


class StandIn(torch.optim.Optimizer):
    """Has the parameters of a saved optimizer, and keeps the state_dict that it is given.

    Attributes:
        received: That state_dict.
    """

    def __init__(self, outline: Outline, present: Any, named: dict[str, Any]) -> None:
        """State is sharded as the parameters of the `present` optimizer are. `named` gets the
        parameters by their saved names."""
        super().__init__([{"params": []}], {})
        # By this name a load knows that the ranks share the state out as they did.
        self.__class__ = type(outline["class"], (StandIn,), {})
        self.received: Any = {"state": {}, "param_groups": []}
        self.param_groups, others = [], iter(parameters_of(present))
        for group in outline["groups"]:
            parameters = []
            for names, shape, dtype in group["params"]:
                other: Any = next(others, None)
                known = [named[name] for name in names if name in named]
                fitting = (p for p in (*known, other) if is_sharded(p) and list(p.shape) == shape)
                # Memory that is never touched costs nothing.
                whole = next((p for p in known if not is_sharded(p)), None)
                parameter = next(fitting, whole)
                parameters.append(
                    torch.empty(shape, dtype=dtype) if parameter is None else parameter
                )
                named |= dict.fromkeys(names, parameters[-1])
            labels = {"param_names": group["param_names"]} if group["param_names"] else {}
            self.param_groups.append({"params": parameters, **labels})

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.received = state_dict


class Unread(collections.UserList[Any]):
    """A list that is read when it is first used. If it never is, nobody has changed it."""

    _read: Callable[[], list[Any]]

    @classmethod
    def of(cls, read: Callable[[], list[Any]]) -> Unread:
        unread = cls()
        unread._read = read
        del unread.data
        return unread

    @functools.cached_property
    def data(self) -> list[Any]:  # type: ignore[override]
        return self._read()

    @property
    def is_read(self) -> bool:
        return "data" in vars(self)

    def __copy__(self) -> Any:
        return list(self.data)

    def __reduce__(self) -> Any:
        return list, (), None, iter(self.data)
