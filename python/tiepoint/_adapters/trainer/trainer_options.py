"""The Trainer's `checkpointer=` argument."""

from __future__ import annotations

import signal
from collections.abc import Mapping
from typing import Any

from tiepoint._checkpointer import Checkpointer
from tiepoint._core import arguments as _arguments
from tiepoint._errors import UsageError
from tiepoint._save import gather as _save


class TrainerOptions:
    """Sorts the argument by what takes each option: the Checkpointer, a save, or the Trainer."""

    def __init__(self, given: Any) -> None:
        options = dict(given) if isinstance(given, Mapping) else {"target": given}
        target = options.pop("target", None)
        # One that the user has made, and closes.
        self.checkpointer = target if isinstance(target, Checkpointer) else None
        self.target = target if self.checkpointer is None else self.checkpointer._target
        self.overlap = bool(options.pop("overlap", False))
        self.asynchronous = bool(options.pop("asynchronous", self.overlap))
        if self.overlap and not self.asynchronous:
            raise UsageError('a save with "overlap" is asynchronous; leave one of the two out')
        self.for_save = _save.take_options(options)
        every = options.pop("snapshot_every", None)
        self.snapshot_every = _arguments.integer(
            1 if every is None else every, "snapshot_every", 1, 2**63
        )
        self.rescues = (
            self.checkpointer._rescues if self.checkpointer else bool(options.get("rescue"))
        )
        if every is not None and not self.rescues:
            raise UsageError('"snapshot_every" needs "rescue": True')
        if self.checkpointer and options:
            raise UsageError(f"give {sorted(options)} to the Checkpointer itself")
        self.for_checkpointer = options

    @property
    def for_reader(self) -> dict[str, Any]:
        known = ("timeout", "transport", "token")
        return {key: value for key, value in self.for_checkpointer.items() if key in known}

    @property
    def may_ask_for_saves(self) -> bool:
        """Whether the Checkpointer's `should_save` can ever be true."""
        return bool(self.checkpointer or {"stop_on", "save_every"} & set(self.for_checkpointer))

    def stop_on_sigterm(self) -> None:
        if self.checkpointer is None:
            others = self.for_checkpointer.get("stop_on", ())
            others = [others] if isinstance(others, int) else others
            self.for_checkpointer["stop_on"] = [signal.SIGTERM, *others]
        elif signal.SIGTERM not in self.checkpointer._stop_on:
            raise UsageError(
                "enable_jit_checkpoint needs a Checkpointer with stop_on=[signal.SIGTERM]"
            )
