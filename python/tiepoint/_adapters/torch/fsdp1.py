"""FullyShardedDataParallel. Its state_dict() gathers, so the flat parameters are read instead."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from tiepoint._core.model import EXTRA_STATE
from tiepoint._errors import LayoutError
from tiepoint._shard import Shard


class Slot(NamedTuple):
    """An original parameter's share of a tensor that an optimizer sees.

    Attributes:
        value: The parameter's entry in the model.
        where: The share's place in the flattened tensor.
        trainable: Whether it requires a gradient.
    """

    value: Shard
    where: slice
    trainable: bool

    def share_of(self, tensor: torch.Tensor) -> Shard:
        """The same share of optimizer state, which is laid out like the parameter."""
        local = tensor.detach().view(-1)[self.where]
        return Shard.flat(local, self.value.shape, self.value.start or 0)


class FlatParameters:
    """The state of a module tree that has FSDP units in it.

    Attributes:
        slots: For each flat or original parameter, by id, the shares that it holds.
        recast_buffers: Buffers that mixed precision has cast, by name, beside their stand-ins.
        replicated: The entries of each unit that is hybrid or not sharded, and its number of ranks.
    """

    @classmethod
    def find(cls, submodules: list[tuple[str, nn.Module]]) -> FlatParameters | None:
        fsdp = sys.modules.get("torch.distributed.fsdp")
        units = [m for _, m in submodules if fsdp and isinstance(m, fsdp.FullyShardedDataParallel)]
        return cls(submodules, units) if units else None

    def __init__(self, submodules: list[tuple[str, nn.Module]], units: list[Any]) -> None:
        self._submodules = submodules
        self._handles = [unit._handle for unit in units if unit._handle is not None]
        self._shards: dict[int, dict[str, Shard]] = {}
        self._buffer_dtypes: dict[str, torch.dtype] = {}
        self.slots: dict[int, list[Slot]] = {}
        self.recast_buffers: dict[str, torch.Tensor] = {}
        for unit in units:
            self._buffer_dtypes |= getattr(unit, "_buffer_name_to_orig_dtype", {})
        for handle in self._handles:
            self._add_unit(handle)
        self.replicated: list[tuple[list[Shard], int]] = []
        for unit in (unit for unit in units if unit._handle is not None):
            across = getattr(unit, "_inter_node_pg", None)
            if across is not None or not unit._handle.uses_sharded_strategy:
                shards = [slot.value for slot in self.slots[id(unit._handle.flat_param)]]
                size = unit.process_group.size() * (1 if across is None else across.size())
                self.replicated.append((shards, size))

    def _add_unit(self, handle: Any) -> None:
        flat = handle.flat_param
        if handle._training_state.name == "SUMMON_FULL_PARAMS":
            raise LayoutError("leave summon_full_params() before saving or loading an FSDP model")
        if not all(flat._contiguities) or any(e is not None for e in flat._param_extensions):
            raise LayoutError(
                f"the FSDP unit of {flat._fqns[0]!r} has tensor-parallel or channels-last "
                "parameters, which are supported under fully_shard only"
            )
        # From the first forward pass on, `flat` itself is at times the gathered parameter.
        local = getattr(flat, "_local_shard", flat).detach()
        slots = self.slots[id(flat)] = []
        for index, (name, module, _) in enumerate(flat._param_infos):
            info = flat._shard_param_infos[index]
            begin = info.offset_in_shard or 0
            where = slice(begin, begin + (info.numel_in_shard or 0))
            shard = Shard.flat(local[where], flat._shapes[index], info.intra_param_start_idx or 0)
            self._shards.setdefault(id(module), {})[name] = shard
            original = flat._params[index] if flat._params else flat
            slots.append(Slot(shard, where, original.requires_grad))
            if original is not flat:
                self.slots[id(original)] = [Slot(shard, slice(None), original.requires_grad)]
        for name, module, _, kept_name, kept_module, _ in flat._shared_param_infos:
            self._shards.setdefault(id(module), {})[name] = self._shards[id(kept_module)][kept_name]

    def state_dict(self) -> dict[str, Any]:
        from torch.distributed.fsdp._common_utils import clean_tensor_name

        entries: dict[str, Any] = {}
        for prefix, module in self._submodules:
            shards = self._shards.get(id(module), {})
            for name, shard in shards.items():
                entries[prefix + name] = shard
            for name, parameter in module._parameters.items():
                if parameter is not None and name not in shards and id(parameter) not in self.slots:
                    entries[prefix + name] = parameter
            for name, buffer in module._buffers.items():
                if buffer is None or name in module._non_persistent_buffers_set:
                    continue
                dtype = self._buffer_dtypes.get(clean_tensor_name(prefix + name), buffer.dtype)
                entries[prefix + name] = buffer.to(dtype)
                if dtype != buffer.dtype:
                    self.recast_buffers[prefix + name] = buffer
            if _has_extra_state(module):
                entries[prefix + EXTRA_STATE] = module.get_extra_state()
        return entries

    def finish_load(self, entry: Callable[[str], Any]) -> None:
        for handle in self._handles:
            _drop_gathered_copy(handle)
        for name, buffer in self.recast_buffers.items():
            buffer.copy_(entry(name))
        for prefix, module in self._submodules:
            if _has_extra_state(module):
                module.set_extra_state(entry(prefix + EXTRA_STATE))


def run_load_hooks(module: nn.Module) -> None:
    """After a load. Hooks expect whole parameters, which only FSDP's own calls can show them."""
    from torch.distributed import fsdp

    everywhere = fsdp.FullStateDictConfig(rank0_only=False)
    kind = fsdp.StateDictType.FULL_STATE_DICT
    with fsdp.FullyShardedDataParallel.state_dict_type(module, kind, everywhere):
        module.load_state_dict(module.state_dict(), strict=False)


def _drop_gathered_copy(handle: Any) -> None:
    """A forward pass without a backward one leaves a copy, which the next pass would use."""
    flat = handle.flat_param
    if not handle.uses_sharded_strategy or not hasattr(flat, "_local_shard"):
        return
    handle.reshard(False)
    handle._prefetched = False
    for name in ("_full_param_padded", "_full_prec_full_param_padded"):
        if (gathered := getattr(flat, name, None)) is not None:
            gathered.untyped_storage().resize_(0)


def _has_extra_state(module: nn.Module) -> bool:
    return type(module).get_extra_state is not nn.Module.get_extra_state
