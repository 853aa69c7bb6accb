"""Loads what optimizers.py saves. The checkpoint alone says what state there is."""

from __future__ import annotations

from typing import Any

import torch

from tiepoint._adapters.torch import subclasses, tensors as torch_tensors
from tiepoint._adapters.torch.optimizers import (
    EMPTY_GROUPS,
    NOT_OPTIONS,
    Optimizer,
    Share,
    describe,
    refuse_composite_in,
)
from tiepoint._core import layout as _layout, tree as _tree
from tiepoint._core.state import STATE_PART
from tiepoint._core.tree import OPTIMIZER_KEY, Node, label_of
from tiepoint._errors import MismatchError
from tiepoint._load import restore as _restore
from tiepoint._load.load_model import Context, ModelNames
from tiepoint._load.source import Source
from tiepoint._shard import Shape


def plan_loads(given: list[Any], model: ModelNames, context: Context) -> list[OptimizerLoad]:
    return [OptimizerLoad(one, model, context) for one in describe(given, model.model)]


class OptimizerLoad:
    """Plans the load of one optimizer, and changes it only in `finish`.

    Attributes:
        claimed: The stored names whose entries it takes.
        missing: The model's names that have none.
    """

    def __init__(self, optimizer: Optimizer, model: ModelNames, context: Context) -> None:
        part, source, restorer = model.part, context.source, context.restorer
        self._optimizer = optimizer
        self._part, self._source, self._restorer = part, source, restorer
        self._wanted = context.wanted
        self._device_for = model.device_for
        self._entries = source.reserved(OPTIMIZER_KEY, part)
        self.claimed: list[str] = []
        self.missing: list[str] = []
        self._options: dict[int, _restore.Finish] = {}
        self._states: dict[torch.Tensor, dict[Any, _restore.Finish]] = {}
        self._shared: _restore.Finish = dict
        for index, group in enumerate(self._optimizer.outer.param_groups):
            found = []
            for parameter, shares in optimizer.members(group):
                names = [
                    next((n for n in model.stored_names(share.names) if n in self._entries), None)
                    for share in shares
                ]
                present = [name for name in names if name is not None]
                self.missing += [s.names[0] for s, n in zip(shares, names, strict=True) if not n]
                found += present
                if present and self._optimizer.holds_state_of(parameter):
                    self._check_alike(shares, names)
                    self._plan_state(parameter, shares, present)
            self.claimed += found
            if found:
                self._options[index] = plan_options(group, found, part, context)
        for name in self.claimed:
            if shared := self._entries[name].get("shared"):
                self._shared = restorer.plan(shared, None, (OPTIMIZER_KEY, part, name, "shared"))
            saved = self._entries[name].get(EMPTY_GROUPS, [])
            if saved and len(saved) == len(empty := optimizer.empty_groups()):
                for index, options in zip(empty, saved, strict=True):
                    self._options[index] = restorer.plan(options, None, (OPTIMIZER_KEY, part, name))

    def _check_alike(self, shares: list[Share], names: list[str | None]) -> None:
        """The tensors in one flat parameter have one step count, and state for all or for none."""
        if len(names) == 1:
            return
        summaries = [
            name and summary_of(self._entries[name]["state"], self._source) for name in names
        ]
        for share, other in zip(shares, summaries, strict=True):
            if other != summaries[0]:
                raise MismatchError(
                    f"{shares[0].names[0]!r} and {share.names[0]!r} share a flat parameter here, "
                    "but their saved optimizer state differs in kind or in its step count; "
                    "wrap the model with use_orig_params=True"
                )

    def _plan_state(self, parameter: Any, shares: list[Share], names: list[str]) -> None:
        entry = self._entries[names[0]]
        current = self._optimizer.local.state.get(parameter, {})
        device = torch_tensors.device_of(parameter)
        if torch_tensors.is_meta(parameter):
            device = self._device_for(parameter) or device
        finishes = self._states[parameter] = {}
        for key, node in entry["state"].items():
            path = (OPTIMIZER_KEY, self._part, names[0], key)
            tag, bare = _tree.untagged(node)
            if tag == _tree.LIKE_PARAMETER:
                dtype = self._source.tensors[STATE_PART][bare[1]].dtype
                has_padding = shares[0].slot is not None
                tensor = _state_like(parameter, current.get(key), dtype, device, has_padding)
                for share, name in zip(shares, names, strict=True):
                    stored_name = _tree.untagged(self._entries[name]["state"][key])[1][1]
                    label = label_of((OPTIMIZER_KEY, self._part, name, key))
                    layout = _layout.layout_of(share.of(tensor), label)
                    self._wanted.add(STATE_PART, stored_name, layout, label)
                finishes[key] = lambda tensor=tensor: tensor  # type: ignore[misc]
                continue
            if tag == _tree.TENSOR_SUBCLASS:
                refuse_composite_in(shares[0], path)
                finishes[key] = self._plan_composite(bare, parameter, device, path)
                continue
            given = None
            if _tree.is_marked(node, "tensor"):
                given = self._other_state(parameter, current.get(key), node[1])
            # PyTorch keeps the step count on the CPU, unless the step itself runs on the device.
            options = entry["options"]
            on_cpu = key == "step" and not (options.get("fused") or options.get("capturable"))
            scope = _restore.Scope(device=None if on_cpu else device)
            finishes[key] = self._restorer.plan(node, given, path, scope)

    def _plan_composite(
        self, fields: Node, parameter: Any, device: torch.device, path: _tree.Path
    ) -> _restore.Finish:
        names = {key: node[1] for key, node in fields["tensors"].items()}
        stored = {key: self._source.tensors[STATE_PART][name] for key, name in names.items()}

        def allocate(key: str, shape: Shape) -> torch.Tensor:
            return torch.empty(
                shape, dtype=torch_tensors.dtype_named(stored[key].dtype), device=device
            )

        recipe, label = self._restorer.plan(fields["recipe"], None, path)(), label_of(path)
        shapes = {key: tensor.shape for key, tensor in stored.items()}
        tensor = subclasses.rebuilt(recipe, shapes, parameter, allocate, label)
        for key, inner in (subclasses.inner_tensors(tensor) or {}).items():
            self._wanted.add(STATE_PART, names[key], _layout.layout_of(inner, label), label)
        return lambda: tensor

    def _other_state(self, parameter: Any, current: Any, stored_name: str) -> Any:
        """Where a tensor of another shape than its parameter goes, or None for a plain new one."""
        stored = self._source.tensors[STATE_PART][stored_name]
        dtype = torch_tensors.dtype_named(stored.dtype)
        if isinstance(current, torch.Tensor) and (current.dtype, current.shape) == (
            dtype,
            stored.shape,
        ):
            return current
        if stored.shape and torch_tensors.is_dtensor(parameter):
            # As optimizers make their row and column statistics.
            return parameter.detach().new_zeros(stored.shape, dtype=dtype)
        return None

    def finish(self) -> None:
        outer, local = self._optimizer.outer, self._optimizer.local
        for index, options in self._options.items():
            outer.param_groups[index].update(options())
        if local is not outer:
            outer._sync_param_groups(outer.param_groups, local.param_groups)
        for parameter, finishes in self._states.items():
            local.state.pop(parameter, None)
            if finishes:
                local.state[parameter] = {key: finish() for key, finish in finishes.items()}
        shared = self._shared()
        local.state.update(shared.pop("state", {}))
        if shared or _customises_loading(local):
            self._load_as_a_whole(shared)

    def _load_as_a_whole(self, shared: dict[str, Any]) -> None:
        """Optimizer.load_state_dict would cast state to its parameter's dtype, so only an optimizer
        that has changed it gets that call."""
        local = self._optimizer.local
        numbers = {id(p): number for number, p in enumerate(self._optimizer.local_parameters)}
        state = {numbers.get(id(key), key): value for key, value in local.state.items()}
        groups = [
            group | {"params": [numbers[id(parameter)] for parameter in group["params"]]}
            for group in local.param_groups
        ]
        local.load_state_dict({"state": state, "param_groups": groups} | shared)

    def drop(self, dropped: list[torch.Tensor], kept: torch.Tensor) -> None:
        """Follows the model, in which the `dropped` parameters have become `kept`."""
        outer = self._optimizer.outer
        has_kept = any(p is kept for group in outer.param_groups for p in group["params"])
        for group in outer.param_groups:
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


