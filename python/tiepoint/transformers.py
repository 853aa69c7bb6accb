"""The transformers Trainer, with checkpoints that are atomic and resume on any number of ranks.

    from tiepoint.transformers import Trainer

Callbacks cannot replace saving or loading, so this overrides the Trainer's own methods.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from accelerate.utils import broadcast_object_list
from transformers.trainer_callback import ExportableState

from tiepoint._adapters.torch import generators as torch_random
from tiepoint._adapters.torch.modules import Modules
from tiepoint._adapters.trainer import (
    hub,
    model_folder,
    own_saving,
    preemption,
    save_callbacks,
    trainer_batch,
)
from tiepoint._adapters.trainer.resume import Resume
from tiepoint._adapters.trainer.stock_folders import STATE_FILE, STOCK_REFUSALS
from tiepoint._adapters.trainer.trainer_options import TrainerOptions
from tiepoint._adapters.trainer.trainer_run import TrainerRun, name_of
from tiepoint._adapters.transformers import peft_models
from tiepoint._checkpointer import Checkpointer
from tiepoint._core import arguments as _arguments, layout as _layout, versions as _versions
from tiepoint._core.checkpoint_path import CheckpointPath, files_in, is_folder
from tiepoint._core.model import Model, describe
from tiepoint._errors import UsageError, listing, warn
from tiepoint._per_rank import PerRank
from tiepoint._reader import Reader
from tiepoint._save import attachments, gather as _save

__all__ = ["Trainer", "TrainerMixin"]

_versions.require(transformers)

if TYPE_CHECKING:
    _Base = Any
else:
    _Base = object


class _AtStart(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def on_train_begin(self, *_given: Any, **_named: Any) -> None:
        self._function()


class TrainerMixin(_Base):  # type: ignore[misc]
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
        self.__options = TrainerOptions(checkpointer)
        self.__saved_step: int | None = None
        self.__snapshot_files: dict[str, bytes] | None = None
        self.__run: TrainerRun | None = None
        self.__opened: contextlib.ExitStack | None = None
        self.__resume: Resume | None = None
        self.__hidden_limit: int | None = None
        self.__saved_batch: int | None = None
        self.__has_stepped = False
        self.__watch: save_callbacks.FolderWatch | None = None
        self.__is_watching = False
        super().__init__(*given, **named)
        if getattr(self.args, "enable_jit_checkpoint", False):
            preemption.remove_stock_handling(self)
            self.__options.stop_on_sigterm()
        for is_used, what in (
            (self.is_fsdp_xla_enabled, "XLA's FSDP"),
            (transformers.utils.is_sagemaker_mp_enabled(), "SageMaker's model parallelism"),
        ):
            if is_used:
                raise UsageError(f"Tiepoint's Trainer does not support {what}; use the stock one")

    def train(self, resume_from_checkpoint: Any = None, *given: Any, **named: Any) -> Any:
        with self.__running() as opened:
            self.__has_stepped = False
            self.__saved_step = self.__snapshot_files = None
            self.add_callback(at_start := _AtStart(self.__check_start))
            agreed = preemption.AgreedSaves(lambda: self.__open_run(self._trial).checkpointer)
            if self.__options.may_ask_for_saves:
                self.add_callback(agreed)
                opened.callback(self.remove_callback, agreed)
            try:
                if resume_from_checkpoint:
                    resume_from_checkpoint = self.__begin_resume(resume_from_checkpoint, opened)
                result = super().train(resume_from_checkpoint, *given, **named)
            finally:
                self.remove_callback(at_start)
                self.__resume = self.__saved_batch = None
                if self.__hidden_limit is not None:
                    self.args.save_total_limit, self.__hidden_limit = self.__hidden_limit, None
            best = self.__best_name()
            keeps_one = self.args.save_total_limit == 1 and self.is_world_process_zero()
            if best and keeps_one and self.__run and best in self.__run.names():
                self.__run.prune(1, {best})
            return result

    def log(self, logs: dict[str, float], *given: Any, **named: Any) -> None:
        # This is the last call before the stock Trainer clears up after training. It would remove
        # checkpoints file by file, pinned ones too, so it is not shown the limit.
        if "train_runtime" in logs and self.__run is not None:
            self.__run.wait()
            if self.args.save_total_limit is not None:
                self.__hidden_limit, self.args.save_total_limit = self.args.save_total_limit, None
        if self.__run is not None and ("loss" in logs or "train_runtime" in logs):
            logs = logs | self.__run.take_metrics()
        super().log(logs, *given, **named)

    def push_to_hub(self, *given: Any, **named: Any) -> Any:
        with hub.without_private_files():
            return super().push_to_hub(*given, **named)

    def _push_from_checkpoint(self, *given: Any, **named: Any) -> Any:
        with hub.without_private_files():
            return super()._push_from_checkpoint(*given, **named)

    def save_model(self, output_dir: Any = None, _internal_call: bool = False) -> None:
        """Writes a folder for from_pretrained. All ranks must call it if the model is sharded."""
        given = self.args.output_dir if output_dir is None else output_dir
        folder = Path(_arguments.target(given or "."))
        model = describe(self.__engine_or_model())
        is_sharded = not all(map(_layout.is_whole, model.tensors.values()))
        is_writer = self.is_world_process_zero() if is_sharded else self.args.should_save
        if (folder / "tiepoint.json").exists():
            raise UsageError(f"{str(folder)!r} is a checkpoint; save the model to another folder")
        scratch = folder / f".tiepoint-model-{0 if is_sharded else self.args.process_index}"
        if is_writer:
            shutil.rmtree(scratch, ignore_errors=True)
        try:
            below = type(self).__mro__[type(self).__mro__.index(TrainerMixin) :]
            is_own = own_saving.overrides(type(self).__mro__, "_save")
            is_own = is_own or own_saving.overrides(below, "save_model")
            if is_own and self.__saves_its_own_way(
                super().save_model, scratch / "model", is_sharded
            ):
                pass
            elif not is_sharded and self.__suits_save_pretrained(model):
                super().save_model(str(scratch / "model"), _internal_call=True)
            elif is_sharded or is_writer:
                ranks: dict[str, Any] = {} if is_sharded else {"rank": 0, "world_size": 1}
                with Checkpointer(scratch, **ranks) as checkpointer:
                    files = self.__processor_files() if is_writer else {}
                    checkpointer.save("model", model, files=files, **self.__options.for_save)
                if is_writer:
                    torch.save(self.args, scratch / "model" / "training_args.bin")
            if is_writer:
                model_folder.publish(scratch / "model", folder)
        finally:
            if is_writer:
                shutil.rmtree(scratch, ignore_errors=True)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _maybe_log_save_evaluate(self, *given: Any, **named: Any) -> None:
        # The optimizer has its state by now.
        if not self.__has_stepped and self.__opened is not None:
            self.__has_stepped = True
            self.__check_state(prepares=self.__options.asynchronous or self.__options.rescues)
        if self.__run is not None:
            self.__run.poll()
        self.__is_watching = False
        super()._maybe_log_save_evaluate(*given, **named)
        if self.__is_watching:
            self.__save_again_if_changed()
        step = self.state.global_step
        is_due = step != self.__saved_step and step % self.__options.snapshot_every == 0
        if self.__options.rescues and is_due and self.__opened is not None:
            self.__snapshot(self.__open_run(self._trial), step)

    def __snapshot(self, run: TrainerRun, step: int) -> None:
        """A subclass's own way to save would write the model out, so that is left to the saves."""
        files = {}
        if self.is_world_process_zero():
            if self.__snapshot_files is None:
                self.__snapshot_files = self.__processor_files()
            files = self.__trainer_files() | self.__snapshot_files
        with peft_models.prompts_kept(self.model):
            state = self.__state()
        if "optimizer" in state and self.is_world_process_zero():
            files |= STOCK_REFUSALS
        metrics, self.__saved_step = self.__metrics(), step
        run.snapshot(
            name_of(step),
            step=step,
            metrics=metrics,
            files=files,
            **state,
            **self.__options.for_save,
        )

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self.hp_search_backend is None and trial is None:
            self.store_flos()
        with self.__running():
            run, name = self.__open_run(trial), name_of(self.state.global_step)
            run.poll(wait=True)
            if (step := self.state.best_global_step) and name_of(step) in [name, *run.names()]:
                self.state.best_model_checkpoint = run.path(name_of(step))
            protected = {name, self.__best_name() or name}

            def committed() -> None:
                if self.args.push_to_hub and is_folder(run.path(name)):
                    self._push_from_checkpoint(run.path(name))
                if (limit := self.args.save_total_limit or 0) > 0:
                    run.prune(limit, protected)

            self.__save(run, name, committed)
            if save_callbacks.use_the_folder(self.callback_handler.callbacks):
                run.wait()
                self.__is_watching = is_folder(run.path(name))
                if self.__is_watching and self.is_world_process_zero():
                    self.__watch = save_callbacks.FolderWatch(run.files_of(name))
                self.accelerator.wait_for_everyone()

    def __save(self, run: TrainerRun, name: str, committed: Callable[[], None]) -> None:
        with run.checkpointer._preparing():
            state = self.__state()
        files = (
            self.__trainer_files() | self.__processor_files()
            if self.is_world_process_zero()
            else {}
        )
        self.__saved_step = self.state.global_step
        if own_saving.overrides(type(self).__mro__, "_save", "save_model"):
            files |= self.__own_files(state["model"])
        if "optimizer" in state and self.is_world_process_zero():
            files |= STOCK_REFUSALS
        step, metrics = self.state.global_step, self.__metrics()
        run.save(
            name,
            committed,
            step=step,
            metrics=metrics,
            files=files,
            **state,
            **self.__options.for_save,
        )

    def __save_again_if_changed(self) -> None:
        """A callback that calls save_pretrained on the checkpoint's folder has damaged it."""
        self.accelerator.wait_for_everyone()
        watch, self.__watch = self.__watch, None
        (changed,) = broadcast_object_list([watch.changed() if watch else []])
        if changed and self.__run is not None:
            name = name_of(self.state.global_step)
            self.__save(self.__run, name, lambda: None)
            self.__run.wait()
            if self.is_world_process_zero():
                warn(
                    f"a callback's on_save rewrote {listing(changed)}, so the checkpoint was saved "
                    "again; let it write other files, or into a subfolder"
                )

    def __engine_or_model(self) -> Any:
        return self.deepspeed if self.is_deepspeed_enabled and self.deepspeed else self.model

    def __described(self) -> Model:
        """The model, and whatever else the optimizer trains."""
        model = describe(self.__engine_or_model())
        if isinstance(model, Modules) and self.optimizer and not self.is_deepspeed_enabled:
            model.add_parameters_of(self.optimizer)
        return model

    def __state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"model": self.__described()}
        state["extra"] = {"global_batch": self.__global_batch()}
        if not self.args.save_only_model and self.optimizer is not None:
            state["optimizer"] = self.optimizer
            state["extra"] |= self.__extra()
            state["extra"]["random"] = PerRank(torch_random.capture(self.args.device))
        return state

    def __check_start(self) -> None:
        if self.__resume is not None and not self.__resume.is_loaded:
            raise UsageError(
                f"transformers {transformers.__version__}, or this Trainer's class, did not call "
                "_load_optimizer_and_scheduler, so the checkpoint has not been loaded; upgrade "
                "Tiepoint, or call the inherited method"
            )
        self.__check_state(prepares=False)

    def __check_state(self, *, prepares: bool) -> None:
        """Raises now what the first save would. A trial's run is not known until that save."""
        saves = self.args.save_strategy != "no" or self.__options.rescues
        saves = saves or "stop_on" in self.__options.for_checkpointer
        if not saves or self.hp_search_backend is not None:
            return
        checkpointer = self.__open_run().checkpointer
        with checkpointer._preparing(), peft_models.prompts_kept(self.model):
            state = self.__state()
        if prepares:
            checkpointer.prepare(**state)
        else:
            _save.check(state | self.__options.for_save)

    def __saves_its_own_way(
        self, save: Callable[..., None], folder: Path, is_sharded: bool
    ) -> bool:
        """Runs a subclass's way to save the model, and returns whether that wrote weights."""
        try:
            save(str(folder), _internal_call=True)
            is_written = any(folder.rglob("*.safetensors")) or any(folder.rglob("*model*.bin"))
        except (RuntimeError, ValueError) as error:
            # The stock code that it calls refuses shared tensors, and Tiepoint does not.
            warn(f"{type(self).__name__}'s own saving failed, and is passed over: {error}")
            is_written = False
        if is_sharded:
            (is_written,) = broadcast_object_list([is_written])
        if not is_written and self.args.should_save:
            shutil.rmtree(folder, ignore_errors=True)
        return bool(is_written or not (is_sharded or self.args.should_save))

    def __own_files(self, model: Model) -> dict[str, bytes]:
        """What a subclass puts into a model's folder. Its weights may displace those of `model`."""
        folder = Path(_arguments.target(self.args.output_dir or "."), ".tiepoint-own")
        files: dict[str, bytes] = {}
        displaces = False
        if self.args.should_save:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
        try:
            self.accelerator.wait_for_everyone()
            self.save_model(str(folder), _internal_call=True)
            if self.is_world_process_zero():
                files, displaces = own_saving.collect(folder, model)
        finally:
            if self.args.should_save:
                shutil.rmtree(folder, ignore_errors=True)
        (displaces,) = broadcast_object_list([displaces])
        model.attaches_files = False
        if displaces:
            own_saving.move_to_state(model)
        return files

    def __suits_save_pretrained(self, model: Model) -> bool:
        """Whether the stock way keeps every value of this unsharded model. It is then preferred, as
        it knows quantized weights."""
        groups, ties = model.groups(), model.class_ties
        aliases = {name: group for group in groups for name in group if name in ties}
        return (
            model.is_pretrained()
            and self.args.device.type != "xla"
            and self.__options.for_save.keys() <= {"may_differ"}
            and (bool(model.file_stem) or all(len(set(g) - set(aliases)) == 1 for g in groups))
            and all(source in aliases.get(name, ()) for name, source in ties.items())
        )

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if self.__resuming(resume_from_checkpoint):
            return  # The model is read with its optimizer, which does not exist yet.
        if (place := CheckpointPath.to_load(resume_from_checkpoint)).is_foreign():
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        else:
            self.__source(place).load(place.name, self.model if model is None else model, cast=True)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        self.__compare_batches()
        resume = self.__resuming(checkpoint)
        if resume is None:
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        resume.is_loaded = True
        random: PerRank[Any] = PerRank(None, on_resize="keep")
        if resume.source.load(resume.name, extra={"random": random}).missing:
            resume.source.load(resume.name, self.__described(), cast=True)
            warn(f"{resume.name!r} holds no Trainer's optimizer, so that starts afresh")
            return
        extra = self.__extra()
        resume.source.load(
            resume.name, self.__described(), optimizer=self.optimizer, extra=extra, cast=True
        )
        resume.random = random.saved.get(self.args.process_index)

    def _load_scaler(self, checkpoint: str | None) -> None:
        if not self.__resuming(checkpoint):
            super()._load_scaler(checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if (resume := self.__resuming(checkpoint)) is None:
            super()._load_rng_state(checkpoint)
        elif resume.random is not None:
            torch_random.restore(resume.random, self.args.device)

    def _load_callback_state(self) -> None:
        # The state has just been read, and transformers 5 has forgotten a best checkpoint that is
        # in no folder on this host.
        if self.__resume is not None and self.__resume.best is not None:
            self.state.best_model_checkpoint = self.__resume.best
        super()._load_callback_state()

    def _load_best_model(self) -> None:
        if self.__run is not None:
            self.__run.wait()
        if (place := CheckpointPath.to_load(self.state.best_model_checkpoint)).is_foreign():
            super()._load_best_model()
        else:
            self.__source(place).load(place.name, self.__described(), cast=True)

    @contextlib.contextmanager
    def __running(self) -> Iterator[contextlib.ExitStack]:
        """What is opened inside is closed on leaving the outermost, when all saves are durable."""
        if self.__opened is not None:
            yield self.__opened
            return
        try:
            with contextlib.ExitStack() as self.__opened:
                yield self.__opened
                if self.__run is not None:
                    self.__run.wait()
        finally:
            self.__opened = self.__run = None

    def __open_run(self, trial: Any = None) -> TrainerRun:
        assert self.__opened is not None
        if self.__run is None:
            folder = self._get_output_dir(trial)
            checkpointer = self.__options.checkpointer
            target = os.fspath(self.__options.target or self.args.output_dir)
            if target.startswith("~"):
                target = _arguments.target(target)
            if folder != self.args.output_dir:
                if checkpointer is not None:
                    raise UsageError("each trial of a search is a run; give checkpointer= a target")
                target += ("/" if is_folder(target) else "-") + os.path.basename(folder)
            if checkpointer is None:
                checkpointer = Checkpointer(target, **self.__options.for_checkpointer)
                self.__opened.enter_context(checkpointer)
            self.__run = TrainerRun(
                checkpointer,
                target,
                asynchronous=self.__options.asynchronous,
                overlap=self.__options.overlap,
                processor_files=self.__processor_files,
            )
            self.__opened.callback(self.__run.finish)
        return self.__run

    def __source(self, place: CheckpointPath) -> Checkpointer | Reader:
        if self.__run is not None and self.__run.place(place.name) == place:
            return self.__run.checkpointer
        return Reader(place.run, **self.__options.for_reader)

    def __begin_resume(self, wanted: Any, opened: contextlib.ExitStack) -> str:
        """Returns the folder that the stock Trainer is to be given."""
        # A search resumes a trial from its own folder, whose run is not known yet.
        run = self.__open_run() if self.hp_search_backend is None or wanted is True else None
        if run is not None:
            run.checkpointer._await_rescues()
            run.put_back()
        if run is not None and wanted is True:
            if (name := run.to_resume()) is None:
                raise ValueError(f"No valid checkpoint found in {run.path('')}")
            wanted = run.path(name)
        if (place := CheckpointPath.to_load(wanted)).is_foreign():
            self.__saved_batch = trainer_batch.of_stock_folder(Path(str(place)))
            return str(place if os.fspath(wanted).startswith("~") else os.fspath(wanted))
        resume = Resume(self.__source(place), place, opened)
        resume.find_best(run)
        self.__resume, self.__saved_batch = resume, resume.global_batch(self)
        if self.is_deepspeed_enabled:
            opened.enter_context(resume.without_deepspeed_load())
        return resume.folder

    def __global_batch(self) -> int:
        if self.accelerator.split_batches:
            return int(self._train_batch_size * self.args.gradient_accumulation_steps)
        return int(self.get_total_train_batch_size(self.args))

    def __compare_batches(self) -> None:
        saved, self.__saved_batch = self.__saved_batch, None
        if saved and saved != (now := self.__global_batch()) and self.is_world_process_zero():
            warn(
                f"the checkpoint was trained with a global batch of {saved}, and this run has "
                f"{now}. The Trainer finds its place in the data by steps, so it will repeat or "
                "skip examples; keep per-device batch x accumulation x data-parallel ranks the same"
            )

    def __resuming(self, checkpoint: str | None) -> Resume | None:
        return self.__resume if self.__resume and self.__resume.folder == checkpoint else None

    def __best_name(self) -> str | None:
        """Of the best checkpoint, if that is in this run."""
        if self.__run is None or self.state.best_model_checkpoint is None:
            return None
        place = CheckpointPath.to_load(self.state.best_model_checkpoint)
        return place.name if self.__run.place(place.name) == place else None

    def __extra(self) -> dict[str, Any]:
        objects = {"scheduler": self.lr_scheduler, "scaler": self.accelerator.scaler}
        return {key: value for key, value in objects.items() if value is not None}

    def __metrics(self) -> dict[str, float]:
        return {
            key: value
            for entry in self.state.log_history[-8:]
            if entry.get("step") == self.state.global_step
            for key, value in entry.items()
            if key in ("loss", "eval_loss", *self.__best_metric_names())
            and isinstance(value, (int, float))
        }

    def __best_metric_names(self) -> list[str]:
        name = self.args.metric_for_best_model
        return [] if name is None else [name, f"eval_{name}"]

    def __trainer_files(self) -> dict[str, bytes]:
        exported: dict[str, list[Any]] = {}
        for callback in [*self.callback_handler.callbacks, self.control]:
            if isinstance(callback, ExportableState):
                exported.setdefault(type(callback).__name__, []).append(callback.state())
        for name, states in exported.items():
            self.state.stateful_callbacks[name] = states[0] if len(states) == 1 else states
        with tempfile.TemporaryDirectory() as folder:
            self.state.save_to_json(os.path.join(folder, STATE_FILE))
            files = files_in(folder)
        files["training_args.json"] = json.dumps(
            self.args.to_dict(), indent=2, default=str
        ).encode()
        return files

    def __processor_files(self) -> dict[str, bytes]:
        processor = self.processing_class
        if processor is None:
            processor = getattr(self.data_collator, "tokenizer", None)
        return {} if processor is None else attachments.of_tokenizer(processor)


class Trainer(TrainerMixin, transformers.Trainer):  # type: ignore[misc]
    """transformers.Trainer with TrainerMixin."""
