"""The transformers Trainer, with checkpoints that are atomic and resume on any number of ranks.

    from tiepoint.transformers import Trainer

Callbacks cannot replace saving or loading, so this overrides the Trainer's own methods.
"""

from __future__ import annotations

import signal
from typing import Any

import transformers

from tiepoint import UsageError
from tiepoint._adapters.trainer.data_position import Positioning
from tiepoint._adapters.trainer.exporting import Exporting
from tiepoint._adapters.trainer.resuming import Resuming
from tiepoint._adapters.trainer.saving import Saving
from tiepoint._adapters.trainer.session import Session
from tiepoint._adapters.trainer.trainer_options import TrainerOptions
from tiepoint._core import versions as _versions

__all__ = ["Trainer", "TrainerMixin"]

_versions.require(transformers)


class TrainerMixin(Resuming, Positioning, Saving, Exporting):
    """Goes before a Trainer class: `class Mine(TrainerMixin, Seq2SeqTrainer)`.

    Args:
        checkpointer: Where checkpoints go; by default `output_dir`. A target, a Checkpointer, or
            a dict of Checkpointer's arguments, in which "target" may be either of those or absent,
            "asynchronous" lets training go on while a save is written, and "overlap" also while it
            is copied, as for Checkpointer.save_async. It also takes these options of
            Checkpointer.save: "ties", "aliases", "may_differ", "max_file_size" and "names". With
            "rescue", it takes a snapshot at every step, or at each "snapshot_every"th.
    """

    def __init_subclass__(cls, **arguments: Any) -> None:
        super().__init_subclass__(**arguments)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
            raise UsageError(f"TrainerMixin must come before the Trainer in {cls.__name__}'s bases")

    def __init__(self, *given: Any, checkpointer: Any = None, **named: Any) -> None:
        self._tiepoint = Session(TrainerOptions(checkpointer))
        super().__init__(*given, **named)
        if getattr(self.args, "enable_jit_checkpoint", False):
            _remove_stock_preemption(self)
            self._tiepoint.options.stop_on_sigterm()
        for is_used, what in (
            (self.is_fsdp_xla_enabled, "XLA's FSDP"),
            (transformers.utils.is_sagemaker_mp_enabled(), "SageMaker's model parallelism"),
        ):
            if is_used:
                raise UsageError(f"Tiepoint's Trainer does not support {what}; use the stock one")

    def train(self, resume_from_checkpoint: Any = None, *given: Any, **named: Any) -> Any:
        with self._tiepoint.active():
            return super().train(resume_from_checkpoint, *given, **named)


def _remove_stock_preemption(trainer: Any) -> None:
    """Its callback saves on each rank as the signal reaches that one, and ours agree on a step."""
    for callback in list(trainer.callback_handler.callbacks):
        if type(callback).__name__ == "JITCheckpointCallback":
            trainer.remove_callback(callback)
            earlier = callback.jit_manager._original_sigterm_handler
            signal.signal(signal.SIGTERM, earlier or signal.SIG_DFL)


class Trainer(TrainerMixin, transformers.Trainer):  # type: ignore[misc]
    """transformers.Trainer with TrainerMixin."""
