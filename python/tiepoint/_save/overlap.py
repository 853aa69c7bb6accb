"""The part of a save's copy that is made while the next forward and backward passes run."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from tiepoint._core import frameworks
from tiepoint._core.frameworks import Buffers, Framework, SteadyTensors
from tiepoint._core.model import Model
from tiepoint._errors import AbortedError, Error, MismatchError, as_status


class LateCopy:
    """Of one save. Native threads copy the CPU's tensors, and a device copies its own."""

    def __init__(self, rank: int, buffers: Buffers, hooks: StepHooks) -> None:
        self._rank = rank
        self._buffers = buffers
        self._hooks = hooks
        self._steady: dict[Framework, SteadyTensors] = {}
        self._host_copied = threading.Event()
        self._all_copied = threading.Event()
        self._lock = threading.Lock()
        self._is_checked = False
        self._failure: Error | None = None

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

    def on_copied(self) -> tuple[str, str] | None:
        """Called on the saving thread once it has copied its part. It returns a failure."""
        self._host_copied.set()
        try:
            for kept in self._buffers:
                kept.await_late_copies()
            self._check()
            failure: Exception | None = self._failure
        except Exception as error:
            failure = error
        finally:
            with self._lock:
                self._is_checked = True
                self._steady = {}
            self._all_copied.set()
        return None if failure is None else as_status(failure, f"rank {self._rank} failed")

    def before_step(self) -> None:
        """After this, work on the caller's streams may change the tensors."""
        if not self._all_copied.is_set():
            self._host_copied.wait()
            self._check()
            for kept in self._buffers:
                kept.follow_late_copies()

    def wait(self, timeout: float | None) -> bool:
        return self._all_copied.wait(timeout)

    def give_up(self) -> None:
        """For a call that raised. If its save started all the same, that must not commit."""
        with self._lock:
            if not self._is_checked:
                self._is_checked = True
                self._failure = AbortedError("the call of save_async was interrupted")
        self._host_copied.set()
        self._all_copied.set()

    def _check(self) -> None:
        """Once only: after the first look, a step may change the tensors by right."""
        with self._lock:
            if self._is_checked:
                return
            self._is_checked = True
            changed = [label for steady in self._steady.values() for label in steady.changed()]
            if changed:
                others = f" and {len(changed) - 1} more" if changed[1:] else ""
                self._failure = MismatchError(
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
            copy.before_step()
