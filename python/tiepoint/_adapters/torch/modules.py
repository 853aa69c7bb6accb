"""PyTorch modules, under any wrappers, and lists of them."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import torch
from torch import nn

from tiepoint._adapters.torch import dtensor, fsdp1, tensors as torch_tensors
from tiepoint._adapters.transformers import (
    models as transformers_models,
    names as transformers_names,
    peft_models,
)
from tiepoint._core.assembly import Assembly
from tiepoint._core.dtypes import PACKED_PAIRS
from tiepoint._core.layout import Layout, is_tensor, is_whole, view_identity
from tiepoint._core.model import Model, Published, is_extra_state, name_in_state, without_wrappers
from tiepoint._core.state import STATE_PART
from tiepoint._errors import MismatchError, UsageError, listing
from tiepoint._shard import Shape

_DATA_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


class _Stage:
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


class Modules(Model):
    """A module, or the pipeline stages that one rank holds.

    Attributes:
        root: The model without its wrappers. None for stages of different classes.
        flat_slots: For each parameter that FSDP1 made or cut, by id, what it holds.
    """

    def __init__(self, modules: list[nn.Module]) -> None:
        super().__init__({})
        self._stages = [_Stage(module) for module in modules]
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
        roots = [stage.unwrapped() for stage in self._stages]
        same_class = len({type(root).__name__ for root in roots}) == 1
        self.root = roots[0] if same_class else None
        self.is_adapter = peft_models.has_adapter(self.root)
        if self.is_adapter:
            self._keep_adapters_alone()
        elif transformers_models.is_pretrained(self.root):
            self.base_model_prefix = str(roots[0].base_model_prefix)

    def _is_value(self, name: str, value: Any) -> bool:
        return not is_tensor(value)

    def _keep_adapters_alone(self) -> None:
        trainable = {
            id(slot.value) for slots in self.flat_slots.values() for slot in slots if slot.trainable
        }
        trainable |= {id(t) for t in self.tensors.values() if getattr(t, "requires_grad", False)}
        self._buffer_ids = {id(self.tensors[name]) for name in self.buffers if name in self.tensors}
        self._adapters = peft_models.Adapters(self.root, self.tensors, trainable, self.buffers)
        self.values, self.class_ties = self._adapters.values(), {}
        self.file_stem = peft_models.FILE_STEM
        self._take_tensors(self._adapters.tensors, self._adapters.folders)

    def _take_tensors(self, tensors: dict[str, Any], folders: dict[str, str]) -> None:
        self.tensors, self.folders = dict(tensors), dict(folders)
        self.buffers = {name for name, value in tensors.items() if id(value) in self._buffer_ids}

    def fit_to(
        self, part: str, stored: Mapping[str, Mapping[str, Any]], values: Collection[str]
    ) -> None:
        if not self.is_adapter:
            return
        in_state = stored.get(STATE_PART, {})

        def shape_of(folder: str, name: str) -> Shape | None:
            if folder == STATE_PART:
                found = in_state.get(name_in_state(part, name))
            elif folder and part:
                found = in_state.get(name_in_state(part, f"{folder}/{name}"))
            else:
                found = stored.get(folder or part, {}).get(name)
            return None if found is None else found.shape

        prefix = name_in_state(part, "")
        nested = {n.removeprefix(prefix).split("/")[0] for n in in_state if n.startswith(prefix)}
        outside = {name: self.tensors[name] for name in self._outside}
        self._adapters.choose_for_load(
            shape_of, nested if part else [p for p in stored if stored[p]]
        )
        self._take_tensors(self._adapters.tensors | outside, self._adapters.folders)
        self.values = {name: value for name, value in self.values.items() if name in values}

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

    def left_unloaded(self) -> str | None:
        if not (self.is_adapter and self._adapters.absent):
            return None
        absent = listing(self._adapters.absent)
        return f"the checkpoint lacks the adapters {absent}, which stay as they were"

    def identity(self, value: Any) -> Hashable:
        return id(value)

    def is_wrapped(self) -> bool:
        """Whether something else than the modules holds on to the parameters, or renames them."""
        fsdp = sys.modules.get("torch.distributed.fsdp")
        holders = (*_DATA_PARALLEL, *((fsdp.FSDPModule,) if fsdp else ()))
        return any(stage.flat for stage in self._stages) or any(
            isinstance(module, holders) for _, module in self._submodules
        )

    def rewritten_by_forward(self) -> set[int]:
        """The ids of the parameters that PyTorch's own modules change in a forward pass."""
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
        if others or self.is_wrapped() or self.is_adapter:
            return None
        is_plain = all(key == stage.plain_name(key) for key in stage.state_dict)
        return stage.module if is_plain else None

    def is_pretrained(self) -> bool:
        return self.is_adapter or transformers_models.is_pretrained(self.root)

    def attached_files(self, *, untied: bool) -> dict[str, bytes]:
        if self.is_adapter:
            return self._adapters.attached_files()
        if not self.is_pretrained():
            return {}
        weights = {
            name: t
            for name, t in self.tensors.items()
            if name not in self.buffers and name not in self._outside
        }
        return transformers_models.attached_files(self.root, weights, untied=untied)

    def published(self, layouts: Mapping[str, Layout], tied: Collection[str]) -> Published:
        if self.is_adapter or not self.is_pretrained():
            return Published()
        # C++ also ties two parameters that are the identical view of one memory.
        views: dict[Hashable, list[str]] = {}
        for name, value in self.tensors.items():
            views.setdefault(view_identity(value), []).append(name)
        tied = {*tied, *(name for names in views.values() if len(names) > 1 for name in names)}
        kinds = {
            name: (layout.dtype, layout.shape)
            for name, layout in layouts.items()
            if layout.dtype != PACKED_PAIRS
        }
        return transformers_names.for_save(self.root, kinds, tied)

    def converted(self, stored: Mapping[str, Shape]) -> Mapping[str, str | Assembly]:
        if self.is_adapter or not self.is_pretrained():
            return {}
        return transformers_names.convert(self.root, stored, self.tensors)

    def ignores(self, stored_name: str) -> bool:
        if self.is_adapter:
            return self._adapters.is_derived(stored_name)
        return self.is_pretrained() and transformers_models.ignores(self.root, stored_name)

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
        registered = {
            id(tensor)
            for _, module in self._submodules
            for tensor in (*module._parameters.values(), *module._buffers.values())
            if tensor is not None
        }
        if self.is_adapter:
            self._adapters.set_values(self.values)
        for stage in self._stages:
            if stage.flat:
                stage.flat.finish_load(lambda key, s=stage: self._entry(s, key))  # type: ignore[misc]
            elif not self.is_adapter:
                entries = {key: self._entry(stage, key) for key in stage.state_dict}
                if apart := [key for key, value in entries.items() if id(value) not in registered]:
                    _hand_over(stage, entries, apart)

    def _entry(self, stage: _Stage, key: str) -> Any:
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


def _hand_over(stage: _Stage, entries: dict[str, Any], apart: list[str]) -> None:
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
