"""A module's state_dict, as Lightning's hooks and Fabric's filters leave it and expect it."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any

import torch

from tiepoint._adapters.lightning.rest import is_sharded
from tiepoint._adapters.torch import subclasses
from tiepoint._adapters.torch.replicas import Replication
from tiepoint._core.model import Model, describe, is_extra_state, without_wrappers


def unwrapped(module: torch.nn.Module) -> Any:
    is_wrapped = isinstance(module, torch.nn.parallel.DistributedDataParallel)
    return module.module if is_wrapped else module


def described(module: Any) -> Model:
    """Lightning asks the module inside DDP for its state_dict, which that may have overridden."""
    model = describe(inner := unwrapped(module))
    if inner is not module:
        (replication := Replication()).add("", module)
        model.replicas, model.replica_group = replication.among(model.tensors), replication.group
        model.replica_group = module.process_group.size()
    return model


def as_changed(module: Model, state_dict: Mapping[str, Any], is_first: bool) -> Model:
    """What is saved in place of `module`, whose state_dict a hook or a filter has changed. As in
    Lightning, the first rank's whole tensors count."""
    own = {k: v for k, v in state_dict.items() if is_sharded(v) or (is_first and _is_stored(k, v))}
    return _Changed(own, module)


class _Changed(Model):
    def __init__(self, state_dict: Mapping[str, Any], module: Model) -> None:
        super().__init__(state_dict)
        self._module, self.buffers = module, module.buffers

    def holder(self) -> Model:
        return self._module


def _is_stored(key: str, value: Any) -> bool:
    return isinstance(value, torch.Tensor) or is_extra_state(key)


def outline(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """What the stored tensors do not tell: the keys in their order, the devices, the modules'
    versions, and the entries that are no tensors."""
    # torch.load moves these as its map_location says.
    devices = {
        value.device: torch.empty(0, device=value.device)
        for value in state_dict.values()
        if isinstance(value, torch.Tensor)
    }
    return {
        "keys": {
            key: devices[value.device] if isinstance(value, torch.Tensor) else None
            for key, value in state_dict.items()
        },
        "others": {key: value for key, value in state_dict.items() if not _is_stored(key, value)},
        "metadata": getattr(state_dict, "_metadata", None),
    }


def restored(
    stored: Mapping[str, Any], saved: Mapping[str, Any] | None, own: Mapping[str, Any]
) -> dict[str, Any]:
    """The state_dict with this `outline`, which release 2 did not save. Where only a wrapper such
    as torch.compile's is in the way, the keys are those of `own`."""
    saved = saved or {"keys": {}, "others": {}, "metadata": getattr(own, "_metadata", None)}
    keys = {without_wrappers(key): key for key in (*saved["keys"], *own)}
    values = {**stored, **{without_wrappers(key): v for key, v in saved["others"].items()}}
    result: Any = collections.OrderedDict()
    for key, beside in saved["keys"].items():
        if (name := without_wrappers(key)) in values:
            value = values.pop(name)
            stays = beside is None or is_sharded(value)
            result[keys[name]] = value if stays else value.to(beside.device)
    result.update({keys.get(name, name): value for name, value in values.items()})
    if saved["metadata"] is not None:
        result._metadata = saved["metadata"]
    return result  # type: ignore[no-any-return]


def needs_template(value: Any) -> bool:
    """Whether a load must be shown what to make, as for a sharded or a quantized tensor."""
    return is_sharded(value) or (isinstance(value, torch.Tensor) and subclasses.is_composite(value))


def templates(module: torch.nn.Module, own: Mapping[str, Any]) -> dict[str, Any]:
    """New tensors for those entries of its state_dict. Tied ones stay tied."""
    parameters = dict(module.named_parameters(remove_duplicate=False))
    wanted = {key: parameters.get(key, one) for key, one in own.items() if needs_template(one)}
    copies = {id(one): one.detach().clone() for one in {id(t): t for t in wanted.values()}.values()}
    return {without_wrappers(key): copies[id(one)] for key, one in wanted.items()}


def sharded_as(own: Mapping[str, Any], state_dict: dict[str, Any]) -> None:
    """Cuts the whole tensors that a hook has put under the names of sharded ones."""
    from torch.distributed.tensor import distribute_tensor

    for key, value in state_dict.items():
        if is_sharded(own.get(key)) and isinstance(value, torch.Tensor) and not is_sharded(value):
            mesh, placements = own[key].device_mesh, own[key].placements
            state_dict[key] = distribute_tensor(value, mesh, placements, src_data_rank=None)
