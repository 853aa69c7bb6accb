"""A module's own loading code: its hooks, and its overrides of PyTorch's methods.

Code that runs before a module's tensors are copied may rename, change or drop any entry under that
module. Those entries are therefore not filled in place, but go through load_state_dict, unread.
"""

from __future__ import annotations

import collections
import dis
import inspect
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from tiepoint._adapters.torch import tensors as torch_tensors, unread
from tiepoint._adapters.torch.stages import Stage, overrides, takes
from tiepoint._core.model import Handover, is_extra_state
from tiepoint._core.module_notes import USUAL
from tiepoint._errors import LayoutError

# Their hooks give and take the names of wrappers and bring shards back, as a load does anyway.
_WRAPPERS = ("torch.distributed.", "torch._dynamo.")
# Their hooks leave entries alone that have the module's own names and shapes.
_LAYERS = "torch.nn."
_PYTORCHS_ERROR = "Error(s) in loading state_dict"


def _origin(code: Any) -> str:
    code = getattr(code, "hook", code)  # PyTorch wraps a hook that is to be given its module.
    code = getattr(code, "func", code)
    return f"{getattr(code, '__module__', '')}."


def _origins(hooks: Collection[Any]) -> list[str]:
    return [origin for origin in map(_origin, hooks) if not origin.startswith(_WRAPPERS)]


def _post_hooks(module: nn.Module) -> list[Any]:
    return [hook for hook in module._load_state_dict_post_hooks.values() if _origins([hook])]


def _may_use_keys(hook: Any) -> bool:
    """Whether a post-hook's code mentions its second argument, the names that did not fit."""
    if not (inspect.isfunction(hook) or inspect.ismethod(hook)):
        return True
    arguments = list(inspect.signature(hook, follow_wrapped=False).parameters)
    operands = [one.argval for one in dis.get_instructions(hook)]
    mentioned = [name for one in operands for name in (one if type(one) is tuple else [one])]
    return len(arguments) != 2 or arguments[1] in mentioned


def _prefixes_of(name: str) -> Iterator[str]:
    yield ""
    yield from (name[: at + 1] for at, letter in enumerate(name) if letter == ".")


