"""PEFT models. PEFT says what each adapter's folder holds, and the state part takes whatever else
training may change. The frozen base model is not saved."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch

from tiepoint._adapters.torch.modules import Modules
from tiepoint._adapters.torch.stages import Stage, root_of
from tiepoint._adapters.transformers import models as transformers_models
from tiepoint._core import layout as _layout
from tiepoint._core.model import Handover, name_in_state
from tiepoint._core.state import STATE_PART
from tiepoint._errors import UsageError, listing
from tiepoint._shard import Shape

_DEFAULT = "default"
# What AdaLoRA keeps to decide on ranks.
_ALLOCATOR_STATE = ("ipt", "exp_avg_ipt", "exp_avg_unc")


def _is_peft_model(model: object) -> bool:
    peft = sys.modules.get("peft")
    return peft is not None and isinstance(model, peft.PeftModel)


def has_adapter(model: object) -> bool:
    if transformers_models.is_pretrained(model):
        return bool(getattr(model, "_hf_peft_config_loaded", False))
    return _is_peft_model(model)


def _is_pruned(config: Any) -> bool:
    return bool(config.peft_type == "ADALORA" and config.rank_pattern)


@contextlib.contextmanager
def _changed(config: Any, field: str, value: Any) -> Iterator[None]:
    before = getattr(config, field)
    setattr(config, field, value)
    try:
        yield
    finally:
        setattr(config, field, before)


@contextlib.contextmanager
def prompts_kept(model: Any) -> Iterator[None]:
    """PEFT runs a prompt encoder to learn what to save, and CPT's then replaces its weights."""
    encoder = getattr(model, "prompt_encoder", None) if _is_peft_model(model) else None
    kept = [(parameter, parameter.data) for parameter in encoder.parameters()] if encoder else []
    try:
        yield
    finally:
        for parameter, data in kept:
            parameter.data = data


def _local_folder(base: str | None) -> str | None:
    """PEFT reads the base's config to see whether the vocabulary was resized. Asking the hub could
    hold a save up, and give the ranks different answers."""
    from huggingface_hub import try_to_load_from_cache

    if not base or os.path.isfile(os.path.join(base, "config.json")):
        return base
    with contextlib.suppress(ValueError):  # It is no name of the hub's.
        if isinstance(cached := try_to_load_from_cache(base, "config.json"), str):
            return os.path.dirname(cached)
    return None


