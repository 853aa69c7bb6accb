"""What a strategy holds while Lightning's Trainer fits: the line of each run that it saves to."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint

from tiepoint import Checkpointer, NotFoundError
from tiepoint._adapters.lightning import folder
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


class Training:
    """Every rank makes one and ends it. The runs are the folders of the ModelCheckpoints."""

    def __init__(self, strategy: Any, options: Options) -> None:
        self._trainer, self._steps = strategy.lightning_module.trainer, 0
        self._callbacks = [
            callback
            for callback in self._trainer.checkpoint_callbacks
            if isinstance(callback, ModelCheckpoint) and not self._trainer.fast_dev_run
        ]
        paths = [os.fspath(callback.dirpath) for callback in self._callbacks]
        self.checkpointers: dict[str, Checkpointer] = {}
        with contextlib.ExitStack() as closing:
            for run in sorted(
                {CheckpointPath.within(p, "").run for p in strategy.broadcast(paths)}
            ):
                self.checkpointers[run] = closing.enter_context(folder.join(strategy, run, options))
                self.checkpointers[run].begin_training()
            self._closing = closing.pop_all()

    def resume_from(self, path: Any) -> Any:
        """The path to load in place of `path`. For "last" that is the run's `latest`. Any other
        checkpoint of the run is rolled back to at the first save."""
        place = CheckpointPath.to_load(path)
        if (checkpointer := self.checkpointers.get(place.run)) is None:
            return path
        if not self._trainer.strategy.broadcast(self._is_last(path)):
            named = checkpointer.load(place.name, extra={}).info
            # One step is often saved twice, as the best and as the last.
            is_sound = not (named.abandoned or named.diverged)
            is_newest = is_sound and checkpointer.list()[-1].step == named.step
            if not (named.copied or is_newest):
                checkpointer.begin_training(resumes_from=named)
            return path
        if (info := checkpointer.latest(with_state=True)) is None:
            raise NotFoundError(
                f"{place.run!r} has no sound checkpoint with an optimizer; fit without ckpt_path, "
                "or accept one with `tiepoint rollback`"
            )
        return str(CheckpointPath(place.run, info.name))

    def step(self) -> None:
        """Shows a second trainer that this one is still training."""
        self._steps += 1
        for checkpointer in self.checkpointers.values():
            checkpointer.should_save(self._steps)

    def end(self, error: BaseException | None) -> None:
        self._closing.__exit__(type(error) if error else None, error, None)

    def _is_last(self, path: Any) -> bool:
        """Lightning has replaced "last" with the newest of these before a strategy is asked."""
        found = [p for one in self._callbacks for p in one._find_last_checkpoints(self._trainer)]
        newest = max(filter(os.path.exists, found), key=os.path.getmtime, default=None)
        return bool(newest == os.path.abspath(path))
