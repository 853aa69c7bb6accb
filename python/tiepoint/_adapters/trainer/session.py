"""What the parts of TrainerMixin share: the run that is open, and its save in flight."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from tiepoint import Checkpointer, Error, Info, Reader, UsageError
from tiepoint._adapters.trainer import contents
from tiepoint._adapters.trainer.trainer_options import TrainerOptions
from tiepoint._adapters.trainer.trainer_run import TrainerRun
from tiepoint._core import arguments as _arguments
from tiepoint.integration import CheckpointPath, committed

if TYPE_CHECKING:
    _Trainer = Any
else:
    _Trainer = object


@contextlib.contextmanager
def _ending_training(checkpointer: Checkpointer) -> Iterator[None]:
    try:
        yield
    except BaseException:
        # The other ranks may not have failed, and then never come.
        with contextlib.suppress(Error):
            checkpointer.end_training(timeout=10)
        raise
    checkpointer.end_training()


class Part(_Trainer):  # type: ignore[misc]
    """A part of TrainerMixin."""

    _tiepoint: Session


class Session:
    def __init__(self, options: TrainerOptions) -> None:
        self.options = options
        self.run: TrainerRun | None = None
        self._closing: contextlib.ExitStack | None = None
        self._pending: tuple[Any, Callable[[Info], None]] | None = None

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """On leaving the outermost, all saves are durable and the run's line is released."""
        if self._closing is not None:
            yield
            return
        try:
            with contextlib.ExitStack() as self._closing:
                yield
                self.wait()
        finally:
            self._closing = self.run = self._pending = None

    def open_run(self, trainer: Any, trial: Any = None) -> TrainerRun:
        """Collective. The first call takes the run's line."""
        assert self._closing is not None
        if self.run is None:
            checkpointer = self.options.checkpointer
            target = os.fspath(self.options.target or trainer.args.output_dir)
            if target.startswith("~"):
                target = _arguments.target(target)
            if (folder := trainer._get_output_dir(trial)) != trainer.args.output_dir:
                if checkpointer is not None:
                    raise UsageError("each trial of a search is a run; give checkpointer= a target")
                target += ("-" if "://" in target else "/") + os.path.basename(folder)
            if checkpointer is None:
                checkpointer = Checkpointer(target, **self.options.for_checkpointer)
                self._closing.enter_context(checkpointer)
            run = TrainerRun(checkpointer, target, lambda: contents.processor_files(trainer))
            checkpointer.begin_training()
            if self.options.checkpointer is not None:
                self._closing.enter_context(_ending_training(checkpointer))
            self.run = run
        return self.run

    def is_own(self, place: CheckpointPath) -> bool:
        return self.run is not None and self.run.place(place.name) == place

    def source(self, place: CheckpointPath) -> Checkpointer | Reader:
        if self.run is not None and self.is_own(place):
            return self.run.checkpointer
        return Reader(place.run, **self.options.for_reader)

    def save(self, name: str, then: Callable[[Info], None], arguments: dict[str, Any]) -> None:
        """Replaces whatever has that name. `then` is called once the checkpoint is durable."""
        assert self.run is not None
        checkpointer = self.run.checkpointer
        with checkpointer.preparing():
            replaces = self.run.replaced_by(name) if checkpointer.rank == 0 else []
        arguments = arguments | {"overwrite": True, "replaces": replaces}
        if self.options.asynchronous:
            future = checkpointer.save_async(name, overlap=self.options.overlap, **arguments)
            self._pending = future, then
        else:
            then(checkpointer.save(name, **arguments))

    def follow_up(self, *, wait: bool) -> None:
        """Calls the `then` of an asynchronous save, if that has been committed."""
        if self._pending is not None and (wait or self._pending[0].done()):
            (future, then), self._pending = self._pending, None
            if info := committed(future):
                then(info)

    def wait(self) -> None:
        """Also raises the failure of a save."""
        self.follow_up(wait=True)
        if self.run is not None:
            self.run.checkpointer.wait()