class Adapted(Modules):
    """Its `tensors` are the adapters'. Those in an adapter's subfolder are named FOLDER/NAME."""

    def __init__(self, stages: list[Stage]) -> None:
        super().__init__(stages)
        model = self._model = root_of(stages)
        # All of the model's tensors, and the ids of some.
        self._own = self.tensors
        slots = (slot for slots in self.flat_slots.values() for slot in slots)
        self._trainable = {id(slot.value) for slot in slots if slot.trainable}
        self._trainable |= {id(t) for t in self._own.values() if getattr(t, "requires_grad", False)}
        self._buffer_ids = {id(self._own[name]) for name in self.buffers if name in self._own}
        is_peft = _is_peft_model(model)
        self._prefix = "" if is_peft else "base_model.model."
        self._base = model.get_base_model() if is_peft else model
        self._active: str = (model.active_adapters if is_peft else model.active_adapters())[0]
        names = list(model.peft_config)
        top = _DEFAULT if is_peft and _DEFAULT in names else self._active
        # Each adapter's folders. Without one named "default" the active one is at the top too.
        self._places = [(name, name) for name in names if name != top or name != _DEFAULT]
        self._places = (
            [(top, "")] if len(names) == 1 and not is_peft else [*self._places, (top, "")]
        )
        self._places.sort(key=lambda place: place != (_DEFAULT, ""))
        self._absent: list[str] = []
        self._offered: set[str] = set()
        # By adapter, what PEFT is to be given after a load: its names, and those in `tensors`.
        self._for_peft: dict[str, dict[str, str]] = {}
        self.class_ties, self.file_stem = {}, "adapter_model"
        self.values = {name: getattr(*place) for name, place in self._allocator_fields().items()}
        self._choose(self._places, self._for_save, self._may_change)

    def fit_to(
        self, part: str, stored: Mapping[str, Mapping[str, Any]], values: Collection[str]
    ) -> None:
        """A checkpoint may hold more than a save would now write, such as embeddings, or less, as
        one of release 1 does."""
        state, prefix = stored.get(STATE_PART, {}), name_in_state(part, "")

        def shape_of(folder: str, name: str) -> Shape | None:
            if folder == STATE_PART:
                found = state.get(prefix + name)
            elif folder and part:
                found = state.get(f"{prefix}{folder}/{name}")
            else:
                found = stored.get(folder or part, {}).get(name)
            return None if found is None else found.shape

        nested = {n.removeprefix(prefix).split("/")[0] for n in state if n.startswith(prefix)}
        parts = nested if part else {name for name in stored if stored[name]}
        places = [(name, name) for name in self._model.peft_config if name in parts]
        left = [name for name in self._model.peft_config if name not in parts]
        if top := next((name for name in (self._active, _DEFAULT) if name in left), None):
            places.insert(0, (top, ""))
        self._absent = [name for name in left if name != top]
        kept = {name for name in self._own if shape_of(STATE_PART, self._prefix + name) is not None}
        for adapter, config in self._model.peft_config.items():
            if config.is_prompt_learning and config.inference_mode:
                # Its encoder is a plain table, which takes the prompts that the trained one made.
                encoder = f"prompt_encoder.{adapter}."
                kept = {name for name in kept if not name.startswith(encoder)}
                names = (name.removeprefix(prefix) for name in state)
                self._offered |= {name for name in names if name.startswith(encoder)}
        in_state = {id(self._own[name]) for name in kept}
        own = set(map(id, self._own.values()))

        def select(adapter: str, folder: str) -> dict[str, Any]:
            config = self._model.peft_config[adapter]
            with contextlib.ExitStack() as changes:
                if _is_pruned(config):  # It would give what is left after pruning.
                    changes.enter_context(_changed(config, "rank_pattern", None))
                chosen = self._selected(adapter, with_embeddings=False)
            chosen |= {
                self._prefix + name: value
                for name, value in self._own.items()
                if shape_of(folder, self._prefix + name) is not None
            }
            full = {name: f"{folder}/{name}" if folder else name for name in chosen}
            self._offered |= set(full.values())
            if not any(adapter in name.split(".") for name in kept):
                # As in PEFT's own folders, which lack what their tensors were computed from.
                for name, value in chosen.items() if _is_pruned(config) else ():
                    if (shape := shape_of(folder, name)) not in (None, tuple(value.shape)):
                        chosen[name] = torch.empty(shape, dtype=value.dtype)
                if any(id(v) not in own and shape_of(folder, n) for n, v in chosen.items()):
                    self._for_peft[adapter] = full
                    return chosen
            return {
                name: value
                for name, value in chosen.items()
                if id(value) not in in_state
                and (id(value) in own or shape_of(folder, name) == tuple(value.shape))
            }

        def is_wanted(name: str) -> bool:
            is_left_to_peft = not self._for_peft.keys().isdisjoint(name.split("."))
            return name in kept or (self._is_trained(name) and not is_left_to_peft)

        outside = {name: self.tensors[name] for name in self._outside}
        self._for_peft = {}
        self._choose(places, select, is_wanted)
        self.tensors |= outside
        self.values = {name: value for name, value in self.values.items() if name in values}

    def ignores(self, stored_name: str) -> bool:
        """True for a tensor that PEFT made from others, which the load takes."""
        return stored_name in self._offered

    def leaves_out(self, parameter: Any) -> bool:
        return not parameter.requires_grad

    def is_pretrained(self) -> bool:
        return True

    def only_module(self) -> None:
        return None

    def left_unloaded(self) -> str | None:
        if not self._absent:
            return None
        return f"the checkpoint lacks the adapters {listing(self._absent)}, which stay as they were"

    def _choose(
        self,
        places: list[tuple[str, str]],
        select: Callable[[str, str], dict[str, Any]],
        is_wanted: Callable[[str], bool],
    ) -> None:
        self.tensors, self.folders = {}, {}
        for adapter, folder in places:
            for name, value in select(adapter, folder).items():
                self.tensors[f"{folder}/{name}" if folder else name] = value
                if folder:
                    self.folders[f"{folder}/{name}"] = folder
        placed = set(map(id, self.tensors.values()))
        for name, value in self._own.items():
            if id(value) not in placed and is_wanted(name):
                self.tensors[self._prefix + name] = value
                self.folders[self._prefix + name] = STATE_PART
        self.buffers = {name for name, t in self.tensors.items() if id(t) in self._buffer_ids}
        self.replicas = self._replication.among(self.tensors)

    def _is_trained(self, name: str) -> bool:
        return id(self._own[name]) in self._trainable

    def _may_change(self, name: str) -> bool:
        if self._is_trained(name) or not self._model.peft_config.keys().isdisjoint(name.split(".")):
            return True
        # A quantized model may keep its frozen weights in buffers.
        is_statistic = name.endswith(("running_mean", "running_var", "num_batches_tracked"))
        is_quantized = getattr(self._base, "is_quantized", False)
        return id(self._own[name]) in self._buffer_ids and (is_statistic or not is_quantized)

    def _for_save(self, adapter: str, _folder: str) -> dict[str, Any]:
        config, field = self._model.peft_config[adapter], "base_model_name_or_path"
        with _changed(config, field, _local_folder(getattr(config, field))):
            return self._selected(adapter, with_embeddings="auto")

    def _selected(self, adapter: str, *, with_embeddings: bool | str) -> dict[str, Any]:
        from peft import get_peft_model_state_dict

        # PEFT would gather sharded tensors, so it gets stand-ins for those.
        given = {
            name: value
            if _layout.is_whole(value) and not hasattr(value, "ds_id")
            else torch.empty(tuple(value.shape), device="meta")
            for name, value in self._own.items()
        }
        values = {id(given[name]): value for name, value in self._own.items()}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Setting `save_embedding_layers`")
            selected = get_peft_model_state_dict(
                self._model, given, adapter, save_embedding_layers=with_embeddings
            )
        views = {_layout.view_identity(value) for value in self._own.values()}
        result = {}
        for name, tensor in selected.items():
            value = values.get(id(tensor), tensor)
            if id(tensor) not in values and tensor.is_meta:
                raise UsageError(
                    f"PEFT computes {name!r} from tensors that are sharded here; train this "
                    "adapter unsharded, or give a state_dict"
                )
            # What PEFT has computed, as prompt embeddings are, must not pass for a tie.
            is_twin = id(tensor) not in values and _layout.view_identity(tensor) in views
            result[self._prefix + name] = tensor.detach().clone() if is_twin else value
        return result

    def _allocator_fields(self) -> dict[str, tuple[Any, str]]:
        tuner = getattr(self._model, "base_model", None)
        if (allocator := vars(tuner).get("rankallocator") if tuner else None) is None:
            return {}
        fields = {f"rankallocator.{field}": (allocator, field) for field in _ALLOCATOR_STATE}
        return fields | {"rankallocator.rank_pattern": (allocator.peft_config, "rank_pattern")}

    def has_load_hooks(self) -> bool:
        """Its names are PEFT's, so the modules' hooks get its tensors once those are filled."""
        return False

    def _loaded_in_place(self, stage: Stage, others: Collection[str]) -> dict[str, Any]:
        loaded = {id(tensor) for name, tensor in self.tensors.items() if name not in others}
        return {key: value for key, value in stage.state_dict.items() if id(value) in loaded}

    def hand_over(self, handover: Handover) -> tuple[list[str], list[str]]:
        super().hand_over(handover._replace(is_strict=False, device_for=None))
        self._give_unregistered()
        return [], []

    def _give_unregistered(self) -> None:
        from peft import set_peft_model_state_dict

        for adapter, names in self._for_peft.items():
            loaded = {name: self.tensors[full] for name, full in names.items()}
            set_peft_model_state_dict(self._model, loaded, adapter)
        for name, value in self.values.items():
            holder, field = self._allocator_fields()[name]
            if field in _ALLOCATOR_STATE:
                value = {key: tensor.to(self._base.device) for key, tensor in value.items()}
            setattr(holder, field, value)

    def attached_files(self, *, untied: bool) -> dict[str, bytes]:
        return {
            os.path.join(folder, "adapter_config.json"): self._config_text(adapter).encode()
            for adapter, folder in self._places
        }

    def _config_text(self, adapter: str) -> str:
        fields = self._model.peft_config[adapter].to_dict() | {"inference_mode": True}
        if not fields.get("base_model_name_or_path"):
            fields["base_model_name_or_path"] = getattr(self._base, "name_or_path", None) or None
        if fields.get("task_type") is None:
            base_class = transformers_models.own_class(self._base)
            fields["auto_mapping"] = {
                "base_model_class": base_class.__name__,
                "parent_library": base_class.__module__,
            }
        # Sets are sorted, because all ranks must give the same bytes.
        return json.dumps(fields, indent=2, sort_keys=True, default=sorted)
