"""The part of a save's copy that is made while the next forward and backward passes run."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from tiepoint._core import frameworks
from tiepoint._core.frameworks import Framework, SteadyTensors
from tiepoint._core.model import Model
from tiepoint._errors import AbortedError, MismatchError, as_status


class LateCopy:
    """The late copy of one save. A native thread has the copy made, and reports its end."""

    def __init__(self, rank: int, hooks: StepHooks) -> None:
        self._rank = rank
        self._hooks = hooks
        self._steady: dict[Framework, SteadyTensors] = {}
        self._sources: object = None
        self._ended = threading.Event()
        self._is_given_up = False

    def add_optimizer(self, optimizer: Any, model: Model) -> None:
        """Lets its tensors be copied late, if a framework knows that to be safe."""
        for framework in frameworks.in_use():
            steady = self._steady.get(framework) or framework.steady_tensors()
            if steady is not None and (stepped := steady.add(optimizer, model)):
                self._steady[framework] = steady
                for one in stepped:
                    self._hooks.install(one, framework)

    def takes(self, framework: Framework, piece: Any, label: str) -> bool:
        steady = self._steady.get(framework)
        return steady is not None and steady.watch(piece, label)

    def keep(self, sources: object) -> None:
        """Keeps what the copy reads alive until it has ended."""
        self._sources = sources

    def on_copied(self) -> tuple[str, str] | None:
        """Called on the copying thread once all has arrived. It returns a failure."""
        try:
            self._check()
        except Exception as error:
            return as_status(error, f"rank {self._rank} failed")
        finally:
            self._steady, self._sources = {}, None
            self._ended.set()
        return None

    def wait(self, timeout: float | None = None) -> bool:
        return self._ended.wait(timeout)

    def give_up(self) -> None:
        """For a call that raised. If its save started all the same, that must not commit."""
        self._is_given_up = True
        self._ended.set()

    def _check(self) -> None:
        if self._is_given_up:
            raise AbortedError("the call of save_async was interrupted")
        changed = [label for steady in self._steady.values() for label in steady.changed()]
        if changed:
            others = f" and {len(changed) - 1} more" if changed[1:] else ""
            raise MismatchError(
                f"{changed[0]}{others} changed during an overlapped copy; call wait_copied() "
                "before anything but the optimizer's step writes there, or leave overlap off"
            )


class StepHooks:
    """Makes optimizers wait for `copy` before they step.

    A hook stays from save to save, since each change of hooks makes a compiled step compile again.
    """

    def __init__(self) -> None:
        self.copy: LateCopy | None = None
        self._process = os.getpid()
        self._removers: weakref.WeakKeyDictionary[Any, Callable[[], None]] = (
            weakref.WeakKeyDictionary()
        )

    def install(self, optimizer: Any, framework: Framework) -> None:
        if optimizer not in self._removers:
            self._removers[optimizer] = framework.before_step(optimizer, self._before_step)

    def remove_all(self) -> None:
        self.copy = None
        while self._removers:
            self._removers.popitem()[1]()

    def _before_step(self) -> None:
        # A forked child has its own memory, and no thread that would end the wait.
        if (copy := self.copy) is not None and os.getpid() == self._process:
            copy.wait()
