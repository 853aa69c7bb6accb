"""Loads what optimizer_save.py saves. The checkpoint alone says what state there is."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from tiepoint._adapters.torch import lent_state, state_tensors, tensors as torch_tensors
from tiepoint._adapters.torch.optimizers import EMPTY_GROUPS, Optimizer, Share, describe
from tiepoint._adapters.torch.whole_optimizer import WholeLoad
from tiepoint._core import dtypes as _dtypes, layout as _layout, tree as _tree
from tiepoint._core.state import STATE_PART
from tiepoint._core.tree import OPTIMIZER_KEY, OPTIMIZER_RECORD_KEY, Node, Path, label_of
from tiepoint._errors import LayoutError, MismatchError, listing
from tiepoint._load import restore as _restore
from tiepoint._load.load_model import Context, ModelNames
from tiepoint._load.optimizer_entries import WHOLE, WITHOUT_IT, Entries, record_of
from tiepoint._load.source import Source
from tiepoint._results import qualified

_OPTIONS = _restore.Scope(in_object=True, tensor=lambda *_: None)


def plan_loads(given: list[Any], model: ModelNames, context: Context) -> list[Any]:
    entries, optimizers = Entries(context.source, model.part), describe(given, model.model)
    names = _StoredNames(optimizers, entries, model)
    loads: list[Any] = []
    for number, optimizer in enumerate(optimizers):
        record, is_own = record_of(context.source, model.part, number)
        if WHOLE not in record:
            loads.append(OptimizerLoad(optimizer, number, names, model, context))
        elif is_own:
            loads.append(WholeLoad(optimizer, number, record, model, context))
        else:
            label = label_of((OPTIMIZER_RECORD_KEY, model.part, number))
            raise context.source.other_layout(label, WITHOUT_IT)
    return loads


class _StoredNames:
    """The name of each parameter's entry."""

    def __init__(self, optimizers: list[Optimizer], entries: Entries, model: ModelNames) -> None:
        self.entries, self._model = entries, model
        self._by_position: dict[str, str] = {}
        if model.hooks.unknown:
            # Nothing says what a hook renames to what. As in PyTorch, the order decides.
            stored = {one.stored_name for one in model.hooks.unknown.values()}
            old = [name for name in entries if name in stored]
            shares = [share for optimizer in optimizers for share in optimizer.all_shares()]
            new = [share.names[0] for share in shares if self.of(share) is None]
            self._by_position = dict(zip(new, old, strict=True)) if len(new) == len(old) else {}

    def paired_in_vain(self, optimizer: Optimizer) -> list[Any]:
        """After the model's load: the parameters that no hook has filled after all."""
        vain = {
            n for n in self._by_position if qualified(self._model.part, n) in self._model.missing
        }
        return [
            p for names, p in (optimizer.named_parameters() if vain else ()) if names[0] in vain
        ]

    def of(self, share: Share) -> str | None:
        found = (name for name in self._model.stored_names(share.names) if name in self.entries)
        return next(found, self._by_position.get(share.names[0]))


