"""The one commit that all workers of a server read."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from vllm.distributed import get_pp_group, get_tp_group

import tiepoint
from tiepoint.integration import CheckpointPath

Weights = Iterator[tuple[str, Any]]


def agreed_weights(
    path: str, check: Callable[[tiepoint.Reader, tiepoint.Info], None] = lambda *_: None
) -> Weights:
    """Collective. The first worker says what TARGET/NAME means, since `latest` may move at any
    time. It also runs `check`, whose failure all raise. The result holds off pruning."""
    is_first = get_pp_group().is_first_rank and get_tp_group().is_first_rank
    opened: list[Weights] = []

    def choose() -> tiepoint.Info:
        place = CheckpointPath.to_load(path)
        run = tiepoint.open(place.run)
        info = run.load(place.name, {}).info
        opened.append(run.weights(info))
        check(run, info)
        return info

    def follow() -> None:
        opened.append(tiepoint.open(CheckpointPath.to_load(path).run).weights(chosen))

    try:
        chosen = _on_all_workers(choose if is_first else None)[0]
        _on_all_workers(None if is_first else follow)
        return opened[0]
    finally:
        opened.clear()  # A traceback must not hold off pruning.


def _on_all_workers(work: Callable[[], Any] | None) -> list[Any]:
    """Each one's result. If one fails, all raise that."""
    try:
        results = [work and work()]
    except Exception as error:
        results = [error.with_traceback(None)]
    for group in (get_tp_group(), get_pp_group()):
        gathered: list[Any] = [None] * group.world_size
        torch.distributed.all_gather_object(gathered, results, group.cpu_group)
        results = [result for of_rank in gathered for result in of_rank]
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results
