"""Tensors that are read from the checkpoint only when something looks at their values.

A module's hooks must see a whole state_dict before any parameter changes, and there is no room for
one. So they get ordinary tensors that have no memory yet, while a mode watches each call into
PyTorch. Copying one into a parameter reads it straight into that parameter. Any other use gives it
memory first, which it loses again when others need some, unless it has been changed or let out.

The mode does not see other threads, TorchScript and a few calls such as a generator's set_state.
Small tensors, which those mostly take, are therefore read at once. A large one raises an error.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C import _functorch
from torch.overrides import TorchFunctionMode

from tiepoint._adapters.torch import dtensor, tensors as torch_tensors
from tiepoint._core.model import Offer

# What may stay in memory beside the tensors of the call at hand.
_CACHED_BYTES = 16 << 20
_SMALL_BYTES = 64 << 10
# Attributes and methods that do not look at the values.
_BLIND = {
    *("device", "dtype", "layout", "ndim", "shape", "requires_grad", "is_meta", "is_cuda"),
    *("dim", "size", "numel", "nelement", "element_size", "is_floating_point", "__len__"),
}
_WRITING = {"__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}

# PyTorch 2.9 can make a storage raise an error, but cannot lift that again.
_CAN_GUARD = hasattr(torch._C, "_clear_storage_data_ptr_access_error_msg")
_UNSEEN = (
    "Tiepoint reads a large tensor when a hook calls PyTorch on it, and this one has gone straight "
    "to another thread, TorchScript or an extension. Give that a clone(), or load a whole copy "
    "with model.load_state_dict(ckpt.load(name).model)"
)


@dataclasses.dataclass
class _Unread:
    offer: Offer
    # Gives the tensor again for its storage, of which no reference may be kept here.
    view: Callable[[torch.UntypedStorage], Any]
    size: int
    # Once it is changed, or its memory is known outside PyTorch, it cannot be read again.
    is_kept: bool = False


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        if _functorch.is_functorch_wrapped_tensor(value):  # as under vmap
            yield from _tensors_in(_functorch.get_unwrapped(value))
        elif torch_tensors.is_ordinary(value):
            yield torch_tensors.local_of(value)
    elif isinstance(value, slice):
        yield from _tensors_in((value.start, value.stop, value.step))
    elif isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)


class Reading(TorchFunctionMode):
    """For one call of load_state_dict. Call `settle` after it.

    Attributes:
        failure: Of a read. PyTorch turns any that comes in a copy into a line of text.
        used: The offers whose values something has looked at.
    """

    def __init__(self) -> None:
        super().__init__()
        self.failure: BaseException | None = None
        self.used: set[Offer] = set()
        self._unread: weakref.WeakKeyDictionary[torch.UntypedStorage, _Unread] = (
            weakref.WeakKeyDictionary()
        )
        self._cached: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        # By id, what stands for a tensor that is loaded already, and that tensor.
        self._loaded: dict[int, tuple[Any, Any]] = {}

    def loaded(self, value: Any) -> Any:
        """What to hand over for an entry that was filled in place."""
        if not isinstance(value, torch.Tensor):
            return value
        alias = value.detach() if torch_tensors.is_ordinary(value) else value
        self._loaded[id(alias)] = alias, value
        return alias

    def offered(self, offer: Offer, like: Any, device: torch.device) -> torch.Tensor:
        """It is sharded as `like`, if that is a DTensor of its shape."""
        dtype = torch_tensors.dtype_named(offer.dtype)
        is_sharded = torch_tensors.is_dtensor(like) and like.shape == offer.shape
        shape = torch_tensors.local_of(like).shape if is_sharded else offer.shape
        wrap = dtensor.maker_like(like) if is_sharded else lambda local: local

        def view(storage: torch.UntypedStorage) -> Any:
            return wrap(torch.empty(0, dtype=dtype, device=device).set_(storage).view(shape))

        # An inference tensor would not count its changes.
        with torch.inference_mode(False):
            local = torch.empty(shape, dtype=dtype, device=device)
            tensor: torch.Tensor = wrap(local)
        storage = local.untyped_storage()
        if storage.nbytes() and (local.is_cpu or local.is_cuda):
            self._unread[storage] = _Unread(offer, view, storage.nbytes())
        if storage in self._unread and storage.nbytes() > _SMALL_BYTES:
            _take_memory(storage)
        else:
            offer.read(tensor)
        return tensor

    def settle(self) -> None:
        """Reads those that a hook has kept. The caller must have dropped its own references."""
        for storage in list(self._unread):
            self._fill(storage)

    def __torch_function__(self, function: Any, _: Any, given: Any = (), named: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name == "__get__":
            name = getattr(function.__self__, "__name__", "")
        if name in _BLIND:
            return function(*given, **(named or {}))
        if name == "copy_" and len(given) > 1 and self._copy(*given[:2]):
            return given[0]
        used = [t for t in _tensors_in((given, named)) if t.untyped_storage() in self._unread]
        storages = [tensor.untyped_storage() for tensor in used]
        if any(not storage.nbytes() for storage in storages):
            self._make_room(storages)
        for storage in storages:
            self._fill(storage)
        self.used.update(self._unread[storage].offer for storage in storages)
        versions = list(map(_version_of, used))
        result = function(*given, **(named or {}))
        is_let_out = not isinstance(result, (torch.Tensor, tuple))
        for tensor, storage, version in zip(used, storages, versions, strict=True):
            if is_let_out or version is None or _version_of(tensor) != version or _writes(name):
                self._unread[storage].is_kept = True
                self._cached.discard(storage)
        return result

    def _copy(self, destination: Any, source: Any) -> bool:
        """Whether it could do without PyTorch's copy."""
        if self._loaded.get(id(source), (None, None))[1] is destination:
            return True
        if not all(map(_has_storage, (destination, source))):
            return False
        storage = torch_tensors.local_of(source).untyped_storage()
        unread, has_values = self._unread.get(storage), bool(storage.nbytes())
        if (
            unread is None
            or unread.is_kept
            or (
                has_values
                and torch_tensors.is_dtensor(source) >= torch_tensors.is_dtensor(destination)
            )
            or not _is_whole_view(source, unread)
            or destination.shape != unread.offer.shape
            or torch_tensors.local_of(destination).untyped_storage() in self._unread
        ):
            return False
        self.used.add(unread.offer)
        self._read(unread, destination)
        return True

    def _make_room(self, needed: list[torch.UntypedStorage]) -> None:
        if sum(storage.nbytes() for storage in self._cached) > _CACHED_BYTES:
            for storage in set(self._cached).difference(needed):
                self._cached.discard(storage)
                _take_memory(storage)

    def _fill(self, storage: torch.UntypedStorage) -> None:
        unread = self._unread[storage]
        if not storage.nbytes() and not unread.is_kept:
            _give_memory(storage, unread.size)
            self._read(unread, unread.view(storage))
            self._cached.add(storage)

    def _read(self, unread: _Unread, destination: Any) -> None:
        try:
            unread.offer.read(destination)
        except BaseException as error:
            self.failure = self.failure or error
            raise


def _take_memory(storage: torch.UntypedStorage) -> None:
    storage.resize_(0)
    if _CAN_GUARD:
        torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, _UNSEEN)


def _give_memory(storage: torch.UntypedStorage, size: int) -> None:
    if _CAN_GUARD:
        torch._C._clear_storage_data_ptr_access_error_msg(storage._cdata)
    storage.resize_(size)


def _has_storage(value: Any) -> bool:
    return torch_tensors.is_ordinary(value) and not _functorch.is_functorch_wrapped_tensor(value)


def _version_of(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def _writes(name: str) -> bool:
    """By its name, since a DTensor counts a change itself, and its local tensor may not."""
    return name in _WRITING or (name.endswith("_") and not name.endswith("__"))


def _is_whole_view(tensor: torch.Tensor, unread: _Unread) -> bool:
    local = torch_tensors.local_of(tensor)
    return (
        tensor.shape == unread.offer.shape
        and torch_tensors.dtype_name(tensor.dtype) == unread.offer.dtype
        and local.is_contiguous()
        and local.numel() * local.itemsize == unread.size
        and not (local.is_conj() or local.is_neg())
    )
