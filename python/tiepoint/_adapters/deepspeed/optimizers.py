"""DeepSpeed's ZeRO optimizers, of stages 1 to 3.

Entries are laid out as PyTorch's are, so a plain optimizer loads them and the reverse. An entry has
"master" too if that is wider than its parameter, and the first has the counters under "engine".
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tiepoint._adapters.deepspeed import engines as deepspeed_engines
from tiepoint._adapters.deepspeed.engines import Engine, Fragment, Partition
from tiepoint._adapters.torch import tensors as torch_tensors
from tiepoint._adapters.torch.optimizer_load import plan_options, set_options, summary_of
from tiepoint._adapters.torch.optimizer_save import encode_options
from tiepoint._core import tree as _tree
from tiepoint._core.layout import Described
from tiepoint._core.model import Model
from tiepoint._core.state import STATE_PART, Copies
from tiepoint._core.tree import OPTIMIZER_KEY, Node, Path, label_of
from tiepoint._errors import LayoutError, MismatchError, UsageError
from tiepoint._load import restore as _restore
from tiepoint._load.load_model import Context, ModelNames
from tiepoint._load.optimizer_entries import Entries
from tiepoint._save import encode as _encode

_SUPPORTED = ("DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3", "BF16_Optimizer")
_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_SCALER_STATE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def _engine_of(given: list[Any], model: Model) -> Engine:
    optimizer = given[0]
    if type(optimizer).__module__.startswith("accelerate."):
        optimizer = optimizer.optimizer
    if len(given) > 1 or not isinstance(model, Engine) or model.engine.optimizer is not optimizer:
        raise UsageError("give a DeepSpeed optimizer alone, with its engine as the model")
    if type(optimizer).__name__ not in _SUPPORTED:
        raise UsageError(f"{type(optimizer).__name__} is not supported; use ZeRO stage 1, 2 or 3")
    if any(group.get("use_muon") for group in optimizer.param_groups):
        raise UsageError("Muon under ZeRO is not supported; use the engine's save_checkpoint")
    if getattr(optimizer, "offload_optimizer", False) and optimizer.partial_offload != 1:
        raise UsageError("offloading a part of the optimizer is not supported; set its ratio to 1")
    return model


def _names(model: Engine, fragment: Fragment) -> list[str]:
    if id(fragment.parameter) not in model.names_of:
        raise LayoutError(
            f"the optimizer's parameter of shape {list(fragment.shape)} is not in the model"
        )
    return model.names_of[id(fragment.parameter)]


def _counters(engine: Any) -> dict[str, Any]:
    """The object that holds each."""
    holders = dict.fromkeys(_COUNTERS, engine)
    scaler = getattr(engine.optimizer, "loss_scaler", None)
    return holders | dict.fromkeys(_SCALER_STATE if scaler and scaler.dynamic else (), scaler)


def encode(
    given: list[Any],
    model: Model,
    part: str,
    name_of: Callable[[list[str]], str],
    encoder: _encode.Encoder,
) -> dict[str, Node]:
    """As optimizer_save.encode, for PyTorch."""
    model = _engine_of(given, model)
    optimizer = model.engine.optimizer
    entries: dict[str, Node] = {}
    for partition in deepspeed_engines.partitions(optimizer):
        state = optimizer.optimizer.state.get(partition.master, {})
        for fragment in partition.fragments:
            name = name_of(_names(model, fragment))
            entries[name] = _entry(partition, fragment, state, (OPTIMIZER_KEY, part, name), encoder)
    name = next(iter(entries))
    counters = {key: getattr(holder, key) for key, holder in _counters(model.engine).items()}
    entries[name]["engine"] = encoder.entries(counters, (OPTIMIZER_KEY, part, name, "engine"))
    return entries


def _entry(
    partition: Partition,
    fragment: Fragment,
    state: dict[str, Any],
    path: Path,
    encoder: _encode.Encoder,
) -> dict[str, Node]:
    def node(key: str, value: Any) -> Node:
        if key == "step" or not isinstance(value, torch.Tensor) or value.ndim == 0:
            return encoder.encode(value, (*path, key))
        if value.shape != partition.master.shape:
            raise LayoutError(f"{label_of((*path, key))} is neither one number nor one per element")
        piece = Described(fragment.layout(value))
        whole = encoder.reference(piece, (*path, key), copies=Copies.MAY_DRIFT)
        return _tree.tagged(_tree.LIKE_PARAMETER, whole)

    entry = {
        "options": encode_options(partition.group, path, encoder),
        "state": {key: node(key, value) for key, value in state.items()},
    }
    if partition.master.dtype != partition.weights.dtype:
        entry["master"] = node("master", partition.master)
    return entry


def plan_loads(given: list[Any], model: ModelNames, context: Context) -> list[OptimizerLoad]:
    return [OptimizerLoad(_engine_of(given, model.model), model, context)]


class OptimizerLoad:
    """As torch_optimizer_load.OptimizerLoad."""

    def __init__(self, engine: Engine, model: ModelNames, context: Context) -> None:
        self._engine, self._part, self._context = engine, model.part, context
        self._optimizer = engine.engine.optimizer
        self._entries = Entries(context.source, model.part)
        self.claimed: list[str] = []
        self.missing: list[str] = []
        self._states: list[tuple[torch.Tensor, dict[str, _restore.Finish]]] = []
        # The reused state of the parameters that were saved without any.
        self._to_zero: list[torch.Tensor] = []
        groups: dict[int, tuple[dict[str, Any], list[str]]] = {}
        for partition in deepspeed_engines.partitions(self._optimizer):
            found: dict[str, Fragment] = {}
            for fragment in partition.fragments:
                names = _names(engine, fragment)
                name = next((n for n in model.stored_names(names) if n in self._entries), None)
                if name is None:
                    self.missing.append(names[0])
                else:
                    found[name] = fragment
            if found:
                self._plan_masters(partition, found)
                self._plan_state(partition, found)
                groups.setdefault(id(partition.group), (partition.group, []))[1].extend(found)
            self.claimed += found
        self._options = [
            (group, plan_options(group, names, self._entries, context))
            for group, names in groups.values()
        ]

    def _want(self, node: Node, fragment: Fragment, flat: torch.Tensor, path: Path) -> None:
        name = _tree.untagged(node)[1][1]
        self._context.wanted.add(STATE_PART, name, fragment.layout(flat), label_of(path), cast=True)

    def _plan_masters(self, partition: Partition, found: dict[str, Fragment]) -> None:
        # Stage 3 may keep both in one memory if they have one dtype.
        if partition.master.dtype == partition.weights.dtype:
            return
        for name, fragment in found.items():
            if node := self._entries[name].get("master"):
                path = (OPTIMIZER_KEY, self._part, name, "master")
                self._want(node, fragment, partition.master, path)
                self._engine.loaded_masters.add(id(fragment.parameter))

    def _plan_state(self, partition: Partition, found: dict[str, Fragment]) -> None:
        """A parameter that was saved without state gets zeros, as if its gradients had been."""
        states = {name: state for name in found if (state := self._entries[name]["state"])}
        summaries = {
            name: summary_of(state, self._context.source) for name, state in states.items()
        }
        first = next(iter(states), "")
        if other := next((name for name in states if summaries[name] != summaries[first]), None):
            raise MismatchError(
                f"{first!r} and {other!r} share a ZeRO partition here, but their saved optimizer "
                "state differs in kind or in its step count; put them in groups of their own"
            )
        master = partition.master
        current = self._optimizer.optimizer.state.get(master, {})
        finishes: dict[str, _restore.Finish] = {}
        for key, node in states.get(first, {}).items():
            if _tree.untagged(node)[0] != _tree.LIKE_PARAMETER:
                options = self._entries[first]["options"]
                on_cpu = key == "step" and not (options.get("fused") or options.get("capturable"))
                scope = _restore.Scope(device=None if on_cpu else master.device)
                path = (OPTIMIZER_KEY, self._part, first, key)
                finishes[key] = self._context.restorer.plan(node, None, path, scope)
                continue
            flat = current.get(key)
            if flat is None:
                dtype = self._context.source.tensors[STATE_PART][_tree.untagged(node)[1][1]].dtype
                # Narrower state comes from an optimizer that had no master weights.
                is_narrow = torch_tensors.dtype_named(dtype).itemsize < master.itemsize
                flat = torch_tensors.allocate_like(master, None if is_narrow else dtype).zero_()
            for name, fragment in found.items():
                if name in states:
                    self._want(
                        states[name][key], fragment, flat, (OPTIMIZER_KEY, self._part, name, key)
                    )
                else:
                    self._to_zero.append(fragment.within(flat))
            finishes[key] = lambda flat=flat: flat  # type: ignore[misc]
        self._states.append((master, finishes))

    def finish(self) -> None:
        optimizer = self._optimizer
        for group, options in self._options:
            set_options(group, options())
        for tensor in self._to_zero:
            tensor.zero_()
        for master, finishes in self._states:
            optimizer.optimizer.state[master] = {key: one() for key, one in finishes.items()}
        if hasattr(optimizer, "_hp_optimizer_states_linked"):
            # Stages 1 and 2 keep views of the state for safe_get_full_optimizer_state.
            optimizer._hp_optimizer_states_linked = False
            if any(finishes for _, finishes in self._states):
                optimizer._lazy_init_hp_params_optimizer_state()
        saved: Node = next(
            (e["engine"] for e in self._entries.stored.values() if "engine" in e), {}
        )
        for key, holder in _counters(self._engine.engine).items():
            if key in saved:
                setattr(holder, key, saved[key])

    def drop(self, dropped: list[Any], kept: Any) -> None:
        """An engine's parameters are never tied anew."""
