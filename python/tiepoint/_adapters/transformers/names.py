"""Between the names that a transformers 5 model has in memory and its published ones.

In memory such a model may stack, join, cut or transpose its published tensors, as with the experts
of a mixture. transformers' own rules are traced like any function in `names=`. Nobody has asked for
them, however, so what they cannot publish stays as it is, and is not refused.
"""

from __future__ import annotations

import copy
import functools
import importlib.util
import re
import weakref
from collections.abc import Collection, Mapping
from typing import Any

import torch

from tiepoint._adapters.torch import stand_ins
from tiepoint._adapters.transformers import models as transformers_models
from tiepoint._core.assembly import Assembly, Kind, inverted
from tiepoint._core.model import Published, without_wrappers
from tiepoint._errors import LayoutError, listing
from tiepoint._names import coverage
from tiepoint._names.traced import NotAMoveError
from tiepoint._shard import Shape

# Tracing a large mixture takes a second, so a model's last result is kept with what it was for.
_LAST: weakref.WeakKeyDictionary[Any, tuple[Any, Published]] = weakref.WeakKeyDictionary()


def has_rules() -> bool:
    """transformers 4 holds its tensors as they are published."""
    return importlib.util.find_spec("transformers.core_model_loading") is not None


def _unwrapped(model: Any) -> Any:
    """transformers looks its rules up by class and by name, and sharding may change both."""
    if all(
        type(module) is transformers_models.own_class(module)
        and without_wrappers(f"{name}.") == f"{name}."
        for name, module in transformers_models.among(list(model.named_modules()))
    ):
        return model
    twin = transformers_models.twin(model)
    twin._weight_conversions = getattr(model, "_weight_conversions", None)
    return twin


def for_save(model: Any, kinds: Mapping[str, Kind], tied: Collection[str]) -> Published:
    key = kinds, tied, id(getattr(model, "_weight_conversions", None))
    if model not in _LAST or _LAST[model][0] != key:
        made, left = publish(model, kinds, tied)
        _LAST[model] = key, Published({n: a.native() for n, a in inverted(made).items()}, left)
    return _LAST[model][1]


def publish(
    model: Any, kinds: Mapping[str, Kind], tied: Collection[str]
) -> tuple[dict[str, Assembly], dict[str, str]]:
    """What save_pretrained makes of the tensors that it changes, by published name; and those that
    must stay as they are, each with the reason. Those that are `tied` can only be renamed."""
    if not has_rules():
        return {}, {}
    left: dict[str, str] = {}
    try:
        made = _trace(_unwrapped(model), kinds, left)
    except Exception as error:  # The rules are anybody's code, and must not cost the save.
        return {}, dict.fromkeys(kinds, f"transformers' rules failed ({error!r})")
    for assembly in made.values():
        sources = assembly.sources()
        if any(name in tied for name in sources) and not assembly.is_renaming():
            left |= dict.fromkeys(sources, "a tied tensor cannot be cut")
    taken = inverted(made)
    for name, (_, shape) in kinds.items():
        if 0 not in shape and (name not in taken or coverage.gaps_in(taken[name]) != []):
            left.setdefault(name, "its rule drops or repeats elements")
    # What stays takes along whatever it would have been joined with, and keeps its name.
    while stuck := [
        n for n, a in made.items() if n in left or not left.keys().isdisjoint(a.sources())
    ]:
        for name in stuck:
            for source in made.pop(name).sources():
                left.setdefault(source, "it is published together with one that stays")
    changed = {n: a for n, a in made.items() if a.sources() != [n] or not a.is_renaming()}
    return changed, left


def publish_stored(
    config: dict[str, Any], kinds: Mapping[str, Kind], tied: Collection[str]
) -> tuple[dict[str, Assembly], dict[str, str]]:
    """As `publish`, for a checkpoint's tensors and its config.json."""
    import transformers

    try:
        kind = getattr(transformers, config["architectures"][0])
        with torch.device("meta"):
            model = kind(kind.config_class.from_dict(config))
    except Exception as error:  # A config can fail in any way, and must not cost the export.
        return {}, dict.fromkeys(kinds, f"transformers cannot build the model ({error!r})")
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    if any(shapes.get(name) != shape for name, (_, shape) in kinds.items()):
        return {}, {}  # They are not the names in memory, as after an import.
    made, left = publish(model, kinds, tied)
    if all(shapes.get(name) == assembly.shape for name, assembly in made.items()):
        return {}, left | dict.fromkeys(made, "nothing shows whether its rows are published ones")
    return made, left


def _trace(model: Any, kinds: Mapping[str, Kind], left: dict[str, str]) -> dict[str, Assembly]:
    """Adds the tensors whose rule is no pure move to `left`."""
    from transformers.core_model_loading import revert_weight_conversion

    rules = functools.partial(revert_weight_conversion, model)
    while True:
        given = {n: kind for n, kind in kinds.items() if n not in left and 0 not in kind[1]}
        try:
            return dict(stand_ins.trace(rules, given))
        except NotAMoveError as error:
            if not error.sources:
                raise
            # The same tensor of every other layer would fail in turn.
            patterns = {re.sub(r"\d+", "", name) for name in error.sources}
            alike = [name for name in given if re.sub(r"\d+", "", name) in patterns]
            left |= dict.fromkeys(alike, f"its rule uses {error.operation}")


def convert(
    model: Any, stored: Mapping[str, Shape], wanted: Mapping[str, Any]
) -> dict[str, str | Assembly]:
    """What the `stored` tensors give for the `wanted` names: one of them, or an Assembly."""
    if not has_rules():
        return {}
    from transformers import conversion_mapping, core_model_loading

    model = _unwrapped(model)
    rules = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, core_model_loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, core_model_loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    result: dict[str, str | Assembly] = {}
    collectors: dict[str, Any] = {}
    for name in sorted(stored, key=core_model_loading.dot_natural_key):
        target, pattern = core_model_loading.rename_source_key(
            name, renamings, converters, model.base_model_prefix, wanted
        )
        if target in wanted and pattern is None:
            result.setdefault(target, name)
        elif target in wanted:
            if target not in collectors:
                collectors[target] = copy.deepcopy(by_pattern[pattern])
            supplier = functools.partial(stand_ins.StandIn.of, name, ("float32", stored[name]))
            collectors[target].add_tensor(target, name, pattern, supplier)
    for target, collector in collectors.items():
        try:
            made = collector.convert(target, model=model, config=model.config)
        except (NotAMoveError, AttributeError, IndexError, TypeError, ValueError) as error:
            cause = f"it uses {error.operation}" if isinstance(error, NotAMoveError) else error
            steps = ", ".join(type(step).__name__ for step in collector.operations)
            sources = listing(sorted(collector.layer_targets[target]))
            raise LayoutError(
                f"{target!r} cannot be made from {sources} by {steps} ({cause}); open the folder "
                "with from_pretrained, and save that model"
            ) from error
        if isinstance(made, tuple):  # transformers 5.0 adds its errors.
            made = made[0]
        result |= {name: value.traced for name, value in made.items() if name in wanted}
    return result
