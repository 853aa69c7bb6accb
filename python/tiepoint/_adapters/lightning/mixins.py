"""The methods of a Lightning strategy that save and load. CheckpointIO is no use for that, as only
the first rank calls it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from lightning.fabric.strategies.strategy import _validate_keys_for_strict_loading
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.trainer.states import TrainerFn

from tiepoint import Error, NotFoundError, UsageError
from tiepoint._adapters.lightning import folder
from tiepoint._adapters.lightning.training import Training
from tiepoint._core import tree as _tree
from tiepoint.integration import Options, check_save, warn

if TYPE_CHECKING:
    _Base = Any
else:
    _Base = object

# In what Fabric saves: for the key of each module its part, and of each optimizer its module's key.
_KEYS = "tiepoint.keys"


class _Options(_Base):  # type: ignore[misc]
    _has_diverged = False

    def __init__(
        self, *given: Any, checkpointer: Mapping[str, Any] | None = None, **named: Any
    ) -> None:
        super().__init__(*given, **named)
        self._tiepoint_options = Options(checkpointer or {})

    @staticmethod
    def _refuse(storage_options: Any) -> None:
        if storage_options is not None:
            raise UsageError("storage_options is not used; give the strategy checkpointer={...}")

    def remove_checkpoint(self, filepath: Any) -> None:
        if not self.is_global_zero:
            return
        if os.path.islink(filepath):
            os.unlink(filepath)
            return
        if folder.is_stock(filepath):
            super().remove_checkpoint(filepath)
            return
        try:
            with contextlib.suppress(NotFoundError):
                opened = folder.Opened(filepath, self._tiepoint_options)
                # Lightning takes its last save for a good one, and would remove the last that is.
                latest = opened.run.latest(with_state=True) if self._has_diverged else None
                if latest is None or latest.name != opened.name:
                    opened.run.prune_one(opened.name)
        except Error as error:
            warn(f"{str(filepath)!r} was not removed: {error}")


class ForTrainer(_Options):
    # The checkpoint that is being restored, unless that is one of Lightning's own.
    _opened: folder.Opened | None = None
    _training: Training | None = None

    def lightning_module_state_dict(self) -> Any:
        return self.lightning_module.state_dict()

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        """Nothing is gathered. The save takes the optimizers themselves."""
        return {}

    def on_train_start(self) -> None:
        super().on_train_start()
        if self.lightning_module.trainer.checkpoint_callbacks:
            state = {"model": self.lightning_module, "optimizer": self.optimizers}
            check_save(state | self._tiepoint_options.for_save)
        self._begin_training()

    def on_train_batch_start(self, *given: Any, **named: Any) -> None:
        super().on_train_batch_start(*given, **named)
        self._begin_training().step()

    def on_exception(self, exception: BaseException) -> None:
        self._end_training(exception)
        super().on_exception(exception)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        self._refuse(storage_options)
        rest = dict(checkpoint)
        models = {"model": folder.as_saved(self.lightning_module, rest.pop("state_dict"))}
        if rest.get("optimizer_states"):
            models["optimizer"] = self.optimizers
        joined = self._training.checkpointers if self._training else {}
        info = folder.save(self, filepath, models, rest, self._tiepoint_options, joined)
        self._has_diverged = bool(info.diverged)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> Any:
        self._opened = None
        if folder.is_stock(checkpoint_path):
            return super().load_checkpoint(checkpoint_path, weights_only=weights_only)
        if self.lightning_module.trainer.state.fn == TrainerFn.FITTING:
            checkpoint_path = self._begin_training().resume_from(checkpoint_path)
        self._opened = folder.Opened(checkpoint_path, self._tiepoint_options)
        rest = self._opened.rest(weights_only=weights_only)
        return rest | {"state_dict": self._opened.state_dict(self.lightning_module)}

    @property
    def lightning_restore_optimizer(self) -> bool:
        return self._opened is not None or bool(super().lightning_restore_optimizer)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if self._opened is None:
            super().load_model_state_dict(checkpoint, strict=strict)
        else:
            Strategy.load_model_state_dict(self, checkpoint, strict=strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if self._opened is None:
            super().load_optimizer_state_dict(checkpoint)
        elif checkpoint["optimizer_states"]:
            self._opened.load_optimizers(self.lightning_module, self.optimizers)

    def teardown(self) -> None:
        self._opened = None
        self._end_training(None)
        super().teardown()

    def _begin_training(self) -> Training:
        self._training = self._training or Training(self, self._tiepoint_options)
        return self._training

    def _end_training(self, error: BaseException | None) -> None:
        training, self._training = self._training, None
        if training is not None:
            training.end(error)


def _owner_of(optimizer: Any, modules: dict[str, torch.nn.Module]) -> str | None:
    wanted = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    return next((k for k, m in modules.items() if wanted <= set(map(id, m.parameters()))), None)


class ForFabric(_Options):
    def save_checkpoint(
        self,
        path: Any,
        state: dict[str, Any],
        storage_options: Any = None,
        filter: Mapping[str, Callable[[str, Any], bool]] | None = None,
    ) -> None:
        self._refuse(storage_options)
        filters = filter or {}
        modules = {key: one for key, one in state.items() if isinstance(one, torch.nn.Module)}
        parts = {key: key if number else "" for number, key in enumerate(modules)}
        owners = {
            key: owner
            for key, one in state.items()
            if isinstance(one, torch.optim.Optimizer) and (owner := _owner_of(one, modules))
            if key not in filters
        }
        models = {}
        for key, module in modules.items():
            model: Any = module
            if keeps := filters.get(key):
                inner = (
                    module.module
                    if isinstance(module, torch.nn.parallel.DistributedDataParallel)
                    else module
                )
                model = folder.as_saved(
                    module, {k: v for k, v in inner.state_dict().items() if keeps(k, v)}
                )
            models[parts[key]] = model, [state[k] for k, owner in owners.items() if owner == key]
        others = {key: one for key, one in state.items() if key not in parts and key not in owners}
        rest = self._convert_stateful_objects_in_state(others, filter=filters)
        model, optimizers = models.pop("", (None, []))
        arguments = {"model": model, "optimizer": optimizers, "parts": models}
        rest |= {_KEYS: [parts, owners]}
        folder.save(self, path, arguments, rest, self._tiepoint_options, {})

    def load_checkpoint(
        self, path: Any, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> Any:
        if folder.is_stock(path):
            return super().load_checkpoint(path, state, strict=strict, weights_only=weights_only)
        opened = folder.Opened(path, self._tiepoint_options)
        if isinstance(state, torch.nn.Module):
            opened.run.load(opened.name, state, strict=strict, cast=True)
            return {}
        if not isinstance(state or {}, dict):
            raise UsageError("an optimizer is loaded with its module; give both to fabric.load")
        state, rest = state or {}, opened.rest(weights_only=weights_only)
        parts, owners = rest.pop(_KEYS, ({"state_dict": ""}, {}))
        _validate_keys_for_strict_loading(state, [*rest, *parts, *owners], strict=strict)
        if alone := [key for key in owners if key in state and owners[key] not in state]:
            raise UsageError(f"the optimizer {alone[0]!r} is loaded with {owners[alone[0]]!r}")
        for key, part in parts.items():
            if key not in state:
                rest[key] = opened.state_dict(None, part)
                continue
            opened.run.load(opened.name, state[key], part=part, strict=strict, cast=True)
            if optimizers := [
                state[k] for k, owner in owners.items() if owner == key and k in state
            ]:
                opened.load_optimizers(state[key], optimizers, part)
        for key in [key for key in state if key in rest]:
            if _tree.is_stateful(state[key]):
                state[key].load_state_dict(rest.pop(key))
            else:
                state[key] = rest.pop(key)
        return rest
