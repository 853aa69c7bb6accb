"""A module tree, under any wrappers."""

from __future__ import annotations

import collections
import functools
import inspect
import itertools
from typing import Any

import torch
from torch import nn

from tiepoint._adapters.torch import fsdp1
from tiepoint._adapters.torch.tensors import view_of
from tiepoint._core.model import without_wrappers
from tiepoint._core.module_notes import USUAL

DATA_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def overrides(module: nn.Module, name: str) -> bool:
    return name in vars(module) or getattr(type(module), name) is not getattr(nn.Module, name)


def takes(method: Any, keyword: str) -> bool:
    parameters = inspect.signature(method).parameters.values()
    return any(one.name == keyword or one.kind is one.VAR_KEYWORD for one in parameters)


def live_state_dict(module: nn.Module) -> dict[str, Any]:
    """With the parameters themselves, even if it is overridden to take no `keep_vars`."""
    if takes(module.state_dict, "keep_vars"):
        return module.state_dict(keep_vars=True)
    state_dict = module.state_dict()
    parameters = module.named_parameters(remove_duplicate=False)
    for key, own in (*parameters, *module.named_buffers(remove_duplicate=False)):
        given = state_dict.get(key)
        if isinstance(given, torch.Tensor) and view_of(given) == view_of(own):
            state_dict[key] = own
    return state_dict


class Stage:
    """One module tree, and the names that it would have without its wrappers."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._replicated: list[str] = []
        # By their names in the wrapped tree, as prefixes of their tensors' names.
        self.submodules = [
            (name + "." if name else "", submodule)
            for name, submodule in module.named_modules(remove_duplicate=False)
        ]
        for prefix, submodule in self.submodules:
            if isinstance(submodule, DATA_PARALLEL):
                self._replicated.append(self.plain_name(prefix))
        self.flat = fsdp1.FlatParameters.find(self.submodules)
        # This also makes FSDP2 put its sharded parameters back after an evaluation pass.
        self.state_dict = self.flat.state_dict() if self.flat else self.take_state_dict()

    def take_state_dict(self) -> dict[str, Any]:
        prefix, inner = self.layers()[-1]
        if not (prefix and overrides(inner, "state_dict")):
            return live_state_dict(self.module)
        # A wrapper would drop what the override returns.
        own = live_state_dict(inner)
        state_dict = collections.OrderedDict((prefix + key, value) for key, value in own.items())
        if hasattr(own, "_metadata"):
            by_name = {(prefix + name).rstrip("."): one for name, one in own._metadata.items()}
            vars(state_dict)["_metadata"] = by_name
        return state_dict

    def plain_name(self, name: str) -> str:
        name = without_wrappers(name)
        for prefix in self._replicated:
            if name.startswith(prefix + "module."):
                name = prefix + name[len(prefix) + len("module.") :]
        return name

    def metadata(self) -> dict[str, Any]:
        """By prefix, what the state_dict says of the modules that have more than version 1."""
        by_name = getattr(self.state_dict, "_metadata", {})
        unusual = {name: one for name, one in by_name.items() if one != USUAL}
        return {self.plain_name(f"{name}.".lstrip(".")): dict(one) for name, one in unusual.items()}

    def key_of(self, name: str) -> str:
        """The reverse of `plain_name`, also for a name that the state_dict lacks."""
        known = name
        while known and known not in self._keys:
            known = known[: known.rstrip(".").rfind(".") + 1]
        return self._keys.get(known, "") + name[len(known) :]

    @functools.cached_property
    def _keys(self) -> dict[str, str]:
        """For modules too. Activation checkpointing takes its own name out of the keys."""
        keys = [p.replace("_checkpoint_wrapped_module.", "") for p, _ in self.submodules]
        return {self.plain_name(key): key for key in (*keys, *self.state_dict)}

    def layers(self) -> list[tuple[str, nn.Module]]:
        """The wrappers from the outermost one, and then the model, each with its prefix."""
        return list(itertools.takewhile(lambda pair: not self.plain_name(pair[0]), self.submodules))

    def unwrapped(self) -> nn.Module:
        return self.layers()[-1][1]


def root_of(stages: list[Stage]) -> Any:
    """The model without its wrappers. None for stages of different classes."""
    roots = [stage.unwrapped() for stage in stages]
    return roots[0] if len({type(root).__name__ for root in roots}) == 1 else None
