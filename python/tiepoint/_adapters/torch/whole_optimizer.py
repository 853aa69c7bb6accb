"""An optimizer whose state cannot go by parameter name is stored as its state_dict() gives it.

Its record has that under WHOLE, its "parameters" in order, and the values of those that are
"outside" the model. What is equal on all ranks is stored once, and then loads on any number.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch

from tiepoint._adapters.torch import state_tensors, tensors as torch_tensors
from tiepoint._adapters.torch.optimizers import Optimizer
from tiepoint._core import tree as _tree
from tiepoint._core.state import Copies
from tiepoint._core.tree import OPTIMIZER_RECORD_KEY, Node, Path, label_of
from tiepoint._errors import LayoutError
from tiepoint._load.load_model import Context, ModelNames
from tiepoint._load.optimizer_entries import WHOLE, WITHOUT_IT
from tiepoint._save import encode as _encode


class _Encoder(state_tensors.TensorEncoder):
    """Also keeps the memory that different tensors share."""

    def __init__(self, encoder: _encode.Encoder, shared_storages: set[int]) -> None:
        super().__init__(encoder, compares_views=True)
        self._shared_storages = shared_storages

    def node(self, value: Any, path: Path, anchors: Mapping[str, Any], cut: str) -> Node:
        encode = super().node
        is_plain = type(value) in torch_tensors.PLAIN_TYPES and torch_tensors.is_ordinary(value)
        if not is_plain or value.untyped_storage().data_ptr() not in self._shared_storages:
            return encode(value, path, anchors, cut)
        data = value.new_empty(0, dtype=torch.uint8).set_(value.untyped_storage())
        node = self.once(data, lambda: encode(data, path, anchors, cut))
        place = [value.storage_offset(), list(value.shape), list(value.stride())]
        return _tree.tagged(
            state_tensors.VIEW, [node, torch_tensors.dtype_name(value.dtype), *place]
        )


def _described(name: str, parameter: Any) -> list[Any]:
    return [name, list(parameter.shape), torch_tensors.is_sharded(parameter)]


def encode(
    optimizer: Optimizer,
    state_dict: Any,
    path: Path,
    name_of: Callable[[list[str]], str],
    encoder: _encode.Encoder,
) -> Node:
    anchors = {name_of(names): parameter for names, parameter in optimizer.named_parameters()}
    parameters = [_described(name, parameter) for name, parameter in anchors.items()]
    # The stages of a pipeline have other tensors in the same places.
    path = (*path, f"{zlib.crc32(repr(parameters).encode()):08x}")
    scope = _Encoder(encoder, state_tensors.shared_storages(state_dict)).scope(anchors)
    outside = {
        name: encoder.reference(
            parameter,
            (*path, name),
            copies=Copies.MAY_DRIFT if torch_tensors.is_dtensor(parameter) else Copies.OWN,
        )
        for name, parameter in optimizer.outside.items()
    }
    node = encoder.encode(state_dict, (*path, WHOLE), scope)
    return {"parameters": parameters, "outside": outside, WHOLE: node}


class WholeLoad:
    """As optimizer_load.OptimizerLoad."""

    def __init__(
        self, optimizer: Optimizer, number: int, record: Node, model: ModelNames, context: Context
    ) -> None:
        self._optimizer = optimizer
        self.claimed: list[str] = []
        self.missing: list[str] = []
        path = (OPTIMIZER_RECORD_KEY, model.part, number)
        named = optimizer.named_parameters()
        _check_parameters(record["parameters"], named, model, label_of(path))
        anchors = {saved[0]: now[1] for saved, now in zip(record["parameters"], named, strict=True)}
        devices = [optimizer.device_of(parameter, model) for parameter in anchors.values()]
        devices += [t.device for t in model.model.tensors.values() if isinstance(t, torch.Tensor)]

        def device_for(_: Path, traits: Any) -> torch.device:
            kind = devices[0].type if traits is None and devices else (traits or {}).get("device")
            return next((one for one in devices if one.type == kind), torch.device("cpu"))

        tensors = state_tensors.TensorRestorer(context, [], reuses=False)
        scope = tensors.scope(anchors, device_for, None)
        self._state = context.restorer.plan(
            record[WHOLE], optimizer.local.state_dict(), path, scope
        )
        self._outside = []
        for name, node in record["outside"].items():
            if not torch_tensors.is_dtensor(anchors[name]):
                tensors.refuse_of_other_ranks(node, (*path, name))
            self._outside.append(context.restorer.plan(node, anchors[name], (*path, name)))

    def finish(self) -> None:
        for finish in self._outside:
            finish()
        outer, local = self._optimizer.outer, self._optimizer.local
        local.load_state_dict(self._state())
        if local is not outer:
            outer._sync_param_groups(local.param_groups, outer.param_groups)

    def drop(self, dropped: list[Any], kept: Any) -> None:
        self._optimizer.drop(dropped, kept)


def _check_parameters(
    saved: list[Any], named: list[tuple[list[str], Any]], model: ModelNames, label: str
) -> None:
    """Its state goes by position, so each position must mean the same parameter."""
    renamed = {one.stored_name for one in model.hooks.unknown.values()}
    fault = (
        f"{len(saved)} parameters, and has {len(named)} here" if len(saved) != len(named) else ""
    )
    for (name, shape, was_sharded), (names, parameter) in zip(saved, named, strict=False):
        if name not in renamed and name not in (*model.stored_names(names), *names):
            fault = fault or f"{name!r} where it has {names[0]!r} here"
        elif (
            shape != list(model.shape_after_load(names[0], parameter))
            or torch_tensors.is_sharded(parameter) > was_sharded
        ):
            fault = fault or f"{name!r} in another shape or sharding"
    if fault:
        raise LayoutError(
            f"{label} was saved as its own state_dict(), which fits only the same parameters in "
            f"the same order, but it had {fault}; make it as the job that saved it did, or "
            + WITHOUT_IT
        )
