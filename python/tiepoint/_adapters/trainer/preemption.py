"""What the stock Trainer does on a signal, with all ranks agreeing on the step."""

from __future__ import annotations

import signal
from collections.abc import Callable
from typing import Any

import transformers

from tiepoint._checkpointer import Checkpointer


class AgreedSaves(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, checkpointer: Callable[[], Checkpointer]) -> None:
        self._checkpointer = checkpointer

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        checkpointer = self._checkpointer()
        control.should_save |= checkpointer.should_save(state.global_step)
        if checkpointer.should_stop():
            control.should_training_stop = True
            # The notice may be too short for it.
            control.should_evaluate = False


def remove_stock_handling(trainer: Any) -> None:
    """Its callback saves on each rank as the signal reaches that one."""
    for callback in list(trainer.callback_handler.callbacks):
        if type(callback).__name__ == "JITCheckpointCallback":
            trainer.remove_callback(callback)
            signal.signal(
                signal.SIGTERM, callback.jit_manager._original_sigterm_handler or signal.SIG_DFL
            )