def plan_options(
    group: dict[str, Any], names: list[str], part: str, context: Context
) -> _restore.Finish:
    """For a parameter group whose entries have these stored names."""
    entries = context.source.reserved(OPTIMIZER_KEY, part)
    options = entries[names[0]]["options"]
    for name in names[1:]:
        other = entries[name]["options"]
        if other != options:
            # As text, a NaN equals itself.
            keys = [k for k in options | other if repr(options.get(k)) != repr(other.get(k))]
            if keys:
                raise MismatchError(
                    f"{names[0]!r} and {name!r} share a parameter group here, but were saved "
                    f"with different {keys[0]!r}; put them in groups of their own"
                )
    # An option that is a tensor stays the object that a captured graph refers to.
    current = {
        key: group[key] if _layout.is_tensor(group.get(key)) and _is_inline(node) else None
        for key, node in options.items()
    }
    return context.restorer.plan(options, current, (OPTIMIZER_KEY, part, names[0]))


def summary_of(state: dict[Any, Node], source: Source) -> dict[Any, Any]:
    """Equal for the saved states that one flat parameter can hold together."""

    def summary(node: Node) -> Any:
        tag, bare = _tree.untagged(node)
        if not _tree.is_marked(bare, "tensor"):
            return node
        tensor = source.tensors[STATE_PART][bare[1]]
        return tensor.dtype, None if tag == _tree.LIKE_PARAMETER else tensor.checksum

    return {key: summary(node) for key, node in state.items()}


def _is_inline(node: Node) -> bool:
    return _tree.untagged(node)[0] == _tree.INLINE_TENSOR


def _state_like(
    parameter: Any, current: Any, dtype: str, device: torch.device, has_padding: bool
) -> torch.Tensor:
    """Memory for state in the parameter's sharding: what the optimizer has, if that fits."""
    if (
        isinstance(current, torch.Tensor)
        and torch_tensors.dtype_name(current.dtype) == dtype
        and current.shape == parameter.shape
        and getattr(current, "placements", None) == getattr(parameter, "placements", None)
        and not torch_tensors.is_meta(current)
        and not subclasses.is_composite(current)
    ):
        return current
    if subclasses.is_composite(parameter) and not torch_tensors.is_dtensor(parameter):
        parameter = torch.empty(parameter.shape, device="meta")
    tensor = torch_tensors.allocate_like(parameter, dtype, device)
    return tensor.zero_() if has_padding else tensor


def _customises_loading(optimizer: Any) -> bool:
    return bool(
        type(optimizer).load_state_dict is not torch.optim.Optimizer.load_state_dict
        or optimizer._optimizer_load_state_dict_pre_hooks
        or optimizer._optimizer_load_state_dict_post_hooks
    )