class OptimizerLoad:
    """Plans the load of one optimizer by name, and changes it only in `finish`.

    Attributes:
        claimed: The stored names whose entries it takes.
        missing: The model's names that have none.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        number: int,
        stored: _StoredNames,
        model: ModelNames,
        context: Context,
    ) -> None:
        self._optimizer, self._model, self._context = optimizer, model, context
        self._entries = stored.entries
        self._stored_names = stored
        reuses = not _sees_state_first(optimizer.local)
        self._tensors = state_tensors.TensorRestorer(
            context, optimizer.local_parameters, reuses=reuses
        )
        self.claimed: list[str] = []
        self.missing: list[str] = []
        self._options: dict[int, _restore.Finish] = {}
        self._states: dict[torch.Tensor, _restore.Finish] = {}
        self._shared: _restore.Finish = dict
        self._read_record(number)
        groups = getattr(optimizer.outer, "param_groups", [])
        if not groups:
            self.missing.append(type(optimizer.outer).__name__)
        for index, group in enumerate(groups):
            found = []
            for parameter, shares in optimizer.members(group):
                names = list(map(stored.of, shares))
                present = [name for name in names if name is not None]
                self.missing += [s.names[0] for s, n in zip(shares, names, strict=True) if not n]
                found += present
                if present and optimizer.holds_state_of(parameter):
                    self._check_alike(shares, names)
                    self._states[parameter] = self._plan_state(parameter, shares, present)
            self.claimed += found
            if found:
                self._options[index] = plan_options(group, found, self._entries, context)
                self._check_kind(found[0])
        for name in self.claimed:
            self._plan_unowned(name)

    def _read_record(self, number: int) -> None:
        source, optimizer = self._context.source, self._optimizer
        record, is_own = record_of(source, self._entries.part, number)
        records: Node = source.reserved(OPTIMIZER_RECORD_KEY, self._entries.part)
        was_split = _tree.is_marked(records.get(number), "per_rank")
        self._has_undeclared = bool(record.get("undeclared"))
        usual = optimizer.signature() if optimizer.is_pytorchs else None
        is_same = source.has_same_ranks and record.get("signature", usual) == optimizer.signature()
        # The parameters for which this rank had no state that it stepped.
        self._without = set(record.get("without", ()) if is_same and is_own else ())
        self._idle = set(record.get("idle", ()) if is_same and is_own else ())
        self._may_split = was_split or not optimizer.is_pytorchs
        self._lends_all = source.world_size > 1 and not is_same
        self._lent: list[torch.Tensor] = []

    def _plan_unowned(self, name: str) -> None:
        """An optimizer's first entry holds what belongs to no parameter."""
        stored, restorer = self._entries.stored[name], self._context.restorer
        path = (OPTIMIZER_KEY, self._entries.part, name)
        if "shared" in stored:
            device = self._optimizer.device_of(
                self._optimizer.named_parameters()[0][1], self._model
            )

            def device_for(_: Path, traits: Any) -> torch.device:
                return device if traits and "device" in traits else torch.device("cpu")

            scope = self._tensors.scope({}, device_for, None)
            node = self._entries.field(name, "shared")
            self._shared = restorer.plan(node, None, (*path, "shared"), scope)
        saved = self._entries.field(name, EMPTY_GROUPS) if EMPTY_GROUPS in stored else []
        if saved and len(saved) == len(empty := self._optimizer.empty_groups()):
            for index, options in zip(empty, saved, strict=True):
                group = self._optimizer.outer.param_groups[index]
                self._options[index] = restorer.plan(options, group, path, _OPTIONS)

    def _check_kind(self, name: str) -> None:
        """PyTorch's optimizers would fail in their next step with the options of another kind."""
        local = self._optimizer.local
        if not (self._context.is_strict and self._optimizer.is_pytorchs):
            return
        # Their __setstate__ adds the options that earlier releases lacked.
        group: dict[str, Any] = {**self._entries.field(name, "options"), "params": []}
        trial = {"defaults": {}, "state": {}, "param_groups": [group]}
        object.__new__(type(local)).__setstate__(trial)
        needed = inspect.signature(type(local)).parameters
        if lacking := [key for key in local.defaults if key in needed and key not in group]:
            raise LayoutError(
                f"{label_of((OPTIMIZER_KEY, self._entries.part, name))} was saved without the "
                f"options {listing(lacking)}, and so not by {type(local).__name__}; make the "
                f"optimizer that saved it, or {WITHOUT_IT}"
            )

    def _check_alike(self, shares: list[Share], names: list[str | None]) -> None:
        """The tensors in one flat parameter have one step count, and state for all or for none."""
        if len(names) == 1:
            return
        source = self._context.source
        summaries = [name and summary_of(self._entries[name]["state"], source) for name in names]
        for share, other in zip(shares, summaries, strict=True):
            if other != summaries[0]:
                raise MismatchError(
                    f"{shares[0].names[0]!r} and {share.names[0]!r} share a flat parameter here, "
                    "but their saved optimizer state differs in kind or in its step count; "
                    "wrap the model with use_orig_params=True"
                )

    def _plan_state(self, parameter: Any, shares: list[Share], names: list[str]) -> _restore.Finish:
        is_flat = shares[0].slot is not None
        cut = state_tensors.cut_of(parameter, is_flat=is_flat)
        if not cut and names[0] in self._without:
            return dict
        if is_idle := not cut and names[0] in self._idle:
            entry = {"options": self._entries.field(names[0], "options")}
            entry["state"] = self._entries.field(names[0], _tree.IDLE_STATE)
        else:
            entry = self._entries[names[0]]
        if is_idle or (self._lends_all and not cut):
            self._lent.append(parameter)
        shape = self._model.shape_after_load(shares[0].names[0], parameter)
        is_resized = not cut and not _layout.has_shape(parameter, shape)
        pattern = torch.empty(shape, device="meta") if is_resized else parameter
        current = getattr(self._optimizer.local, "state", {}).get(parameter, {})
        device = self._optimizer.device_of(parameter, self._model)
        # PyTorch keeps the step count on the CPU, unless the step itself runs on the device.
        steps_beside = entry["options"].get("fused") or entry["options"].get("capturable")

        def device_for(path: Path, _: Any) -> torch.device:
            return torch.device("cpu") if path[-1] == "step" and not steps_beside else device

        scope = self._tensors.scope({state_tensors.OWN_PARAMETER: parameter}, device_for, cut)
        casts = self._casts(names[0], shares[0])
        tensors, finishes = {}, {}
        for key, node in entry["state"].items():
            path = (OPTIMIZER_KEY, self._entries.part, names[0], key)
            tag, bare = _tree.untagged(node)
            is_composite = tag == _tree.TENSOR_SUBCLASS
            if is_composite and is_flat:
                raise shares[0].refusal_of_blocks(path)
            if tag != _tree.LIKE_PARAMETER and not (
                is_composite and tuple(bare.get("shape", shape)) == shape
            ):
                finishes[key] = self._context.restorer.plan(node, current.get(key), path, scope)
                continue
            if self._has_undeclared:
                self._tensors.refuse_of_other_ranks(node, path)
            if is_flat:
                tensors[key] = self._flat(parameter, current.get(key), shares, names, key, device)
            else:
                tensors[key] = self._tensors.like(
                    node, pattern, current.get(key), device, path, casts
                )
        return lambda: {
            key: tensors[key] if key in tensors else finishes[key]() for key in entry["state"]
        }

    def _casts(self, stored_name: str, share: Share) -> dict[str, str]:
        """State that had its parameter's dtype follows a cast of that, as the step requires."""
        saved = self._context.source.tensors[self._entries.part].get(stored_name)
        entry = self._model.model.tensors.get(share.names[0])
        if saved is None or not isinstance(entry, torch.Tensor):
            return {}
        dtypes = saved.dtype, torch_tensors.dtype_name(entry.dtype)
        return dict([dtypes]) if all(map(_dtypes.is_plain_float, dtypes)) else {}

    def _flat(
        self,
        parameter: Any,
        current: Any,
        shares: list[Share],
        names: list[str],
        key: str,
        device: Any,
    ) -> torch.Tensor:
        """State for a parameter of FSDP1, which holds pieces of several stored tensors."""
        stored = [_tree.untagged(self._entries[name]["state"][key])[1][1] for name in names]
        dtype = self._context.source.tensors[STATE_PART][stored[0]].dtype
        tensor: torch.Tensor = self._tensors.memory_for(parameter, current, dtype, device, {})
        for share, name, stored_name in zip(shares, names, stored, strict=True):
            label = label_of((OPTIMIZER_KEY, self._entries.part, name, key))
            layout = _layout.layout_of(share.of(tensor), label)
            self._context.wanted.add(STATE_PART, stored_name, layout, label)
        # It may have padding.
        return tensor if tensor is current else tensor.zero_()

    def finish(self) -> None:
        outer, local = self._optimizer.outer, self._optimizer.local
        if not self._options:
            return
        options = {index: finish() for index, finish in self._options.items()}
        states = {parameter: finish() for parameter, finish in self._states.items()}
        for parameter in self._stored_names.paired_in_vain(self._optimizer):
            states.pop(parameter, None)
        shared = self._shared()
        is_custom = shared.keys() - {"state"} or _customises_loading(local)
        if local is not outer or not is_custom:
            for index, saved in options.items():
                set_options(outer.param_groups[index], saved)
        if local is not outer:
            outer._sync_param_groups(outer.param_groups, local.param_groups)
        if is_custom:
            self._load_state_dict(states, options if local is outer else {}, shared)
        else:
            for parameter in states:
                local.state.pop(parameter, None)
            local.state.update({p: state for p, state in states.items() if state})
            local.state.update(shared.get("state", {}))
            # PyTorch's own only mend the files of its earlier releases.
            if not type(local).__setstate__.__module__.startswith("torch.optim."):
                local.__setstate__({"state": local.state, "param_groups": local.param_groups})
        if local is not outer:
            for hook in outer._optimizer_load_state_dict_post_hooks.values():
                hook(outer)
        lent_state.note(local, self._lent if local is outer else [], may_split=self._may_split)

    def _load_state_dict(
        self, states: Any, options: dict[int, Any], shared: dict[str, Any]
    ) -> None:
        """Optimizer.load_state_dict would cast state to its parameter's dtype, so only an optimizer
        that has changed it gets that call."""
        local, parameters = self._optimizer.local, self._optimizer.local_parameters
        numbers = {id(parameter): number for number, parameter in enumerate(parameters)}
        current = getattr(local, "state", {})
        state = {numbers[id(p)]: states.get(p, current.get(p)) for p in parameters}
        state = {number: one for number, one in state.items() if one} | shared.pop("state", {})
        groups = [
            {**group, **options.get(index, {}), "params": [numbers[id(p)] for p in group["params"]]}
            for index, group in enumerate(local.param_groups)
        ]
        local.load_state_dict({"state": state, "param_groups": groups} | shared)

    def drop(self, dropped: list[torch.Tensor], kept: torch.Tensor) -> None:
        self._optimizer.drop(dropped, kept)


