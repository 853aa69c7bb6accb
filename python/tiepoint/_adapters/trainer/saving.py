"""The part of TrainerMixin that saves checkpoints, takes snapshots and prunes."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers
from accelerate.utils import broadcast_object_list

from tiepoint import Info, Timings
from tiepoint._adapters.trainer import contents, own_saving, save_callbacks, subclasses
from tiepoint._adapters.trainer.diversion import diverted
from tiepoint._adapters.trainer.session import Part
from tiepoint._adapters.trainer.trainer_run import TrainerRun, name_of
from tiepoint._adapters.transformers.peft_models import prompts_kept
from tiepoint._errors import listing
from tiepoint.integration import CheckpointPath, check_save, warn


@dataclasses.dataclass
class _Progress:
    """Of one call of `train`."""

    has_stepped: bool = False
    saved_step: int | None = None
    # Writing a tokenizer out takes too long to be done for each snapshot.
    processor_files: dict[str, bytes] | None = None
    committed: str = ""
    unlogged: Timings | None = None
    watch: save_callbacks.FolderWatch | None = None


class _Hooks(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, at_start: Callable[[], None], at_step: Callable[[Any], None]) -> None:
        self._at_start, self._at_step = at_start, at_step

    def on_train_begin(self, *_given: Any, **_named: Any) -> None:
        self._at_start()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._at_step(control)


class Saving(Part):
    def __init__(self, *given: Any, **named: Any) -> None:
        self.__progress = _Progress()
        super().__init__(*given, **named)

    def train(self, *given: Any, **named: Any) -> Any:
        self.__progress = _Progress()
        self.add_callback(hooks := _Hooks(self.__check_state, self.__agree_on_step))
        with contextlib.ExitStack() as undo:
            undo.callback(self.remove_callback, hooks)
            if hasattr(transformers.trainer, "sort_checkpoints"):
                clear_up = diverted(transformers.trainer, "sort_checkpoints", self.__clear_up)
                undo.enter_context(clear_up)
            return super().train(*given, **named)

    def _sorted_checkpoints(self, *given: Any, **named: Any) -> Any:
        """What `sort_checkpoints` was in transformers 4, whose own saves prune by it too."""
        if inspect.unwrap(type(self)._save_checkpoint).__module__ == "transformers.trainer":
            return super()._sorted_checkpoints(*given, **named)
        return self.__clear_up()

    def log(self, logs: dict[str, float], *given: Any, **named: Any) -> None:
        if "loss" in logs or self.control.should_training_stop:
            self._tiepoint.follow_up(wait=self.control.should_training_stop)
            timings, self.__progress.unlogged = self.__progress.unlogged, None
            fields = {} if timings is None else dataclasses.asdict(timings)
            logs = logs | {f"checkpoint_{name}": round(value, 4) for name, value in fields.items()}
        super().log(logs, *given, **named)

    def _maybe_log_save_evaluate(self, *given: Any, **named: Any) -> None:
        session, progress = self._tiepoint, self.__progress
        if session.run is not None and not progress.has_stepped:
            # The optimizer has its state by now.
            progress.has_stepped = True
            self.__check_state()
        session.follow_up(wait=False)
        super()._maybe_log_save_evaluate(*given, **named)
        if session.run is not None:
            self.__save_again_if_changed(session.run)
            self.__snapshot_if_due(session.run)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        def ours() -> None:
            self.__save_checkpoint(trial)

        subclasses.run_around(ours, Saving, self, "_save_checkpoint", model, trial)

    def __save_checkpoint(self, trial: Any) -> None:
        if self.hp_search_backend is None and trial is None:
            self.store_flos()
        with (session := self._tiepoint).active():
            run, name = session.open_run(self, trial), name_of(self.state.global_step)
            session.follow_up(wait=True)
            step = self.state.best_global_step
            if step and (best := name if step == self.state.global_step else run.name_at(step)):
                self.state.best_model_checkpoint = run.path(best)
            self.__save(run)
            if save_callbacks.use_the_folder(self):
                session.wait()
                if (place := run.place(self.__progress.committed)).is_local:
                    files = run.checkpointer.files(place.name) if run.checkpointer.rank == 0 else []
                    paths = [Path(str(place), file) for file in files]
                    self.__progress.watch = save_callbacks.FolderWatch(paths)
                self.accelerator.wait_for_everyone()

    def __save(self, run: TrainerRun) -> None:
        is_first, best = self.is_world_process_zero(), self.__best_names()

        def follow_up(info: Info) -> None:
            self.__progress.committed, self.__progress.unlogged = info.name, info.timings
            if is_first and self.args.push_to_hub and run.place(info.name).is_local:
                self._push_from_checkpoint(run.path(info.name))
            if is_first and (limit := self.args.save_total_limit or 0) > 0:
                run.prune(limit, best)

        with run.checkpointer.preparing():
            arguments = self.__arguments(contents.processor_files(self) if is_first else {})
        arguments |= own_saving.run(self, arguments["model"], arguments["files"])
        self._tiepoint.save(name_of(self.state.global_step), follow_up, arguments)

    def __snapshot_if_due(self, run: TrainerRun) -> None:
        """A subclass's own way to save would write the model out, so that is left to the saves."""
        options, progress, step = self._tiepoint.options, self.__progress, self.state.global_step
        if options.rescues and step != progress.saved_step and step % options.snapshot_every == 0:
            if progress.processor_files is None and self.is_world_process_zero():
                progress.processor_files = contents.processor_files(self)
            with prompts_kept(self.model):
                arguments = self.__arguments(progress.processor_files or {})
            run.checkpointer.snapshot(name_of(step), overlap=options.overlap, **arguments)

    def __arguments(self, processor_files: dict[str, bytes]) -> dict[str, Any]:
        self.__progress.saved_step = self.state.global_step
        return contents.arguments(self, processor_files) | self._tiepoint.options.for_save

    def __save_again_if_changed(self, run: TrainerRun) -> None:
        """A callback that calls save_pretrained on the checkpoint's folder has damaged it."""
        watch, self.__progress.watch = self.__progress.watch, None
        if watch is None:
            return
        self.accelerator.wait_for_everyone()
        (changed,) = broadcast_object_list([watch.changed()])
        if changed:
            self.__save(run)
            self._tiepoint.wait()
        if changed and self.is_world_process_zero():
            warn(
                f"a subclass or a callback's on_save rewrote {listing(changed)}, so the checkpoint "
                "was saved again; let it write other files, or into a subfolder"
            )

    def __check_state(self) -> None:
        """Takes the run's line if there will be saves, and raises now what the first one would."""
        options = self._tiepoint.options
        if self.args.save_strategy == "no" and not options.asks_for_saves:
            return
        own_saving.refuse_own_loading(self)
        checkpointer = self._tiepoint.open_run(self, self._trial).checkpointer
        with checkpointer.preparing(), prompts_kept(self.model):
            state = contents.state(self)
        if self.__progress.has_stepped and (options.asynchronous or options.rescues):
            checkpointer.prepare(**state)
        else:
            check_save(state | options.for_save)

    def __agree_on_step(self, control: Any) -> None:
        """It also shows a second trainer that this one is still training."""
        if (run := self._tiepoint.run) is not None:
            control.should_save |= run.checkpointer.should_save(self.state.global_step)
            if run.checkpointer.should_stop():
                control.should_training_stop = True
                # The notice may be too short for it.
                control.should_evaluate = False

    def __clear_up(self, *_given: Any, **_named: Any) -> list[str]:
        """In place of the list that the stock Trainer makes after training. It would remove those
        checkpoints file by file, pinned ones too, so it gets none."""
        self._tiepoint.wait()
        if (run := self._tiepoint.run) is not None and self.is_world_process_zero():
            is_due = self.args.save_total_limit == 1 and not run.checkpointer.should_stop()
            for best in set(self.__best_names()) & set(run.names() if is_due else ()):
                run.keep_only(best)
        return []

    def __best_names(self) -> list[str]:
        """That of the best checkpoint, if it is in this run."""
        best = self.state.best_model_checkpoint
        place = None if best is None else CheckpointPath.to_load(best)
        return [place.name] if place and self._tiepoint.is_own(place) else []
