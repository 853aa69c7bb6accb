"""PyTorch modules, under any wrappers, and lists of them."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Collection, Hashable
from typing import Any

import torch
from torch import nn

from tiepoint._adapters.torch import dtensor, fsdp1, tensors as torch_tensors
from tiepoint._adapters.transformers import models as transformers_models
from tiepoint._core.layout import is_tensor, is_whole
from tiepoint._core.model import Model, is_extra_state, without_wrappers
from tiepoint._core.state import STATE_PART
from tiepoint._errors import MismatchError, UsageError, listing

_DATA_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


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
            if isinstance(submodule, _DATA_PARALLEL):
                self._replicated.append(self.plain_name(prefix))
        self.flat = fsdp1.FlatParameters.find(self.submodules)
        # This also makes FSDP2 put its sharded parameters back after an evaluation pass.
        self.state_dict: dict[str, Any] = (
            self.flat.state_dict() if self.flat else module.state_dict(keep_vars=True)
        )

    def plain_name(self, name: str) -> str:
        name = without_wrappers(name)
        for prefix in self._replicated:
            if name.startswith(prefix + "module."):
                name = prefix + name[len(prefix) + len("module.") :]
        return name

    def unwrapped(self) -> nn.Module:
        module = self.module
        for prefix, submodule in self.submodules[1:]:
            if self.plain_name(prefix):
                break
            module = submodule
        return module


def root_of(stages: list[Stage]) -> Any:
    """The model without its wrappers. None for stages of different classes."""
    roots = [stage.unwrapped() for stage in stages]
    return roots[0] if len({type(root).__name__ for root in roots}) == 1 else None


class Modules(Model):
    """A plain module, or the pipeline stages that one rank holds. It may have transformers models
    inside, whose ties count.

    Attributes:
        flat_slots: For each parameter that FSDP1 made or cut, by id, what it holds.
    """

    def __init__(self, stages: list[Stage]) -> None:
        super().__init__({})
        self._stages = stages
        self._submodules = [pair for stage in self._stages for pair in stage.submodules]
        self.flat_slots: dict[int, list[fsdp1.Slot]] = {}
        self._outside: list[str] = []
        buffer_ids = {id(b) for _, module in self._submodules for b in module._buffers.values()}
        for stage in self._stages:
            for key, value in stage.state_dict.items():
                name = stage.plain_name(key)
                self.add(name, value)
                if (
                    id(value) in buffer_ids
                    or (stage.flat and key in stage.flat.recast_buffers)
                    or (is_extra_state(name) and getattr(value, "dtype", None) == torch.uint8)
                ):
                    self.buffers.add(name)
            if stage.flat:
                self.flat_slots |= stage.flat.slots
            # Inner models first, since the outer one knows what became of their ties.
            for prefix, module in reversed(transformers_models.among(stage.submodules)):
                name = stage.plain_name(prefix)
                self.class_ties |= transformers_models.class_ties(module, name)
                self.untied_on_purpose |= transformers_models.given_up(
                    module, name, self.class_ties
                )

    def _is_value(self, name: str, value: Any) -> bool:
        return not is_tensor(value)

    def add_parameters_of(self, optimizer: Any) -> None:
        """Adds those that it trains outside the model, as a loss's own, named by their position."""
        known = {id(p) for _, module in self._submodules for p in module._parameters.values()}
        known |= {*map(id, self.tensors.values()), *self.flat_slots}
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        for number, parameter in enumerate(p for p in parameters if id(p) not in known):
            self._outside.append(name := f"outside the model.{number}")
            self.tensors[name], self.folders[name] = parameter, STATE_PART

    def sizes_itself(self, name: str) -> bool:
        value = self.tensors[name]
        if is_extra_state(name) or nn.parameter.is_lazy(value):
            return True
        # As the observers of quantization-aware training do. PyTorch's layers only rename.
        return name in self.buffers and any(
            any(value is buffer for buffer in module._buffers.values())
            and not type(module)._load_from_state_dict.__module__.startswith("torch.nn.")
            for _, module in self._submodules
        )

    def device_for(self, tensor: Any) -> Any:
        return torch.device("cpu") if id(tensor) in self._offloaded else None

    @functools.cached_property
    def _offloaded(self) -> set[int]:
        """The ids of the parameters that FSDP2 keeps on the CPU."""
        sharded = (p for _, module in self._submodules for p in dtensor.fsdp2_parameters(module))
        return {id(parameter.sharded_param) for parameter in sharded if parameter.offload_to_cpu}

    def identity(self, value: Any) -> Hashable:
        return id(value)

    def is_wrapped(self) -> bool:
        """Whether something else than the modules holds on to the parameters, or renames them."""
        fsdp = sys.modules.get("torch.distributed.fsdp")
        holders = (*_DATA_PARALLEL, *((fsdp.FSDPModule,) if fsdp else ()))
        return any(stage.flat for stage in self._stages) or any(
            isinstance(module, holders) for _, module in self._submodules
        )

    def rewritten_by_forward(self) -> Collection[int] | None:
        # flatten_parameters() moves a recurrent layer's weights, and is often called there.
        return {
            id(parameter)
            for _, module in self._submodules
            if isinstance(module, nn.RNNBase)
            or (isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.max_norm is not None)
            for parameter in module.parameters()
        }

    def only_module(self) -> nn.Module | None:
        """The model, if it is one module whose tensors go by its own names."""
        stage, *others = self._stages
        if others or self.is_wrapped():
            return None
        is_plain = all(key == stage.plain_name(key) for key in stage.state_dict)
        return stage.module if is_plain else None

    def check_retie(self, names: list[str]) -> None:
        if self.is_wrapped():
            raise UsageError(
                f"retie=True cannot join {listing(names)} under DDP or FSDP, which hold on to the "
                "parameters; tie them before wrapping the model"
            )
        kinds = {
            (t.shape, t.dtype, torch_tensors.device_of(t), getattr(t, "placements", None))
            for t in map(self.tensors.__getitem__, names)
        }
        if len(kinds) > 1:
            raise UsageError(
                f"retie=True cannot join {listing(names)}: their shapes, dtypes, devices or "
                "placements differ"
            )

    def retie(self, names: list[str]) -> None:
        kept = self.tensors[names[0]]
        dropped = {id(self.tensors[name]) for name in names} - {id(kept)}
        holders: list[dict[str, Any]] = [stage.state_dict for stage in self._stages]
        for _, module in self._submodules:
            holders += [module._parameters, module._buffers]
        for holder in holders:
            holder.update({key: kept for key, value in holder.items() if id(value) in dropped})
        super().retie(names)

    def check_loadable(self) -> None:
        for prefix, module in self._submodules:
            hook = module.__dict__.get("_hf_hook")
            if hook and any(getattr(h, "offload", False) for h in getattr(hook, "hooks", [hook])):
                raise UsageError(
                    f"the weights of {prefix[:-1] or 'the model'!r} are offloaded, so accelerate "
                    "would replace what is loaded; pass device_map= again"
                )

    def finish_load(self) -> None:
        for stage in self._stages:
            if stage.flat:
                stage.flat.finish_load(lambda key, s=stage: self._entry(s, key))  # type: ignore[misc]
        self._give_unregistered()

    def _give_unregistered(self) -> None:
        """Gives the modules what was not loaded in place."""
        registered = {
            id(tensor)
            for _, module in self._submodules
            for tensor in (*module._parameters.values(), *module._buffers.values())
            if tensor is not None
        }
        for stage in (stage for stage in self._stages if not stage.flat):
            entries = {key: self._entry(stage, key) for key in stage.state_dict}
            if apart := [key for key, value in entries.items() if id(value) not in registered]:
                _hand_over(stage, entries, apart)

    def _entry(self, stage: Stage, key: str) -> Any:
        name = stage.plain_name(key)
        return self.values.get(name, self.tensors.get(name, stage.state_dict[key]))

    def meta_buffers(self) -> list[str]:
        return [
            stage.plain_name(prefix + name)
            for stage in self._stages
            for prefix, module in stage.submodules
            for name, buffer in module._buffers.items()
            if isinstance(buffer, torch.Tensor) and torch_tensors.is_meta(buffer)
        ]


def _hand_over(stage: Stage, entries: dict[str, Any], apart: list[str]) -> None:
    """The entries that are `apart` from the module's own tensors reach it only this way: extra
    state, what a hook has made, and tensors of a new size."""
    state_dict = copy.copy(stage.state_dict)
    state_dict.update(entries)
    stage.module.load_state_dict(state_dict, strict=False)
    checked = [key for key in apart if is_whole(entries[key]) and not is_extra_state(key)]
    now = stage.module.state_dict() if checked else {}
    as_bytes = torch_tensors.to_bytes
    if stale := [k for k in checked if k in now and as_bytes(now[k]) != as_bytes(entries[k])]:
        raise MismatchError(
            f"the module did not take {listing(stale)} from its load_state_dict(), and is now only "
            "partly loaded; build it from the checkpoint, as from_pretrained does"
        )
