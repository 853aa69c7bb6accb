"""PyTorch modules, under any wrappers, and lists of them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from tiepoint._adapters.torch import (
    dtensor,
    fsdp1,
    load_hooks,
    replicas,
    tensors as torch_tensors,
)
from tiepoint._adapters.torch.stages import DATA_PARALLEL, Stage
from tiepoint._adapters.transformers import float32, models as transformers_models
from tiepoint._core.layout import is_meta, is_tensor, is_whole
from tiepoint._core.model import Handover, Model, Offer, is_extra_state
from tiepoint._core.state import STATE_PART, NeedsFloat32
from tiepoint._errors import MismatchError, UsageError, listing


def _is_derived(value: Any) -> bool:
    """Whether a hook has made it from a meta tensor, which it then keeps from getting memory."""
    if isinstance(value, nn.Parameter) or not isinstance(value, torch.Tensor) or not is_meta(value):
        return False
    return value.grad_fn is not None or value._base is not None


def rewritten_by_forward(modules: Iterable[nn.Module]) -> set[int]:
    # flatten_parameters() moves a recurrent layer's weights, and is often called there.
    kinds = nn.RNNBase, nn.Embedding, nn.EmbeddingBag
    return {
        id(parameter)
        for module in modules
        if isinstance(module, kinds)
        and (isinstance(module, nn.RNNBase) or module.max_norm is not None)
        for parameter in module.parameters()
    }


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
        self._registered_buffers = buffer_ids = {
            id(b) for _, module in self._submodules for b in module._buffers.values()
        }
        for stage in self._stages:
            for key, value in stage.state_dict.items():
                name = stage.plain_name(key)
                if id(value) not in buffer_ids and _is_derived(value):
                    value = stage.state_dict[key] = value.detach()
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
        self._replication = replicas.of(stages)
        self.replicas = self._replication.among(self.tensors)
        self.replica_group = self._replication.group

    def needs_float32(self) -> dict[str, NeedsFloat32] | None:
        holders = [
            (stage.plain_name(prefix), module)
            for stage in self._stages
            for prefix, module in float32.declarers(stage.submodules)
        ]
        return float32.of_models(holders, self.tensors) if holders else None

    def _is_value(self, name: str, value: Any) -> bool:
        is_plain = type(value) in torch_tensors.PLAIN_TYPES
        return torch_tensors.is_sparse(value) if is_plain else not is_tensor(value)

    def add_parameters_of(self, optimizer: Any) -> None:
        """Adds those that it trains outside the model, as a loss's own, named by their position."""
        known = {id(p) for _, module in self._submodules for p in module._parameters.values()}
        known |= {*map(id, self.tensors.values()), *self.flat_slots}
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        for number, parameter in enumerate(p for p in parameters if id(p) not in known):
            self._outside.append(name := f"outside the model.{number}")
            self.tensors[name], self.folders[name] = parameter, STATE_PART

    def fit_to(
        self, part: str, stored: Mapping[str, Mapping[str, Any]], values: Collection[str]
    ) -> None:
        """load_state_dict also takes the parameters that a state_dict() leaves out."""
        if unknown := stored.get(part, {}).keys() - self.tensors.keys():
            for stage, hooks in self._hooks.items():
                for key, parameter in () if stage.flat else stage.module.named_parameters():
                    if (name := stage.plain_name(key)) in unknown and not hooks.sees(name):
                        self.tensors[name] = parameter

    def is_replica(self, name: str, parameter: Any) -> bool:
        return name in self.replicas or bool(self._replication.among({name: parameter}))

    def parameter_names(self) -> Mapping[int, list[str]]:
        return self._parameter_names

    @functools.cached_property
    def _parameter_names(self) -> dict[int, list[str]]:
        names: dict[int, list[str]] = {}
        for stage in self._stages:
            for key, parameter in stage.module.named_parameters(remove_duplicate=False):
                names.setdefault(id(parameter), []).append(stage.plain_name(key))
        return names

    def module_metadata(self) -> dict[str, Any] | None:
        if not all(hasattr(stage.state_dict, "_metadata") for stage in self._stages):
            return None
        return {name: one for stage in self._stages for name, one in stage.metadata().items()}

    def device_for(self, tensor: Any) -> Any:
        return torch.device("cpu") if id(tensor) in self._offloaded else None

    @functools.cached_property
    def _offloaded(self) -> set[int]:
        """The ids of the parameters that FSDP2 keeps on the CPU."""
        sharded = (p for _, module in self._submodules for p in dtensor.fsdp2_parameters(module))
        return {id(parameter.sharded_param) for parameter in sharded if parameter.offload_to_cpu}

    def identity(self, value: Any) -> Hashable:
        # A hook makes new objects for the state_dict, one for each name of a tie.
        is_made = type(value) is torch.Tensor and id(value) not in self._registered_buffers
        return torch_tensors.view_identity(value) if is_made else id(value)

    def is_wrapped(self) -> bool:
        """Whether something else than the modules holds on to the parameters, or renames them."""
        fsdp = sys.modules.get("torch.distributed.fsdp")
        holders = (*DATA_PARALLEL, *((fsdp.FSDPModule,) if fsdp else ()))
        return any(stage.flat for stage in self._stages) or any(
            isinstance(module, holders) for _, module in self._submodules
        )

    def rewritten_by_forward(self) -> Collection[int] | None:
        return rewritten_by_forward(module for _, module in self._submodules)

    def follows_imprint(self) -> bool:
        # A subclass reads more.
        return type(self) is Modules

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

    @functools.cached_property
    def _hooks(self) -> dict[Stage, load_hooks.LoadHooks]:
        return {stage: load_hooks.LoadHooks(stage) for stage in self._stages}

    def has_load_hooks(self) -> bool:
        return any(hooks.exist for stage, hooks in self._hooks.items() if not stage.flat)

    def choose_for_hooks(self, misfits: Collection[str]) -> Callable[[str], bool]:
        for hooks in self._hooks.values():
            hooks.choose(misfits, self.tensors)
        if not any(hooks.see_any for hooks in self._hooks.values()):
            return frozenset[str]().__contains__
        inner = tuple(f"{name}." for names in self.composites.values() for name in names)

        def is_chosen(name: str) -> bool:
            value = self.tensors.get(name)
            is_empty = value is None or is_meta(value) or nn.parameter.is_lazy(value)
            can_wait = is_empty or torch_tensors.is_ordinary(value)
            if not can_wait or name in self.folders or name.startswith(inner):
                return False
            return self._stage_that_sees(name) is not None

        return is_chosen

    def _stage_that_sees(self, name: str) -> Stage | None:
        is_known = name in self.tensors or name in self.values
        for stage, hooks in self._hooks.items():
            is_elsewhere = is_known and stage.key_of(name) not in stage.state_dict
            if not stage.flat and not is_elsewhere and hooks.sees(name):
                return stage
        return None

    def hand_over(self, handover: Handover) -> tuple[list[str], list[str]]:
        registered = {
            id(tensor)
            for _, module in self._submodules
            for tensor in (*module._parameters.values(), *module._buffers.values())
        } - {id(None)}
        owners = {
            name: self._stage_that_sees(name)
            or next(stage for stage in self._stages if stage.key_of(name) in stage.state_dict)
            for name in handover.offers
        }
        has_extra = bool(self.values) or any(map(is_extra_state, self.buffers))
        missing, unexpected = [], []
        for stage, hooks in self._hooks.items():
            if stage.flat:
                continue
            offers = {name: handover.offers[name] for name in owners if owners[name] is stage}
            values = {n: v for n, v in handover.values.items() if self._stage_that_sees(n) is stage}
            # Extra state and what a hook has made reach the module only through load_state_dict.
            is_filled = not has_extra and registered.issuperset(map(id, stage.state_dict.values()))
            if hooks.are_custom or hooks.see_any or offers or not is_filled:
                loaded = self._loaded_in_place(stage, {*handover.left, *handover.offers})
                lacking, spare = hooks.run(loaded, handover._replace(offers=offers, values=values))
                missing += [name for name in lacking if hooks.sees(name)]
                unexpected += self._check_refused(stage, spare, offers)
                if offers:
                    self._look_again(stage, [name for name in offers if name in self.tensors])
        return missing, unexpected

    def _loaded_in_place(self, stage: Stage, others: Collection[str]) -> dict[str, Any]:
        keys = [
            key for key in stage.state_dict if not others or stage.plain_name(key) not in others
        ]
        return {key: self._entry(stage, key) for key in keys}

    def _check_refused(
        self, stage: Stage, names: list[str], offers: Mapping[str, Offer]
    ) -> list[str]:
        """A module may give entries that it does not take, as bitsandbytes' layers do. Those must
        be right already. It returns the other names."""
        own = [name for name in names if is_whole(self.tensors.get(name))]
        now, stale = stage.take_state_dict() if own else {}, []
        for name in own:
            saved = self.tensors[name]
            if name in offers:
                offers[name].read(saved := torch_tensors.allocate(*offers[name][:2]))
            if torch_tensors.to_bytes(now.get(stage.key_of(name), saved)) != torch_tensors.to_bytes(
                saved
            ):
                stale.append(name)
        if stale:
            raise MismatchError(
                f"the module did not take {listing(stale)} from its load_state_dict(), and is now "
                "only partly loaded; build it from the checkpoint, as from_pretrained does"
            )
        return [name for name in names if name not in self.tensors and name not in self.values]

    def _look_again(self, stage: Stage, names: list[str]) -> None:
        """The hooks may have replaced these tensors, or have made them for the state_dict alone."""
        # The old ones are freed first.
        self.tensors |= dict.fromkeys(names)
        stage.state_dict.clear()
        stage.state_dict = stage.take_state_dict()
        self.tensors |= {name: stage.state_dict.get(stage.key_of(name)) for name in names}

    def finish_load(self) -> None:
        for stage in self._stages:
            if stage.flat:
                stage.flat.finish_load(lambda key, s=stage: self._entry(s, key))  # type: ignore[misc]
                if self._hooks[stage].are_custom:
                    fsdp1.run_load_hooks(stage.module)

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
