"""A checkpoint as the dict that Lightning's own file would hold."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from lightning.fabric.strategies.strategy import _validate_keys_for_strict_loading

from tiepoint import LayoutError, UsageError
from tiepoint._adapters.lightning import models, optimizers
from tiepoint._adapters.lightning.opened import Opened
from tiepoint._adapters.lightning.rest import is_sharded
from tiepoint._adapters.torch import spanning

# The keys in a Trainer's checkpoint.
MODEL, OPTIMIZERS = "state_dict", "optimizer_states"
# In Fabric's: for the key of each module its part, and of each optimizer its module's key.
KEYS = "tiepoint.keys"


def read(
    opened: Opened,
    state: Mapping[str, Any],
    map_location: Any,
    weights_only: bool | None,
    *,
    strict: bool = True,
) -> dict[str, Any]:
    """It lacks the modules and optimizers of Fabric's `state` that it could fill in place."""
    modules = {key: one for key, one in state.items() if isinstance(one, torch.nn.Module)}
    rest = opened.rest(modules, map_location, weights_only)
    if KEYS not in rest and (outlines := opened.outline(OPTIMIZERS)):
        rest[OPTIMIZERS] = optimizers.Unread.of(
            lambda: opened.optimizer_states(outlines, alone=True)
        )
    parts, owners = rest.pop(KEYS, ({MODEL: ""}, {}))
    _validate_keys_for_strict_loading(state, [*rest, *parts, *owners], strict=strict)
    for key, part in parts.items():
        if key in modules:
            opened.load_module(models.unwrapped(modules[key]), part, strict=strict)
        else:
            rest[key] = opened.whole_state_dict(key, part)
    for owner in dict.fromkeys(owners.values()):
        given = {key: state.get(key) for key in owners if owners[key] == owner}
        module, part = modules.get(owner), parts.get(owner, spanning.PART)
        if owner is None:
            module = spanning.joined({n: modules[k] for n, k in enumerate(parts) if k in modules})
        elif module is not None:
            module = models.unwrapped(module)
        if any(key in state for key in given):
            rest |= _optimizers(opened, given, module, part)
        elif module is None or not any(map(is_sharded, module.parameters())):
            # Nobody has asked for this, so it must not stand in the way on other ranks.
            with contextlib.suppress(LayoutError, UsageError):
                rest |= _optimizers(opened, given, module, part)
    return rest


def _optimizers(opened: Opened, given: dict[str, Any], module: Any, part: str) -> dict[str, Any]:
    """Fills all optimizers of one module by their parameters' names, or gives their state_dicts."""
    outlines = [opened.outline(key) for key in given]
    present = [one for one in given.values() if optimizers.is_optimizer(one)]
    if None in outlines:
        if module is None or not present:
            raise UsageError(f"release 2 saved {next(iter(given))!r}, so load it with its module")
    elif module is None or not optimizers.have_same_names(
        outlines, optimizers.outlines(module, present)
    ):
        states = opened.optimizer_states(outlines, module, list(given.values()), part)
        return dict(zip(given, states, strict=True))
    opened.load_optimizers(module, present, part)
    return {}
