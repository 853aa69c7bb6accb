"""What a Trainer's checkpoint holds. Saves, snapshots and resumes all ask here."""

from __future__ import annotations

import json
import os
import tempfile
from typing import Any

from torch.nn.parallel import DistributedDataParallel
from transformers.trainer_callback import ExportableState

from tiepoint import PerRank
from tiepoint._adapters.torch import generators as torch_random
from tiepoint._adapters.torch.modules import Modules
from tiepoint._adapters.trainer.stock_folders import STATE_FILE, STOCK_REFUSALS
from tiepoint._core.model import Model, describe
from tiepoint._save import attachments
from tiepoint.integration import files_in


def engine_or_model(trainer: Any) -> Any:
    if trainer.is_deepspeed_enabled and trainer.deepspeed:
        return trainer.deepspeed
    # DDP is what declares the ranks' parameters to be replicas.
    inner = getattr(trainer.model_wrapped, "_orig_mod", trainer.model_wrapped)
    is_replicated = isinstance(inner, DistributedDataParallel) and any(
        module is trainer.model for module in inner.modules()
    )
    return inner if is_replicated else trainer.model


def trained_model(trainer: Any) -> Model:
    """The model, and whatever else the optimizer trains."""
    model = describe(engine_or_model(trainer))
    if isinstance(model, Modules) and trainer.optimizer and not trainer.is_deepspeed_enabled:
        model.add_parameters_of(trainer.optimizer)
    return model


def stateful_objects(trainer: Any) -> dict[str, Any]:
    objects = {"scheduler": trainer.lr_scheduler, "scaler": trainer.accelerator.scaler}
    return {key: value for key, value in objects.items() if value is not None}


def state(trainer: Any) -> dict[str, Any]:
    """The arguments `model`, `optimizer` and `extra`."""
    model = trained_model(trainer)
    if trainer.args.save_only_model or trainer.optimizer is None:
        return {"model": model}
    random = {"random": PerRank(torch_random.capture(trainer.args.device))}
    # As in the stock Trainer, the first rank speaks for them.
    extra = (stateful_objects(trainer) if trainer.is_world_process_zero() else {}) | random
    return {"model": model, "optimizer": trainer.optimizer, "extra": extra}


def arguments(trainer: Any, of_processor: dict[str, bytes]) -> dict[str, Any]:
    """Those of a save or a snapshot. `of_processor` is what `processor_files` gave."""
    given, files = state(trainer), {}
    if trainer.is_world_process_zero():
        refusals = STOCK_REFUSALS if "optimizer" in given else {}
        files = _trainer_files(trainer) | trainer._position_file() | of_processor | refusals
    return given | {"files": files, "step": trainer.state.global_step, "metrics": _metrics(trainer)}


def processor_files(trainer: Any) -> dict[str, bytes]:
    processor = trainer.processing_class
    if processor is None:
        processor = getattr(trainer.data_collator, "tokenizer", None)
    return {} if processor is None else attachments.of_tokenizer(processor)


def _metrics(trainer: Any) -> dict[str, float]:
    best = trainer.args.metric_for_best_model
    return {
        key: value
        for entry in trainer.state.log_history[-8:]
        if entry.get("step") == trainer.state.global_step
        for key, value in entry.items()
        if key in ("loss", "eval_loss", best, f"eval_{best}") and isinstance(value, (int, float))
    }


def _trainer_files(trainer: Any) -> dict[str, bytes]:
    exported: dict[str, list[Any]] = {}
    for callback in [*trainer.callback_handler.callbacks, trainer.control]:
        if isinstance(callback, ExportableState):
            exported.setdefault(type(callback).__name__, []).append(callback.state())
    for name, states in exported.items():
        trainer.state.stateful_callbacks[name] = states[0] if len(states) == 1 else states
    with tempfile.TemporaryDirectory() as folder:
        trainer.state.save_to_json(os.path.join(folder, STATE_FILE))
        files = files_in(folder)
    text = json.dumps(trainer.args.to_dict(), indent=2, default=str)
    return files | {"training_args.json": text.encode()}