class LoadHooks:
    """Those of one module tree.

    Attributes:
        exist: Whether there are any.
        are_custom: Whether some are not those of PyTorch's layers.
    """

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._post_hooks: list[Any] = []
        # The misfits that a post-hook may take for no fault.
        self._forgivable: Collection[str] = ()
        # The prefixes of the modules whose code sees the entries first: anybody's, and PyTorch's.
        self._early: set[str] = set()
        self._early_for_misfits: set[str] = set()
        self._with_misfits: set[str] = set()
        self._overriding: dict[str, nn.Module] = {}
        for prefix, module in stage.submodules:
            if module._load_state_dict_post_hooks:
                self._post_hooks += _post_hooks(module)
            hooks = module._load_state_dict_pre_hooks
            if overrides(module, "_load_from_state_dict"):
                self._note(prefix, [*hooks.values(), module._load_from_state_dict])
                self._overriding[stage.plain_name(prefix)] = module
            elif hooks:
                self._note(prefix, hooks.values())
            # A lazy layer takes its shapes from what is loaded.
            own = (*module._parameters.values(), *module._buffers.values()) if hooks else ()
            if any(map(nn.parameter.is_lazy, own)):
                self._early.add(stage.plain_name(prefix))
        self._key_prefix, self._root = self._root_to_call()
        self._root_overrides = overrides(self._root, "load_state_dict") and bool(
            _origins([self._root.load_state_dict])
        )
        if self._root_overrides:
            self._early.add("")
        self.are_custom = bool(self._early or self._post_hooks)
        self.exist = self.are_custom or bool(self._early_for_misfits)

    def _note(self, prefix: str, hooks: Collection[Any]) -> None:
        for origin in _origins(hooks):
            among = self._early_for_misfits if origin.startswith(_LAYERS) else self._early
            among.add(self._stage.plain_name(prefix))

    def _root_to_call(self) -> tuple[str, nn.Module]:
        """Wrappers pass no call of load_state_dict on, so it goes to the module inside them, unless
        one of them has hooks or keeps the names from leading there."""
        stage = self._stage
        found, *inner = stage.layers()
        for prefix, module in inner:
            outer = found[1]
            if (
                _post_hooks(outer)
                or _origins(outer._load_state_dict_pre_hooks.values())
                or not all(key.startswith(prefix) for key in stage.state_dict)
            ):
                break
            found = prefix, module
        return found

    def choose(self, misfits: Collection[str], tensors: Mapping[str, Any]) -> None:
        """Before `sees`. `tensors` are the model's."""
        # PyTorch's layers mend only old names and a missing count of batches. Any other misfit is
        # better refused before anything changes.
        mended = [
            name
            for name in misfits
            if name not in tensors
            or name.replace("num_batches_tracked", "running_mean") not in misfits
        ]
        self._with_misfits = {prefix for name in mended for prefix in _prefixes_of(name)}
        self._early |= self._early_for_misfits & self._with_misfits
        if misfits and any(map(_may_use_keys, self._post_hooks)):
            self._forgivable = misfits

    @property
    def see_any(self) -> bool:
        return bool(self._early or self._forgivable)

    def sees(self, name: str) -> bool:
        """Whether code may change that entry before it is copied, or forgive its misfit."""
        if name in self._forgivable:
            return True
        return bool(self._early) and not self._early.isdisjoint(_prefixes_of(name))

    def run(self, loaded: Mapping[str, Any], handover: Handover) -> tuple[list[str], list[str]]:
        """Calls load_state_dict. `loaded` are the entries that were filled in place, by key."""
        reading, given_memory = unread.Reading(), self._give_memory(handover)
        try:
            verdict = self._call(reading, self._state_dict(reading, loaded, handover), handover)
        except RuntimeError as error:
            if reading.failure is None and not str(error).startswith(_PYTORCHS_ERROR):
                raise
            text = " ".join(str(error).split())
            raise reading.failure or LayoutError(f"{text} The model is now partly loaded") from None
        if reading.failure is not None:
            raise reading.failure
        reading.settle()
        missing, unexpected = (
            [self._stage.plain_name(self._key_prefix + key) for key in getattr(verdict, field, ())]
            for field in ("missing_keys", "unexpected_keys")
        )
        for name, (tensor, version) in given_memory.items():
            is_unwritten = torch_tensors.local_of(tensor)._version == version
            if is_unwritten and (name in missing or name not in handover.offers):
                meta = torch_tensors.allocate_like(tensor, device=torch.device("meta"))
                torch_tensors.install(tensor, meta)
        # A state_dict may leave tensors out. Nothing was lost if all of its entries went in.
        if reading.used.issuperset(handover.offers.values()) and not any(
            map(self.sees, handover.left)
        ):
            missing = [name for name in missing if name in handover.offers]
        # An override need not say that it has no use for an entry of its own making.
        unexpected += [
            name
            for name, offer in handover.offers.items()
            if offer not in reading.used and self._is_made_beside_override(name)
        ]
        # An override that was asked to be strict has raised whatever it takes for a fault.
        return ([], []) if self._root_overrides and handover.is_strict else (missing, unexpected)

    def _give_memory(self, handover: Handover) -> dict[str, tuple[Any, int]]:
        """Nothing can be copied to the meta device. It returns those tensors and their versions."""
        given = {}
        for prefix, module in self._stage.submodules:
            for key, tensor in (*module._parameters.items(), *module._buffers.items()):
                is_saved = tensor is not None and key not in module._non_persistent_buffers_set
                if handover.device_for and is_saved and torch_tensors.is_meta(tensor):
                    memory = torch_tensors.allocate_like(tensor, device=handover.device_for(tensor))
                    torch_tensors.install(tensor, memory)
                    name = self._stage.plain_name(prefix + key)
                    given[name] = tensor, torch_tensors.local_of(tensor)._version
        return given

    def _is_made_beside_override(self, name: str) -> bool:
        own_name = name.rpartition(".")[2]
        module = self._overriding.get(name.removesuffix(own_name))
        return (
            module is not None
            and self._stage.key_of(name) in self._stage.state_dict
            and own_name not in (*module._parameters, *module._buffers)
        )

    def _call(self, reading: unread.Reading, state_dict: Any, handover: Handover) -> Any:
        load = self._root.load_state_dict
        is_lenient = takes(load, "strict") and not (self._root_overrides and handover.is_strict)
        with reading:
            return load(state_dict, strict=False) if is_lenient else load(state_dict)

    def _state_dict(
        self, reading: unread.Reading, loaded: Mapping[str, Any], handover: Handover
    ) -> Any:
        stage = self._stage
        # A module may clear its own extra state before it takes what it is handed.
        entries = {
            key: value.clone()
            if is_extra_state(key) and torch_tensors.is_ordinary(value)
            else reading.loaded(value)
            for key, value in loaded.items()
        }
        entries |= {self._stage.key_of(name): value for name, value in handover.values.items()}
        held = (t for _, module in stage.submodules for t in module._parameters.values())
        usual = next((t.device for t in held if t is not None and not t.is_meta), None)
        for name, offer in handover.offers.items():
            key = stage.key_of(name)
            like = stage.state_dict.get(key)
            has_device = isinstance(like, torch.Tensor) and not torch_tensors.is_meta(like)
            device = like.device if has_device else usual or torch.device("cpu")  # type: ignore[union-attr]
            entries[key] = reading.offered(offer, like, device)
        order = dict.fromkeys((*(key for key in stage.state_dict if key in entries), *entries))
        state_dict: Any = collections.OrderedDict(
            (key.removeprefix(self._key_prefix), entries[key]) for key in order
        )
        state_dict._metadata = self._metadata(handover.metadata())
        return state_dict

    def _metadata(self, saved: Mapping[str, Any] | None) -> dict[str, Any]:
        """Without any saved, a module is taken to have saved its entries, unless some look old."""
        own, result = getattr(self._stage.state_dict, "_metadata", {}), {}
        for prefix, _ in self._stage.submodules:
            name = self._stage.plain_name(prefix)
            if saved is not None:
                fields = saved.get(name, USUAL)
            else:
                fields = {} if name in self._with_misfits else own.get(prefix[:-1], {})
            if prefix.startswith(self._key_prefix):
                result[prefix[len(self._key_prefix) : -1]] = dict(fields)
        return result
