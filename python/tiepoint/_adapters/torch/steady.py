"""Which tensors an overlapped save may copy late: those that only an optimizer's step changes."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tiepoint._adapters.torch import tensors as torch_tensors
from tiepoint._adapters.torch.optimizers import layers_of
from tiepoint._core.model import Model

_OWN_MODULES = ("torch.optim.", "torch.distributed.optim.zero_redundancy_optimizer.")
# For each parameter, the tensors of its size that a first step makes, before options add more.
_STATE_COUNTS = {
    **dict.fromkeys(("Adadelta", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "Rprop"), 2),
    **dict.fromkeys(("ASGD", "Muon", "RMSprop"), 1),
    "SparseAdam": 2,
}


def _writes_only_in_step(optimizer: Any) -> bool:
    # Other classes may write anywhere: schedule-free ones in eval(), SAM between two passes. The
    # step of a capturable one may be replayed from a CUDA graph, which calls no hook.
    return (
        isinstance(optimizer, torch.optim.Optimizer)
        and f"{type(optimizer).__module__}.".startswith(_OWN_MODULES)
        and not any(group.get("capturable") for group in optimizer.param_groups)
    )


class _Steps:
    """What its hook has seen of an optimizer that has no `capturable` option, such as SGD or Muon.

    A CUDA graph may capture its step all the same. A replay calls no hook, and moves no counter.
    """

    def __init__(self) -> None:
        # A graph from before the hook may hold the step.
        graphs = torch.cuda.CUDAGraph, getattr(torch.accelerator, "Graph", ())
        kinds = set(map(type, gc.get_objects()))
        self._may_be_captured = any(issubclass(kind, graphs) for kind in kinds)
        self._has_run = False

    def note(self) -> None:
        self._has_run = True
        self._may_be_captured |= torch.cuda.is_current_stream_capturing()

    def take_verdict(self) -> bool:
        """Whether the next step will call the hook, as one has since this was last asked."""
        has_run, self._has_run = self._has_run, False
        return has_run and not self._may_be_captured


_steps: weakref.WeakKeyDictionary[Any, _Steps] = weakref.WeakKeyDictionary()


def _will_call_hook(optimizer: Any) -> bool:
    groups = optimizer.param_groups
    # With that option off, PyTorch refuses to capture the step.
    if all(
        "capturable" in group or not any(p.is_cuda for p in group["params"]) for group in groups
    ):
        return True
    if optimizer not in _steps:
        _steps[optimizer] = _Steps()
    return _steps[optimizer].take_verdict()


def missing_state(given: Any) -> Iterator[torch.Tensor]:
    """A stand-in of the same size and device for each tensor that the first step will make."""
    optimizer = layers_of(given)[-1]
    # A wrapper may be of that class and have no state of its own.
    if not isinstance(optimizer, torch.optim.Optimizer) or not hasattr(optimizer, "state"):
        return
    kind = type(optimizer).__name__
    for group in optimizer.param_groups:
        count = _STATE_COUNTS.get(kind, 0) + bool(group.get("amsgrad") or group.get("centered"))
        count += kind in ("SGD", "RMSprop") and bool(group.get("momentum"))
        is_beside = group.get("fused") or group.get("capturable")
        for parameter in group["params"]:
            if parameter.requires_grad and not optimizer.state.get(parameter):
                local = getattr(parameter, "_local_tensor", parameter)
                yield from (local.detach() for _ in range(count))
                # The count of steps.
                yield torch.empty((), device=local.device if is_beside else "cpu")


def before_step(optimizer: Any, callback: Callable[[], None]) -> Callable[[], None]:
    def on_step(stepped: Any, *_: object) -> None:
        if (steps := _steps.get(stepped)) is not None:
            steps.note()
        callback()

    def remove() -> None:
        handle.remove()
        # From here on, a capture would pass unseen.
        if (alive := reference()) is not None:
            _steps.pop(alive, None)

    reference = weakref.ref(optimizer)
    # A compiled step must call it each time, not once while it is traced.
    hook = torch.compiler.disable(on_step)  # type: ignore[no-untyped-call]
    handle = optimizer.register_step_pre_hook(hook)
    # The user's own hooks may write the parameters too.
    optimizer._optimizer_step_pre_hooks.move_to_end(handle.id, last=False)
    return remove


class SteadyTensors:
    """Those of one save."""

    def __init__(self) -> None:
        # A tensor and its local tensor, by the latter's address.
        self._by_address: dict[int, tuple[Any, torch.Tensor]] = {}
        # Holding a storage keeps its memory, even if the tensor is given another.
        self._watched: list[tuple[str, Any, torch.Tensor, int, torch.UntypedStorage, int]] = []

    def add(self, optimizer: Any, model: Model) -> list[Any]:
        layers, rewritten = layers_of(optimizer), model.rewritten_by_forward()
        if rewritten is None or not all(map(_writes_only_in_step, layers)):
            return []
        if not _will_call_hook(layers[-1]):
            return layers
        for group in layers[0].param_groups:
            for parameter in group["params"]:
                # FSDP1 frees and moves its flat parameters during the passes.
                is_flat = {"_fsdp_flattened", "_is_flat_param"} & parameter.__dict__.keys()
                if not is_flat and id(parameter) not in rewritten:
                    self._add(parameter)
        for state in layers[-1].state.values():
            for value in state.values() if isinstance(state, dict) else ():
                if isinstance(value, torch.Tensor):
                    self._add(value)
        return layers

    def watch(self, piece: torch.Tensor, label: str) -> bool:
        if not (piece.is_cpu or piece.is_cuda):
            return False
        storage = piece.untyped_storage()
        address = storage.data_ptr()
        found = self._by_address.get(piece.data_ptr()) or self._by_address.get(address)
        if found is None:
            return False
        tensor, local = found
        if piece is not local and not _lies_in(piece, local):
            return False
        versions = tensor._version + local._version
        self._watched.append((label, tensor, local, versions, storage, address))
        return True

    def changed(self) -> list[str]:
        labels = [
            label
            for label, tensor, local, versions, storage, address in self._watched
            if tensor._version + local._version != versions or storage.data_ptr() != address
        ]
        return list(dict.fromkeys(labels))

    def _add(self, tensor: Any) -> None:
        local = tensor
        if type(tensor) not in torch_tensors.PLAIN_TYPES:
            local = tensor._local_tensor if torch_tensors.is_dtensor(tensor) else None
            if type(local) not in torch_tensors.PLAIN_TYPES:
                return
        # An inference tensor has no version counter.
        is_dense = local.layout is torch.strided and not local.is_inference()
        if is_dense and (local.is_cpu or local.is_cuda) and (address := local.data_ptr()):
            self._by_address[address] = tensor, local


def _lies_in(piece: torch.Tensor, local: torch.Tensor) -> bool:
    """For a view such as a state_dict's, or one box of a strided shard."""
    if not local.is_contiguous():
        return torch_tensors.view_of(piece) == torch_tensors.view_of(local)
    last = sum((size - 1) * step for size, step in zip(piece.shape, piece.stride(), strict=True))
    begin = piece.data_ptr() - local.data_ptr()
    return begin >= 0 and begin + (last + 1) * piece.itemsize <= local.nbytes
