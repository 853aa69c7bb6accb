"""The Trainer's `checkpointer=` argument."""

from __future__ import annotations

import signal
from collections.abc import Mapping
from typing import Any

from tiepoint import Checkpointer, UsageError
from tiepoint._core import arguments as _arguments
from tiepoint.integration import Options, background


class TrainerOptions(Options):
    """Sorts the argument by what takes each option: the Checkpointer, a save, or the Trainer."""

    def __init__(self, given: Any) -> None:
        options = dict(given) if isinstance(given, Mapping) else {"target": given}
        target = options.pop("target", None)
        # One that the user has made, and closes.
        self.checkpointer = target if isinstance(target, Checkpointer) else None
        self.target = target if self.checkpointer is None else self.checkpointer.target
        # For the loads of a resume.
        self.strict = bool(options.pop("strict", True))
        self.overlap = bool(options.pop("overlap", False))
        self.asynchronous = background(options.pop("asynchronous", None), self.overlap)
        every = options.pop("snapshot_every", None)
        self.snapshot_every = _arguments.integer(
            1 if every is None else every, "snapshot_every", 1, 2**63
        )
        self.rescues = bool(
            self.checkpointer.rescues if self.checkpointer else options.get("rescue")
        )
        if every is not None and not self.rescues:
            raise UsageError('"snapshot_every" needs "rescue": True')
        super().__init__(options)
        if self.checkpointer and self.for_checkpointer:
            raise UsageError(f"give {sorted(self.for_checkpointer)} to the Checkpointer itself")

    @property
    def asks_for_saves(self) -> bool:
        """Whether there may be checkpoints whatever `save_strategy` says."""
        has_schedule = {"stop_on", "save_every"} & set(self.for_checkpointer)
        return bool(self.checkpointer or self.rescues or has_schedule)

    def stop_on_sigterm(self) -> None:
        if self.checkpointer is None:
            others = self.for_checkpointer.get("stop_on", ())
            others = [others] if isinstance(others, int) else others
            self.for_checkpointer["stop_on"] = [signal.SIGTERM, *others]
        elif signal.SIGTERM not in self.checkpointer.stop_on:
            raise UsageError(
                "enable_jit_checkpoint needs a Checkpointer with stop_on=[signal.SIGTERM]"
            )