def set_options(group: dict[str, Any], saved: dict[str, Any]) -> None:
    for key, value in saved.items():
        now = group.get(key)
        kinds = [(getattr(one, "dtype", None), getattr(one, "shape", None)) for one in (now, value)]
        # An option that is a tensor stays the object that a captured graph refers to.
        if (
            isinstance(now, torch.Tensor)
            and isinstance(value, torch.Tensor)
            and kinds[0] == kinds[1]
        ):
            torch_tensors.assign(now, value)
        else:
            group[key] = value


def plan_options(
    group: dict[str, Any], names: list[str], entries: Entries, context: Context
) -> _restore.Finish:
    """For a parameter group whose entries have these stored names."""
    options = entries.field(names[0], "options")
    for name in names[1:]:
        other = entries.field(name, "options")
        if other != options:
            # As text, a NaN equals itself.
            keys = [k for k in options | other if repr(options.get(k)) != repr(other.get(k))]
            if keys:
                raise MismatchError(
                    f"{names[0]!r} and {name!r} share a parameter group here, but were saved "
                    f"with different {keys[0]!r}; put them in groups of their own"
                )
    return context.restorer.plan(options, group, (OPTIMIZER_KEY, entries.part, names[0]), _OPTIONS)


def summary_of(state: dict[Any, Node], source: Source) -> dict[Any, Any]:
    """Equal for the saved states that one flat parameter can hold together."""

    def summary(node: Node) -> Any:
        tag, bare = _tree.untagged(node)
        if not _tree.is_marked(bare, "tensor"):
            return node
        tensor = source.tensors[STATE_PART][bare[1]]
        return tensor.dtype, None if tag == _tree.LIKE_PARAMETER else tensor.checksum

    return {key: summary(node) for key, node in state.items()}


def _sees_state_first(optimizer: Any) -> bool:
    return bool(
        getattr(type(optimizer), "load_state_dict", None)
        is not torch.optim.Optimizer.load_state_dict
        or "load_state_dict" in vars(optimizer)
        or optimizer._optimizer_load_state_dict_pre_hooks
    )


def _customises_loading(optimizer: Any) -> bool:
    return _sees_state_first(optimizer) or bool(optimizer._optimizer_load_state_dict_post_hooks)
