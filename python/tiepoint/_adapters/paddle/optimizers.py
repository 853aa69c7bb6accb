"""PaddlePaddle's optimizers, alone or under sharding stage 1, with or without `split_param`.

Entries are laid out as PyTorch's are. Slots have PaddleNLP's names, such as "moment1_0", and a
parameter's fp32 copy is its entry's "master". Paddle's own names depend on the order in which a
process made its tensors, and are not stored.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import paddle

from tiepoint._adapters.paddle import tensors as paddle_tensors
from tiepoint._core import layout as _layout, tree as _tree
from tiepoint._core.model import Model
from tiepoint._core.state import STATE_PART, Copies
from tiepoint._core.tree import OPTIMIZER_KEY, Node, Path, label_of
from tiepoint._errors import LayoutError, UsageError
from tiepoint._load.load_model import Context, ModelNames
from tiepoint._load.optimizer_entries import Entries
from tiepoint._save import encode as _encode
from tiepoint._shard import Shape, Shard


class _Member(NamedTuple):
    """One parameter as the optimizer on this rank sees it."""

    names: list[str]
    parameter: Any  # under split_param, this rank's slice of it
    whole_shape: Shape
    view: Any  # under split_param, its place in the fused buffer

    @property
    def shape(self) -> Shape | None:
        """Of its state here, or None if that is all on other ranks."""
        if self.view is None:
            return self.whole_shape
        length = int(self.view._param_end - self.view._param_begin)
        return (length,) if length > 0 else None

    def piece(self, state: Any) -> Any:
        if self.view is None:
            return state
        return Shard.flat(state, self.whole_shape, int(self.view._param_begin - self.view._index))


class _Optimizer:
    def __init__(self, given: Any, model: Model) -> None:
        views: dict[str, Any] = {}
        while "_inner_opt" in vars(given):
            if "_slice_params" in vars(given):
                given._collect_comm_buffers()
                for buffer in given._comm_buffer_list:
                    views |= buffer._sharding_param_grad_view
            given = given._inner_opt
        if not isinstance(given, paddle.optimizer.Optimizer) or "_optim" in vars(given):
            raise UsageError(f"{type(given).__name__} is not supported as a Paddle optimizer")
        self.inner: Any = given
        # A slice has the static name of its parameter.
        by_static_name = {
            model.tensors[group[0]].name: group
            for group in model.groups()
            if isinstance(model.tensors[group[0]], paddle.Tensor)
        }
        self.members = []
        for parameter in self._parameters():
            if (names := by_static_name.get(parameter.name)) is not None:
                shape = tuple(model.tensors[names[0]].shape)
                self.members.append(_Member(names, parameter, shape, views.get(parameter.name)))
            elif not parameter.stop_gradient:
                raise LayoutError(
                    f"the optimizer's parameter {parameter.name!r} is not in the model; give the "
                    "layer that holds it, and turn tensor_fusion off"
                )

    def _parameters(self) -> list[Any]:
        groups = self.inner._param_groups
        listed = [p for g in groups for p in (g["params"] if isinstance(g, dict) else [g])]
        return list({parameter.name: parameter for parameter in listed}.values())

    def master(self, member: _Member) -> Any:
        return self.inner._master_weights.get(member.parameter.name)

    def needs_master(self, member: _Member) -> bool:
        is_narrow = member.parameter.dtype in (paddle.float16, paddle.bfloat16)
        return is_narrow and bool(getattr(self.inner, "_multi_precision", False))

    def state(self, member: _Member) -> dict[str, Any]:
        master = self.master(member)
        owner = (member.parameter if master is None else master).name
        prefix = f"{self.inner._name}_" if self.inner._name else ""
        return {
            kind.removeprefix(prefix) + "_0": tensors[owner]
            for kind, tensors in self.inner._accumulators.items()
            if owner in tensors
        }

    def create_state(self, member: _Member) -> None:
        """As the first step would."""
        if member.view is not None:
            member.view.fill_slice_param(member.parameter)
        block = paddle.base.framework.default_main_program().global_block()
        with paddle.no_grad():
            self.inner._create_accumulators(block, [member.parameter])

    def drop_state(self, member: _Member) -> None:
        master = self.inner._master_weights.pop(member.parameter.name, None)
        for tensors in self.inner._accumulators.values():
            tensors.pop((member.parameter if master is None else master).name, None)
        self.inner._already_create_accumulator.discard(member.parameter.name)

    def take_held_state(self) -> None:
        """set_state_dict leaves the state aside until the first step."""
        for member in self.members:
            held = self.inner._accumulators_holder
            if member.shape is not None and any(
                name.startswith(member.parameter.name + "_") for name in held
            ):
                self.create_state(member)

    @property
    def scheduler(self) -> Any:
        rate = self.inner._learning_rate
        return rate if isinstance(rate, paddle.optimizer.lr.LRScheduler) else None


def encode(
    given: list[Any],
    model: Model,
    part: str,
    name_of: Callable[[list[str]], str],
    encoder: _encode.Encoder,
) -> dict[str, Node]:
    """As torch_optimizers.encode."""
    entries: dict[str, Node] = {}
    for optimizer in (_Optimizer(one, model) for one in given):
        optimizer.take_held_state()
        for index, member in enumerate(optimizer.members):
            name = name_of(member.names)
            if name in entries:
                raise LayoutError(f"{name!r} is in two optimizers; keep one")
            path = (OPTIMIZER_KEY, part, name)
            copies = Copies.MAY_DRIFT if member.names[0] in model.replicas else None
            entry = entries[name] = _entry(optimizer, member, path, encoder, copies)
            if optimizer.scheduler is None:
                entry["options"]["learning_rate"] = float(optimizer.inner._learning_rate)
            elif index == 0:
                shared = {"LR_Scheduler": optimizer.scheduler.state_dict()}
                entry["shared"] = encoder.entries(shared, (*path, "shared"))
    return entries


def _entry(
    optimizer: _Optimizer,
    member: _Member,
    path: Path,
    encoder: _encode.Encoder,
    copies: Copies | None,
) -> dict[str, Node]:
    def node(slot: str, tensor: Any) -> Node:
        # A slice of one element has the shape of the powers of beta.
        if tuple(tensor.shape) != member.shape or "_pow" in slot:
            return encoder.reference(tensor, (*path, slot), copies=copies)
        whole = encoder.reference(member.piece(tensor), (*path, slot), copies=copies)
        return _tree.tagged(_tree.LIKE_PARAMETER, whole)

    state = {slot: node(slot, tensor) for slot, tensor in optimizer.state(member).items()}
    entry = {"options": {}, "state": state}
    if (master := optimizer.master(member)) is not None:
        entry["master"] = node("master", master)
    return entry


def plan_loads(given: list[Any], model: ModelNames, context: Context) -> list[OptimizerLoad]:
    return [OptimizerLoad(_Optimizer(one, model.model), model, context) for one in given]


class OptimizerLoad:
    """As torch_optimizer_load.OptimizerLoad."""

    def __init__(self, optimizer: _Optimizer, model: ModelNames, context: Context) -> None:
        self._optimizer, self._context = optimizer, context
        entries = Entries(context.source, model.part)
        self.claimed: list[str] = []
        self.missing: list[str] = []
        self._loads: list[tuple[_Member, dict[str, Any], Any]] = []
        self._rate: float | None = None
        self._shared: Callable[[], Any] = dict
        for member in optimizer.members:
            names = [name for name in model.stored_names(member.names) if name in entries]
            # PaddleNLP has a tie's state under one of its names, or under all.
            self.claimed += names
            if not names:
                self.missing.append(member.names[0])
                continue
            name = max(names, key=lambda name: len(entries[name]["state"]))
            entry, path = entries[name], (OPTIMIZER_KEY, model.part, name)
            self._rate = entry["options"].get("learning_rate", self._rate)
            if "shared" in entry:
                self._shared = context.restorer.plan(entry["shared"], None, (*path, "shared"))
            if member.shape is not None:
                self._plan(member, entry, path)

    def _plan(self, member: _Member, entry: dict[str, Node], path: Path) -> None:
        optimizer, current = self._optimizer, self._optimizer.state(member)
        kinds = [v for k, v in vars(type(optimizer.inner)).items() if k.endswith("_str")]
        slots = set(current) or {f"{kind}_0" for kind in kinds}
        if slots and (foreign := set(entry["state"]) - slots):
            raise LayoutError(
                f"{label_of(path)} has {sorted(foreign)}, which {type(optimizer.inner).__name__} "
                "does not keep; load it into the kind of optimizer that saved it"
            )
        state = {
            slot: self._want(member, node, current.get(slot), (*path, slot))
            for slot, node in entry["state"].items()
        }
        master = None
        if "master" in entry and optimizer.needs_master(member):
            master = self._want(
                member, entry["master"], optimizer.master(member), (*path, "master")
            )
        self._loads.append((member, state, master))

    def _want(self, member: _Member, node: Node, current: Any, path: Path) -> Any:
        """The tensor that is to be filled: the optimizer's own, if it has one."""
        tag, (_, name) = _tree.untagged(node)
        stored, is_like = (
            self._context.source.tensors[STATE_PART][name],
            tag == _tree.LIKE_PARAMETER,
        )
        if current is None:
            place = (member.view._param if member.view else member.parameter).place
            shape = member.shape if is_like else stored.shape
            current = paddle_tensors.allocate(stored.dtype, shape or (), place if is_like else None)
        layout = _layout.layout_of(member.piece(current) if is_like else current, label_of(path))
        self._context.wanted.add(STATE_PART, name, layout, label_of(path))
        return current

    def finish(self) -> None:
        optimizer = self._optimizer
        optimizer.inner._accumulators_holder = {}
        for member, state, master in self._loads:
            if not state and master is None:
                optimizer.drop_state(member)
                continue
            optimizer.create_state(member)
            own = optimizer.state(member)
            for slot, tensor in state.items():
                _install(own[slot], tensor)
            state.clear()
            if (own_master := optimizer.master(member)) is not None:
                _install(own_master, member.parameter if master is None else master)
        if optimizer.scheduler is None and self._rate is not None:
            optimizer.inner.set_lr(self._rate)
        if optimizer.scheduler is not None and (saved := self._shared().get("LR_Scheduler")):
            optimizer.scheduler.set_state_dict(saved)

    def drop(self, dropped: list[Any], kept: Any) -> None:
        """Paddle's parameters are never tied anew."""


def _install(own: Any, loaded: Any) -> None:
    if own is not loaded:
        paddle_tensors.assign(own, loaded.detach().astype(own.dtype))
