"""The part of TrainerMixin that writes a plain model's folder, and pushes to the hub."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from accelerate.utils import broadcast_object_list

from tiepoint import Checkpointer, UsageError, _native
from tiepoint._adapters.trainer import contents, own_saving, subclasses
from tiepoint._adapters.trainer.diversion import diverted
from tiepoint._adapters.trainer.session import Part
from tiepoint._adapters.trainer.stock_folders import ARGUMENTS_FILE
from tiepoint._adapters.transformers import tensor_parallel
from tiepoint._core import arguments as _arguments, layout as _layout
from tiepoint._core.model import Model, describe
from tiepoint.integration import warn


def _without_private_files() -> contextlib.AbstractContextManager[None]:
    """Around an upload, for which the stock Trainer has its patterns built in."""

    def upload(stock: Any, *given: Any, ignore_patterns: Any = None, **named: Any) -> Any:
        patterns = [ignore_patterns] if isinstance(ignore_patterns, str) else ignore_patterns or []
        return stock(*given, ignore_patterns=[*patterns, f"{_native.PRIVATE_FOLDER}*"], **named)

    is_function = hasattr(transformers.trainer, "upload_folder")  # as in transformers 4
    holder = transformers.trainer if is_function else huggingface_hub.HfApi
    return diverted(holder, "upload_folder", upload)


class Exporting(Part):
    def push_to_hub(self, *given: Any, **named: Any) -> Any:
        with _without_private_files():
            return super().push_to_hub(*given, **named)

    def _push_from_checkpoint(self, *given: Any, **named: Any) -> Any:
        with _without_private_files():
            return super()._push_from_checkpoint(*given, **named)

    def save_model(self, output_dir: Any = None, _internal_call: bool = False) -> None:
        """Writes a folder for from_pretrained. All ranks must call it if the model is sharded."""
        if any(tensor_parallel.plain_shards(module) for module in self.model.modules()):
            super().save_model(output_dir, _internal_call)  # Only transformers can join those.
            return
        given = self.args.output_dir if output_dir is None else output_dir
        folder = Path(_arguments.target(given or "."))
        model = describe(contents.engine_or_model(self))
        is_sharded = not all(map(_layout.is_whole, model.tensors.values()))
        is_writer = self.is_world_process_zero() if is_sharded else self.args.should_save
        if folder.is_dir() and not _native.is_foreign_folder(folder):
            raise UsageError(f"{str(folder)!r} is a checkpoint; save the model to another folder")
        scratch = f"model-{0 if is_sharded else self.args.process_index}"
        is_own = subclasses.overrides(type(self).__mro__, "_save")
        is_own += subclasses.overrides(subclasses.after(Exporting, self), "save_model")
        # A subclass may write on any rank.
        is_owner = is_writer or bool(is_own and not is_sharded)
        with own_saving.scratch_folder(folder, scratch, is_owner=is_owner) as run:
            staged, own = run / "model", run / "own" / folder.name
            if is_own and is_owner:
                own.mkdir(parents=True)
            if is_own and self.__saves_its_own_way(super().save_model, own, is_sharded):
                staged = own
            elif not is_own and not is_sharded and self.__suits_save_pretrained(model):
                super().save_model(str(staged), _internal_call=True)
            elif is_sharded or is_writer:
                ranks: dict[str, Any] = {} if is_sharded else {"rank": 0, "world_size": 1}
                with Checkpointer(run, **ranks) as checkpointer:
                    files = contents.processor_files(self) if is_writer else {}
                    options = self._tiepoint.options.for_save
                    checkpointer.save(staged.name, model, files=files, **options)
                if is_writer:
                    torch.save(self.args, staged / ARGUMENTS_FILE)
                    own_saving.move_files(own, staged, lambda path: not (staged / path).exists())
            if is_owner:
                own_saving.move_neighbours(own, folder)
            if is_owner and not is_writer:
                own_saving.move_files(own, folder, lambda _: True)
            if is_writer:
                for message in _native.publish_over(folder, str(staged.relative_to(folder)), True):
                    warn(message)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def __saves_its_own_way(
        self, save: Callable[..., None], folder: Path, is_sharded: bool
    ) -> bool:
        """Runs a subclass's way to save the model, and returns whether that is complete. It is not
        where the stock code that it calls cannot write this model, which Tiepoint can."""
        is_refused = False

        def lenient(stock: Callable[..., None], *given: Any, **named: Any) -> None:
            nonlocal is_refused
            try:
                stock(*given, **named)
            except (RuntimeError, ValueError) as error:
                if not re.search("shared tensors|share memory", str(error)):
                    raise
                is_refused = True

        with contextlib.ExitStack() as diversions:
            if is_sharded:
                self.accelerator.wait_for_everyone()
            diversions.enter_context(diverted(transformers.Trainer, "_save", lenient))
            if self.deepspeed is not None:
                # In place of weights that it may not gather, it would write all of its own state.
                engine = type(self.deepspeed)
                diversions.enter_context(diverted(engine, "save_checkpoint", lambda *_, **__: None))
            save(str(folder), _internal_call=True)
        if not is_sharded:
            return not is_refused
        self.accelerator.wait_for_everyone()
        has_weights = any(folder.rglob("*.safetensors")) or any(folder.rglob("*model*.bin"))
        return bool(broadcast_object_list([has_weights])[0])

    def __suits_save_pretrained(self, model: Model) -> bool:
        """Whether the stock way keeps every value of this unsharded model. It is then preferred, as
        it knows quantized weights."""
        groups, ties = model.groups(), model.class_ties
        aliases = {name: group for group in groups for name in group if name in ties}
        return (
            model.is_pretrained()
            and self.args.device.type != "xla"
            and self._tiepoint.options.for_save.keys() <= {"may_differ"}
            and (bool(model.file_stem) or all(len(set(g) - set(aliases)) == 1 for g in groups))
            and all(source in aliases.get(name, ()) for name, source in ties.items())
        )
