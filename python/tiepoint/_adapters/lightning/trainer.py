"""The methods by which a strategy of Lightning's Trainer saves and loads.

Hooks get a checkpoint like Lightning's own. What they leave as it was is saved from the module and
the optimizers themselves. What they change is saved as they leave it.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.core.hooks import CheckpointHooks
from lightning.pytorch.core.optimizer import LightningOptimizer, _init_optimizers_and_lr_schedulers
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.model_helpers import is_overridden

from tiepoint import Checkpointer, Error, Info
from tiepoint._adapters.lightning import folder, loaders, models, optimizers
from tiepoint._adapters.lightning.contents import MODEL, OPTIMIZERS
from tiepoint._adapters.lightning.opened import Opened
from tiepoint._adapters.lightning.strategy import Saving
from tiepoint._adapters.lightning.training import Training, requeue_deferred
from tiepoint._adapters.torch.handed import Handed
from tiepoint._core.model import Model, without_wrappers
from tiepoint.integration import check_save, warn


class ForTrainer(Saving):
    _training: Training | None = None
    # What the hooks of the save under way were given.
    _handed_model: Handed | None = None
    _handed_states: tuple[Handed, ...] = ()
    # The checkpoint that is being restored, unless that is one of Lightning's own.
    _opened: Opened | None = None
    _weights_only: bool | None = None
    _is_module_filled = False
    # The entries of its state_dict that differ between the ranks.
    _own_copies: Mapping[str, torch.Tensor] = {}

    @property
    def rescues(self) -> bool:
        return bool(self._tiepoint_options.for_checkpointer.get("rescue"))

    def setup_environment(self) -> None:
        super().setup_environment()
        trainer = self.lightning_module.trainer
        has_run = any(isinstance(one, ModelCheckpoint) for one in trainer.callbacks)
        if self.rescues and trainer.state.fn == TrainerFn.FITTING and not has_run:
            warn('"rescue" takes no snapshots without a ModelCheckpoint, whose folder is the run')

    def find_last(self) -> str | None:
        """As Training.find_last."""
        return self._begin_training().find_last()

    def lightning_module_state_dict(self) -> Any:
        state_dict = Strategy.lightning_module_state_dict(self)
        self._handed_model, self._handed_states = Handed(state_dict), ()
        return state_dict

    def optimizer_state(self, optimizer: Any) -> Any:
        # To gather a ZeroRedundancyOptimizer's state is of use only to a hook.
        if hasattr(optimizer, "consolidate_state_dict") and not self._has("on_save_checkpoint"):
            state = {}
        else:
            state = Strategy.optimizer_state(self, optimizer)
        self._handed_states += (Handed(state),)
        return state

    def on_train_start(self) -> None:
        super().on_train_start()
        loaders.align(self.lightning_module.trainer)
        if self.lightning_module.trainer.checkpoint_callbacks:
            state = {"model": self._module(), "optimizer": self._own_optimizers()}
            check_save(state | self._tiepoint_options.for_save)
        # The Tuner's trials come first, and have no ModelCheckpoint.
        if not self._joined():
            self._end_training(None)
        self._begin_training().begin_snapshots(self._snapshot)

    def on_train_batch_start(self, *given: Any, **named: Any) -> None:
        super().on_train_batch_start(*given, **named)
        with requeue_deferred(self):
            self._begin_training().step()

    def on_exception(self, exception: BaseException) -> None:
        self._opened = None
        self._end_training(exception)
        super().on_exception(exception)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        self._refuse(storage_options)
        arguments, rest = self._to_save(checkpoint)
        has_state = checkpoint.get(OPTIMIZERS) is not None
        with requeue_deferred(self):
            info = folder.save(
                self,
                filepath,
                arguments,
                rest,
                self._tiepoint_options,
                modules={MODEL: self.lightning_module},
                has_state=has_state,
                joined=self._joined(),
            )
        self._has_diverged = bool(info.diverged)
        if self._training and has_state:
            self._training.note_save(filepath)

    def _snapshot(self, checkpointer: Checkpointer) -> None:
        module = self.lightning_module
        with requeue_deferred(self):
            checkpoint = module.trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
            arguments, rest = self._to_save(checkpoint)
            options = self._tiepoint_options
            folder.snapshot(checkpointer, arguments, rest, options, modules={MODEL: module})

    def _to_save(self, checkpoint: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The `arguments` and the `rest` of folder.save."""
        rest, module = dict(checkpoint), self._module()
        state_dict, states = rest.pop(MODEL, {}), rest.get(OPTIMIZERS)
        is_model_same, are_states_same = self._compare_with_handed(state_dict, states)
        arguments: dict[str, Any] = {"model": module}
        if not is_model_same:
            arguments["model"] = models.as_changed(module, state_dict, self.is_global_zero)
        outlines: dict[str, Any] = {MODEL: models.outline(state_dict)}
        if are_states_same:
            arguments["optimizer"] = self._own_optimizers()
            outlines[OPTIMIZERS] = optimizers.outlines(module, arguments["optimizer"])
            del rest[OPTIMIZERS]
        return arguments, rest | {folder.OUTLINES: outlines}

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> Any:
        self._opened, self._own_copies, self._weights_only = None, {}, weights_only
        if folder.is_stock(checkpoint_path):
            return super().load_checkpoint(checkpoint_path, weights_only=weights_only)
        if self.lightning_module.trainer.state.fn != TrainerFn.FITTING:
            return self._read(checkpoint_path, None)
        training = self._begin_training()
        path = training.resume_from(checkpoint_path)
        try:
            return self._read(path, training.snapshot)
        except Error as error:
            path = training.instead_of_lost(error)
        self.lightning_module.trainer._checkpoint_connector._ckpt_path = path
        return self._read(path, None)

    def _read(self, path: Any, snapshot: Info | None) -> dict[str, Any]:
        module, options = self.lightning_module, self._tiepoint_options
        opened = self._opened = Opened(path, options, self, self._joined(), snapshot)
        if module.trainer.state.fn == TrainerFn.FITTING:
            opened.require_state()
        rest = opened.rest({MODEL: module}, "cpu", self._weights_only)
        has_hook = self._has("on_load_checkpoint")
        # A second copy of sharded weights would take the accelerator's memory.
        self._is_module_filled = not has_hook and any(
            map(models.needs_template, module.parameters())
        )
        if self._is_module_filled:
            opened.load_module(module, strict=module.strict_loading)
        rest[MODEL] = (
            module.state_dict() if self._is_module_filled else opened.state_dict(MODEL, module)
        )
        differing = () if self._is_module_filled else opened.differing_names()
        self._own_copies = {
            key: one.clone()
            for key, one in rest[MODEL].items()
            if without_wrappers(key) in differing
        }
        # Release 2 kept no outlines, and left an empty dict for each optimizer.
        if opened.outline(OPTIMIZERS) if opened.outline(MODEL) else rest.get(OPTIMIZERS):
            rest[OPTIMIZERS] = optimizers.Unread.of(lambda: self._read_states(opened, alone=True))
        # A hook may look at them on one rank only, and then could not ask for that rank's own.
        # Nor could it go on if the snapshot were lost by then.
        is_shared = module.trainer.state.fn == TrainerFn.FITTING and self.world_size > 1
        if has_hook and (is_shared or snapshot) and opened.outline(OPTIMIZERS):
            rest[OPTIMIZERS] = self._read_states(opened)
        opened.confirm()
        return rest

    @property
    def lightning_restore_optimizer(self) -> bool:
        return self._opened is not None or bool(super().lightning_restore_optimizer)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if self._opened is None:
            super().load_model_state_dict(checkpoint, strict=strict)
        elif not self._is_module_filled:
            if any(map(models.needs_template, self.lightning_module.parameters())):
                models.sharded_as(self.lightning_module.state_dict(), checkpoint[MODEL])
            Strategy.load_model_state_dict(self, checkpoint, strict=strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if self._opened is None:
            super().load_optimizer_state_dict(checkpoint)
            return
        try:
            self._load_optimizers(self._opened, checkpoint[OPTIMIZERS])
        except Error as error:
            # All else has been restored from the snapshot by now, and is restored again.
            path = self._begin_training().instead_of_lost(error)
            connector = self.lightning_module.trainer._checkpoint_connector
            connector._restore_modules_and_callbacks(path, self._weights_only)
            connector.restore_training_state()

    def _load_optimizers(self, opened: Opened, states: Any) -> None:
        module, own, saved = self._module(), self._own_optimizers(), opened.outline(OPTIMIZERS)
        is_unread = isinstance(states, optimizers.Unread) and not states.is_read
        if self.reduce_boolean_decision(is_unread):
            if saved is None or optimizers.have_same_names(saved, optimizers.outlines(module, own)):
                opened.load_optimizers(module, own)
                return
            # The parameters have been renamed, so their positions count, as in Lightning.
            states = self._read_states(opened)
        Strategy.load_optimizer_state_dict(self, {OPTIMIZERS: states})
        for optimizer in own if self.world_size > 1 else ():
            optimizers.note_lent(optimizer)

    def configure_ddp(self) -> None:
        """DDP begins by giving each rank the first one's values, which would undo the load."""
        own, self._own_copies = self._own_copies, {}
        now = self.lightning_module.state_dict() if own else {}
        # What a hook has changed or left out may be random, and must be made equal.
        loaded = [key for key in own if key in now and now[key].cpu().equal(own[key])]
        super().configure_ddp()
        for key in loaded:
            now[key].copy_(own[key])

    def teardown(self) -> None:
        self._opened, self._own_copies = None, {}
        self._end_training(None)
        super().teardown()

    def _module(self) -> Model:
        is_wrapped = isinstance(self.model, torch.nn.parallel.DistributedDataParallel)
        return models.described(self.model if is_wrapped else self.lightning_module)

    def _own_optimizers(self) -> list[Any]:
        return [o.optimizer if isinstance(o, LightningOptimizer) else o for o in self.optimizers]

    def _has(self, hook: str) -> bool:
        module = self.lightning_module
        owners: list[tuple[Any, type]] = [(one, Callback) for one in module.trainer.callbacks]
        owners += [(module, CheckpointHooks), (self.precision_plugin, CheckpointHooks)]
        return any(is_overridden(hook, owner, parent) for owner, parent in owners)

    def _compare_with_handed(self, state_dict: Any, states: Any) -> tuple[bool, bool]:
        """Whether each is as it was on all ranks. A hook may act on the first rank alone."""
        model, handed = self._handed_model, self._handed_states
        self._handed_model, self._handed_states = None, ()
        is_model_same = model is not None and model.is_same(state_dict)
        are_states_same = (
            isinstance(states, list)
            and 0 < len(states) == len(handed)
            and all(one.is_same(state) for one, state in zip(handed, states, strict=True))
        )
        on_all = self.reduce_boolean_decision
        return on_all(is_model_same), on_all(are_states_same)

    def _read_states(self, opened: Opened, *, alone: bool = False) -> list[Any]:
        module, present = self.lightning_module, self._own_optimizers()
        outlines = opened.outline(OPTIMIZERS) or optimizers.outlines(
            module, present or _init_optimizers_and_lr_schedulers(module)[0]
        )
        return opened.optimizer_states(outlines, module, present, alone=alone)

    def _joined(self) -> Mapping[str, Checkpointer]:
        return self._training.checkpointers if self._training else {}

    def _begin_training(self) -> Training:
        self._training = self._training or Training(self, self._tiepoint_options)
        return self._training

    def _end_training(self, error: BaseException | None) -> None:
        training, self._training = self._training, None
        if training is not None:
            training.end(error)
