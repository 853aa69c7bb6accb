"""Lets a strategy with `rescue` say what ckpt_path="last" means.

Lightning looks for a last.ckpt before the ranks have met, and starts afresh if there is none. A job
that was killed before its first save has a snapshot all the same. Lightning has no hook for that,
so the choice is put off until the load begins. Other strategies are left to Lightning.
"""

from __future__ import annotations

import functools
from typing import Any

from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.states import TrainerFn

from tiepoint._adapters.lightning.trainer import ForTrainer

_LAST = "last"


def _is_put_off(connector: Any, path: Any) -> bool:
    strategy, is_fitting = (
        connector.trainer.strategy,
        connector.trainer.state.fn == TrainerFn.FITTING,
    )
    return path == _LAST and is_fitting and isinstance(strategy, ForTrainer) and strategy.rescues


def install() -> None:
    stock_parse, stock_start = (
        _CheckpointConnector._parse_ckpt_path,
        _CheckpointConnector.resume_start,
    )

    @functools.wraps(stock_parse)
    def parse(self: Any, state_fn: Any, ckpt_path: Any, *given: Any, **named: Any) -> Any:
        if _is_put_off(self, ckpt_path):
            return ckpt_path
        return stock_parse(self, state_fn, ckpt_path, *given, **named)

    @functools.wraps(stock_start)
    def start(self: Any, checkpoint_path: Any = None, *given: Any, **named: Any) -> None:
        if _is_put_off(self, checkpoint_path):
            checkpoint_path = self.trainer.strategy.find_last() or stock_parse(
                self, TrainerFn.FITTING, _LAST, model_provided=True, model_connected=True
            )
        stock_start(self, checkpoint_path, *given, **named)

    _CheckpointConnector._parse_ckpt_path, _CheckpointConnector.resume_start = parse, start
