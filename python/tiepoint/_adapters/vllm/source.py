"""The one commit that all workers of a server read."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from vllm.distributed import get_pp_group, get_tp_group

import tiepoint
from tiepoint.integration import CheckpointPath

Weights = Iterator[tuple[str, Any]]


def agreed_weights(
    path: str, check: Callable[[tiepoint.Reader, tiepoint.Info], None] = lambda *_: None
) -> Weights:
    """Collective. The first worker says what TARGET/NAME means, since `latest` may move at any
    time. It also runs `check`, whose failure all raise. The result holds off pruning."""
    place, groups = CheckpointPath.to_load(path), (get_pp_group(), get_tp_group())
    run = tiepoint.open(place.run)
    chosen: Any = None
    weights = None
    if all(group.is_first_rank for group in groups):
        try:
            chosen = run.load(place.name, {}).info
            weights = run.weights(chosen)
            check(run, chosen)
        except Exception as error:
            chosen, weights = error.with_traceback(None), None
    for group in groups:
        chosen = group.broadcast_object(chosen)
    if isinstance(chosen, Exception):
        raise chosen
    return weights or run.weights(chosen)
