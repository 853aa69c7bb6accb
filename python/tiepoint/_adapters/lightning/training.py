"""What a strategy holds while Lightning's Trainer fits: the line of each run that it saves to."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch.callbacks import Callback, ModelCheckpoint

from tiepoint import Checkpointer, Error, Info, NotFoundError
from tiepoint._adapters.lightning import folder
from tiepoint._load.offered import commit_instead_of_lost
from tiepoint.integration import CheckpointPath, Options


@contextlib.contextmanager
def requeue_deferred(strategy: Any) -> Iterator[None]:
    """Lightning saves in its handler of Slurm's signal, which cannot be in the middle of a call."""
    environment = strategy.lightning_module.trainer._accelerator_connector.cluster_environment
    number = getattr(environment, "requeue_signal", None)
    is_main = threading.current_thread() is threading.main_thread()
    if not (number and is_main and callable(signal.getsignal(number))):
        yield
        return
    received = []
    handler = signal.signal(number, lambda *_: received.append(number))
    try:
        yield
    finally:
        signal.signal(number, handler)
    if received:
        signal.raise_signal(number)


class _AfterBatch(Callback):  # type: ignore[misc]
    """A strategy has no hook at the point where a ModelCheckpoint saves a step."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def on_train_batch_end(self, *_given: Any, **_named: Any) -> None:
        self._action()


class Training:
    """Every rank makes one and ends it. The runs are the folders of the ModelCheckpoints.

    Attributes:
        snapshot: The earlier job's snapshot that this one resumes from, if that is in memory.
    """

    def __init__(self, strategy: Any, options: Options) -> None:
        self._trainer, self._steps = strategy.lightning_module.trainer, 0
        self._callbacks = [
            callback
            for callback in self._trainer.checkpoint_callbacks
            if isinstance(callback, ModelCheckpoint) and not self._trainer.fast_dev_run
        ]
        # The first that saves "last" comes first, and gets the snapshots.
        ordered = sorted(self._callbacks, key=lambda callback: not callback.save_last)
        paths = strategy.broadcast([os.fspath(callback.dirpath) for callback in ordered])
        runs = [CheckpointPath.within(path, "").run for path in paths]
        self.checkpointers: dict[str, Checkpointer] = {}
        with contextlib.ExitStack() as closing:
            for run in sorted(set(runs)):
                self.checkpointers[run] = closing.enter_context(folder.join(strategy, run, options))
                self.checkpointers[run].begin_training()
            self._closing = closing.pop_all()
        self._rescued_run = runs[0] if runs and self.checkpointers[runs[0]].rescues else None
        self._after_batch: Callback | None = None
        # The last step that the next job could resume from.
        self._safe_step = 0
        self._resumed_run, self._last_path = "", ""
        self.snapshot: Info | None = None

    def find_last(self) -> str | None:
        """With `rescue`, the path that "last" means, whether or not there is a last.ckpt. None
        leaves the choice to Lightning."""
        if (run := self._rescued_run) is None:
            return None
        if (info := self.checkpointers[run].latest(with_state=True, in_memory=True)) is None:
            return None
        last = self._newest_last()
        # Lightning's own strategy may have trained on from there.
        is_stock = last is not None and folder.is_stock(last)
        is_newer = is_stock and os.path.getmtime(last or "") > info.time.timestamp()
        return None if self._trainer.strategy.broadcast(is_newer) else self._choose(run, info)

    def resume_from(self, path: Any) -> Any:
        """The path to load in place of `path`. For "last" that is the run's `latest`. Any other
        checkpoint of the run is rolled back to at the first save."""
        if path == self._last_path:
            return path
        place, self.snapshot = CheckpointPath.to_load(path), None
        if (checkpointer := self.checkpointers.get(place.run)) is None:
            return path
        if not self._trainer.strategy.broadcast(self._newest_last() == os.path.abspath(path)):
            named = checkpointer.load(place.name, extra={}).info
            # One step is often saved twice, as the best and as the last.
            is_sound = not (named.abandoned or named.diverged)
            is_newest = is_sound and checkpointer.list()[-1].step == named.step
            if not (named.copied or is_newest):
                checkpointer.begin_training(resumes_from=named)
            return path
        if (info := checkpointer.latest(with_state=True, in_memory=True)) is None:
            raise NotFoundError(
                f"{place.run!r} has no sound checkpoint with an optimizer; fit without ckpt_path, "
                "or accept one with `tiepoint rollback`"
            )
        return self._choose(place.run, info)

    def instead_of_lost(self, error: Error) -> str:
        """The path to load after the snapshot has been lost. It raises any other `error`."""
        run = self._resumed_run
        commit = commit_instead_of_lost(self.checkpointers.get(run), self.snapshot, error)
        return self._choose(run, commit)

    def begin_snapshots(self, take: Callable[[Checkpointer], None]) -> None:
        """With `rescue`, `take` is called after each step that has not just been saved."""
        trainer, run = self._trainer, self._rescued_run
        self._safe_step, self._last_path, self.snapshot = trainer.global_step, "", None
        # The Tuner's trials run with other callbacks, and are nothing to resume from.
        if run is None or self._callbacks[0] not in trainer.callbacks:
            return

        def take_if_due() -> None:
            if trainer.global_step != self._safe_step:
                self._safe_step = trainer.global_step
                take(self.checkpointers[run])

        self._after_batch = _AfterBatch(take_if_due)
        trainer.callbacks = [*trainer.callbacks, self._after_batch]

    def note_save(self, path: Any) -> None:
        """Of one that training can go on from."""
        # The ranks may have been given different paths, and the first one's counts.
        run, strategy = self._rescued_run, self._trainer.strategy
        if run and strategy.broadcast(CheckpointPath.to_load(path).run == run):
            self._safe_step = self._trainer.global_step

    def step(self) -> None:
        """Shows a second trainer that this one is still training."""
        self._steps += 1
        for checkpointer in self.checkpointers.values():
            checkpointer.should_save(self._steps)

    def end(self, error: BaseException | None) -> None:
        trainer = self._trainer
        trainer.callbacks = [one for one in trainer.callbacks if one is not self._after_batch]
        self._closing.__exit__(type(error) if error else None, error, None)

    def _choose(self, run: str, info: Info) -> str:
        self._resumed_run, self._last_path = run, str(CheckpointPath(run, info.name))
        self.snapshot = info if info.in_memory else None
        return self._last_path

    def _newest_last(self) -> str | None:
        """What Lightning replaces "last" with, before a strategy is asked."""
        found = [p for one in self._callbacks for p in one._find_last_checkpoints(self._trainer)]
        return max(filter(os.path.exists, found), key=os.path.getmtime, default=None)
