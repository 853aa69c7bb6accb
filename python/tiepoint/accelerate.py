"""An Accelerator's save_state and load_state, with one atomic checkpoint for any number of ranks.

The first model is the checkpoint's model, and the others are the parts "model_1", "model_2", ...
"""

from __future__ import annotations

import contextlib
import os
import tempfile
import urllib.parse
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import accelerate
from accelerate.data_loader import SeedableRandomSampler
from accelerate.utils import broadcast_object_list

from tiepoint import Checkpointer, Info, LayoutError, NotFoundError, PerRank, UsageError, _native
from tiepoint._adapters.accelerate.open_run import OpenRun
from tiepoint._adapters.torch import generators as torch_random, spanning
from tiepoint._adapters.torch.handed import Handed
from tiepoint._adapters.trainer import stock_folders
from tiepoint._adapters.trainer.numbered_run import NumberedRun
from tiepoint._core import arguments as _arguments, layout as _layout, versions as _versions
from tiepoint._core.model import Model, NamesOf, describe
from tiepoint._results import refuse_without_state
from tiepoint.integration import CheckpointPath, Options, background, files_in, warn

__all__ = ["load_state", "prepare", "save_state", "wait", "wait_copied"]

_versions.require(accelerate)

_PREFIX = "checkpoint_"
# Begins the name under which a hook's hidden file is attached.
_HIDDEN = "hidden-file-"
# What each counted kind of object is called, and where an Accelerator keeps them.
_KINDS = {
    "optimizers": "_optimizers",
    "schedulers": "_schedulers",
    "registered objects": "_custom_objects",
}


def save_state(
    accelerator: Any,
    output_dir: _arguments.Target | None = None,
    *,
    asynchronous: bool | None = None,
    overlap: bool = False,
    safe_serialization: bool = True,
    **options: Any,
) -> Path | str:
    """Saves all that `accelerator.save_state` does, and returns where. Every rank calls it.

    Args:
        output_dir: The checkpoint, as a folder or grpc://HOST:PORT/RUN/NAME. An earlier one is
            replaced. With automatic checkpoint naming it is not used.
        asynchronous: Return once the state is copied, as Checkpointer.save_async does. The
            checkpoint is there after `wait`.
        overlap: The same, but return at once, as that does with `overlap`.
        safe_serialization: Has no effect. The files are safetensors, and keep their ties.
        options: For the Checkpointer. With `rank=0, world_size=1`, one process saves alone. These
            are for its `save`: ties, aliases, may_differ, max_file_size and names.
    """
    given, asynchronous = Options(options), background(asynchronous, overlap)
    project, place = accelerator.project_configuration, _next_place(accelerator, output_dir, given)
    run = OpenRun.of(accelerator, place.run, given.for_checkpointer)
    with run.closed_on_error():
        checkpointer, numbered = run.checkpointer, None
        run.finish_save()
        with checkpointer.preparing():
            arguments = _save_arguments(accelerator, checkpointer) | given.for_save
            place.prepare_save()
            if not project.automatic_checkpoint_naming:
                arguments["overwrite"] = True
            else:
                numbered = NumberedRun(checkpointer, _PREFIX, stock_folders.is_accelerates)
                if _holds_only_users_files(place, checkpointer.world_size):
                    arguments |= {"overwrite": True, "replaces": []}

        def tidy_up() -> None:
            if checkpointer.rank != 0:
                return
            if numbered and project.total_limit is not None:
                numbered.prune(project.total_limit)
            if place.is_inside and place.is_local:
                _retire_stock_files(place.folder)
            place.finish_save()

        run.save(place.name, tidy_up, asynchronous=asynchronous, overlap=overlap, **arguments)
    project.iteration += 1
    if asynchronous:
        run.raise_failure(f"; the save of {place.name!r} has been started")
    else:
        run.close(f"; the save of {place.name!r} was committed")
    return Path(place.folder) if place.is_local else place.folder


def prepare(accelerator: Any, output_dir: _arguments.Target | None = None, **options: Any) -> None:
    """As Checkpointer.prepare, for an asynchronous `save_state` with these arguments."""
    given = Options(options)
    place = _next_place(accelerator, output_dir, given)
    run = OpenRun.of(accelerator, place.run, given.for_checkpointer)
    with run.closed_on_error():
        models = list(accelerator._models)
        owners = [_owner(optimizer, models) for optimizer in accelerator._optimizers]
        run.checkpointer.prepare(**_models(accelerator, models, owners, spanning.Holder))


def wait_copied(accelerator: Any) -> None:
    """Waits until an overlapped `save_state` has its copy, so that anything may be changed."""
    for run in OpenRun.find(accelerator):
        run.checkpointer.wait_copied()


def wait(accelerator: Any) -> None:
    """Waits until an asynchronous `save_state` is durable, and frees its memory.

    Every rank calls it. It raises that save's failure.
    """
    for run in OpenRun.find(accelerator):
        run.close()


def _next_place(
    accelerator: Any, output_dir: _arguments.Target | None, options: Options
) -> CheckpointPath:
    _check(accelerator)
    project = accelerator.project_configuration
    if project.automatic_checkpoint_naming:
        return CheckpointPath(_automatic_run(accelerator), f"{_PREFIX}{project.iteration}")
    if output_dir is None:
        raise UsageError("give output_dir, or turn automatic_checkpoint_naming on")
    place = CheckpointPath.of(os.path.expanduser(output_dir))
    # accelerate writes into a folder whatever that holds, so this must not be refused either.
    folder = Path(str(place))
    is_taken = place.is_foreign() and not folder.is_symlink() and any(folder.iterdir())
    world_size = options.for_checkpointer.get("world_size") or accelerator.num_processes
    return place.inside() if _first_ranks(is_taken, world_size) else place


def _retire_stock_files(folder: str) -> None:
    """accelerate itself would load its earlier optimizer beside the new weights."""
    for path in stock_folders.accelerates_state(Path(folder)):
        warn(_native.move_aside(str(path)))


def _save_arguments(accelerator: Any, checkpointer: Checkpointer) -> dict[str, Any]:
    models, files = _run_save_hooks(accelerator, checkpointer.world_size)
    owners = [_owner(optimizer, models) for optimizer in accelerator._optimizers]
    extra = _extra(accelerator, "error")
    extra["random"].value = torch_random.capture(accelerator.device)
    # As in accelerate, the main process speaks for these, and for a registered object.
    if checkpointer.rank != 0:
        extra = {key: one for key, one in extra.items() if key not in ("schedulers", "scaler")}
    for index, registered in enumerate(accelerator._custom_objects):
        state = registered.state_dict()
        if checkpointer.rank == 0 or _is_spread(state):
            extra["registered"][index] = state
    extra["summary"] = _counts(accelerator) | {"owners": owners}
    if checkpointer.rank == 0:
        extra["summary"]["step"] = accelerator.step
    extra["files"] = dict.fromkeys(files)
    models = [_with_replicas(accelerator, model) for model in models]
    arguments = _models(
        accelerator,
        models,
        owners,
        lambda names: spanning.Holder(_with_replicas(accelerator, names)),
    )
    if not models:
        # A hook may have written model.safetensors itself.
        arguments["model"] = Model({}, file_stem="no_model")
    return arguments | {"extra": extra, "files": files}


def _with_replicas(accelerator: Any, model: Any) -> Any:
    """An Accelerator keeps its models without the DDP that it has wrapped them in."""
    is_cut = getattr(accelerator.parallelism_config, "tp_enabled", False)
    is_wrapped = accelerator.distributed_type.name.startswith("MULTI_") and not is_cut
    if not is_wrapped or isinstance(model, Mapping):
        return model
    described = describe(model)
    ignored = getattr(model, "_ddp_params_and_buffers_to_ignore", ())
    described.replicas = described.replicas or described.tensors.keys() - set(ignored)
    return described


def load_state(
    accelerator: Any,
    input_dir: _arguments.Target | None = None,
    *,
    strict: bool = True,
    on_resize: Literal["error", "keep"] = "error",
    **options: Any,
) -> None:
    """Restores what `save_state` saved. A folder that accelerate wrote is left to accelerate.

    Args:
        input_dir: The checkpoint. With automatic naming, the run's `latest` by default, and the
            next save then takes a number above all that are there.
        strict: As for Checkpointer.load.
        on_resize: As for PerRank, for stateful data loaders on another number of ranks.
        options: For the Checkpointer.
    """
    _check(accelerator)
    saving_to = [_automatic_run(accelerator)] if accelerator.project_dir else []
    if input_dir is not None:
        place = CheckpointPath.to_load(os.path.expanduser(input_dir))
        saving_to = [place.run, place.inside().run]
    for run in OpenRun.find(accelerator, *saving_to):
        run.close()
    if input_dir is None:
        place = _continue_numbering(accelerator, options)
    else:
        place = CheckpointPath.to_load(os.path.expanduser(input_dir))
    if place.is_foreign() or place.is_outdated_by("random_states_0.pkl"):
        accelerator.load_state(place.folder, **({} if strict else {"strict": False}))
        return
    with Checkpointer(place.run, **options) as checkpointer:
        found = checkpointer.load(place.name, extra={})
        refuse_without_state(found.info)
        summary = found.extra.get("summary")
        if not isinstance(summary, dict) or "owners" not in summary:
            raise LayoutError(f"save_state did not save {str(place)!r}; use a Checkpointer's load")
        for kind, count in _counts(accelerator).items():
            if count != summary[kind] and (count or kind == "registered objects"):
                raise LayoutError(
                    f"{str(place)!r} holds {summary[kind]} {kind}, and the Accelerator has {count}"
                )
        models = _run_load_hooks(accelerator, checkpointer, place, found.info, found.extra["files"])
        owners = summary["owners"][: len(accelerator._optimizers)]
        # A model that a hook has taken over still names the parameters of its optimizers.
        models += map(NamesOf, accelerator._models[len(models) :])
        if any(owner is not None and owner >= len(models) for owner in owners):
            raise UsageError(f"{str(place)!r} holds an optimizer of a model that is not prepared")
        extra = _extra(accelerator, on_resize)
        if spanning.PART not in found.info.parts:
            # Release 2 saved the optimizers of no one model as plain objects.
            extra["optimizers"] = {
                index: accelerator._optimizers[index] for index, o in enumerate(owners) if o is None
            }
        extra["registered"] = dict(enumerate(accelerator._custom_objects))
        # As in accelerate, a data loader that has been added since starts afresh.
        saved = found.extra.get("shuffling", {})
        for key in ("shuffling", "loaders"):
            extra[key] = {index: one for index, one in extra[key].items() if index in saved}
        arguments = _models(accelerator, models, owners, NamesOf)
        if "optimizers" in extra:
            arguments["parts"].pop(spanning.PART, None)
        # An empty dict would receive all that was saved in its place.
        extra = {key: value for key, value in extra.items() if value != {}}
        checkpointer.load(found.info, extra=extra, strict=strict, cast=True, **arguments)
        if (random := extra["random"].saved.get(accelerator.process_index)) is not None:
            torch_random.restore(random, accelerator.device)
    accelerator.step = summary["step"]


def _check(accelerator: Any) -> None:
    if accelerator.distributed_type == accelerate.DistributedType.MEGATRON_LM:
        raise UsageError("accelerate's Megatron-LM engine is not supported; see tiepoint.megatron")


def _automatic_run(accelerator: Any) -> str:
    return _arguments.target(os.path.join(accelerator.project_dir, "checkpoints"))


def _continue_numbering(accelerator: Any, options: dict[str, Any]) -> CheckpointPath:
    """Returns the checkpoint to resume from, and gives the next save a number that is free."""
    project = accelerator.project_configuration
    if not project.automatic_checkpoint_naming:
        raise UsageError("give input_dir, or turn automatic_checkpoint_naming on")
    run = _automatic_run(accelerator)
    with Checkpointer(run, **options) as checkpointer:
        numbered = NumberedRun(checkpointer, _PREFIX, stock_folders.is_accelerates)
        if (name := numbered.to_resume()) is None:
            raise NotFoundError(f"there is no checkpoint in {run!r}")
        project.iteration = max(project.iteration, numbered.next_number())
    return CheckpointPath(run, name)


def _holds_only_users_files(place: CheckpointPath, world_size: int) -> bool:
    folder = Path(str(place))
    found = place.is_foreign() and not (folder.is_symlink() or stock_folders.is_accelerates(folder))
    return _first_ranks(found, world_size)


def _first_ranks(found: bool, world_size: int) -> bool:
    """What the first rank has found, since other hosts may not see the folder."""
    return bool(broadcast_object_list([found])[0] if world_size > 1 else found)


def _counts(accelerator: Any) -> dict[str, Any]:
    return {kind: len(getattr(accelerator, attribute)) for kind, attribute in _KINDS.items()}


def _has_hooked_models(accelerator: Any) -> bool:
    """accelerate saves and loads sharded models before its hooks run, and does not offer them."""
    kinds = accelerate.DistributedType
    return accelerator.distributed_type not in (kinds.FSDP, kinds.DEEPSPEED)


def _run_save_hooks(accelerator: Any, world_size: int) -> tuple[list[Any], dict[str, bytes]]:
    """The models or state_dicts that the hooks leave to be saved, and the files that they write."""
    models = list(accelerator._models)
    if not accelerator._save_model_state_pre_hook:
        return models, {}
    is_offered = _has_hooked_models(accelerator)
    offered = [model.state_dict() for model in models] if is_offered else []
    handed = list(map(Handed, offered))
    weights = list(offered)
    with tempfile.TemporaryDirectory() as folder:
        for hook in accelerator._save_model_state_pre_hook.values():
            hook(list(models), weights, folder)
        files = {_attached_as(p): one for p, one in files_in(folder, hidden=True).items()}
    if not is_offered:
        return models, files

    def origin(state: Any) -> int | None:
        """The model whose state_dict this is, unless a hook has changed it."""
        return next((index for index, one in enumerate(handed) if one.is_same(state)), None)

    # Hooks often act on the main process alone, since accelerate writes only there.
    origins = [origin(state) for state in weights]
    if world_size > 1:
        (origins,) = broadcast_object_list([origins])
    is_main = world_size == 1 or accelerator.is_main_process
    return [
        models[index] if index is not None else _unwrapped(weights[place]) if is_main else {}
        for place, index in enumerate(origins)
    ], files


def _attached_as(path: str) -> str:
    is_hidden = any(word.startswith(".") for word in path.split("/"))
    return _HIDDEN + urllib.parse.quote(path, safe="") if is_hidden else path


def _written_as(path: str) -> Path:
    if not path.startswith(_HIDDEN):
        return Path(path)
    written = Path(urllib.parse.unquote(path.removeprefix(_HIDDEN)))
    if written.is_absolute() or ".." in written.parts:
        raise LayoutError(f"the attached file {path!r} would lie outside the checkpoint")
    return written


def _unwrapped(state: Mapping[str, Any]) -> Mapping[str, Any]:
    if accelerate.PartialState().num_processes == 1:
        return state
    return {name.removeprefix("module."): value for name, value in state.items()}


def _run_load_hooks(
    accelerator: Any, checkpointer: Checkpointer, place: CheckpointPath, info: Info, files: Any
) -> list[Any]:
    """The models that the hooks leave to be loaded."""
    models = list(accelerator._models)
    if not accelerator._load_model_state_pre_hook:
        return models
    offered = models if _has_hooked_models(accelerator) else []
    with contextlib.ExitStack() as cleanup:
        folder = str(CheckpointPath(place.run, info.name))
        is_visible = place.is_local and os.path.isdir(folder)
        is_visible = is_visible and not any(path.startswith(_HIDDEN) for path in files)
        if not is_visible:
            folder = cleanup.enter_context(tempfile.TemporaryDirectory())
        for path in files:
            contents = checkpointer.read_file(info, path)  # This checks it too.
            if not is_visible:
                written = folder / _written_as(path)
                written.parent.mkdir(parents=True, exist_ok=True)
                written.write_bytes(contents)
        for hook in accelerator._load_model_state_pre_hook.values():
            hook(offered, folder)
    return models


def _owner(optimizer: Any, models: list[Any]) -> int | None:
    """The model that holds all of an optimizer's parameters, by whose names it is then saved."""
    groups = getattr(optimizer.optimizer, "param_groups", ())
    parameters = [parameter for group in groups for parameter in group["params"]]
    for index, model in enumerate(models):
        if isinstance(model, Mapping):
            continue
        # A DeepSpeed engine holds its optimizer, whose parameters are flat copies.
        if getattr(model, "optimizer", None) is optimizer.optimizer:
            return index
        if hasattr(model, "reshard"):
            model.state_dict()  # FSDP2 puts its sharded parameters back after an evaluation pass.
        if set(map(id, parameters)) <= set(map(id, model.parameters())):
            return index
    return None


def _models(
    accelerator: Any, models: list[Any], owners: list[int | None], naming: Callable[[Any], Any]
) -> dict[str, Any]:
    """The arguments `model`, `optimizer` and `parts`. `naming` makes what stands for all models
    beside the optimizers that belong to no one of them."""

    def optimizers_of(owner: int | None) -> list[Any]:
        return [
            one for one, its in zip(accelerator._optimizers, owners, strict=True) if its == owner
        ]

    parts = {
        f"model_{index}": (model, optimizers_of(index))
        for index, model in enumerate(models)
        if index in owners or not isinstance(model, NamesOf)
    }
    model, optimizers = parts.pop("model_0", (None, None))
    if None in owners:
        everything = spanning.joined(dict(enumerate(accelerator._models)))
        parts[spanning.PART] = naming(everything), optimizers_of(None)
    return {"model": model, "optimizer": optimizers, "parts": parts}


def _extra(accelerator: Any, on_resize: Literal["error", "keep"]) -> dict[str, Any]:
    loaders = dict(enumerate(accelerator._dataloaders))
    extra = {
        "schedulers": dict(enumerate(accelerator._schedulers)),
        "shuffling": {index: _Shuffling(loader) for index, loader in loaders.items()},
        "loaders": {
            index: PerRank(loader, on_resize=on_resize)
            for index, loader in loaders.items()
            if getattr(loader, "use_stateful_dataloader", False)
        },
        "registered": {},
        "random": PerRank(None, on_resize="keep"),
    }
    return extra if accelerator.scaler is None else extra | {"scaler": accelerator.scaler}


class _Shuffling:
    """What decides the order of a prepared data loader's next epoch."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        sampler = loader
        # accelerate wraps the batch sampler, which wraps the sampler.
        while sampler is not None and not isinstance(sampler, SeedableRandomSampler):
            batches = getattr(sampler, "batch_sampler", None)
            sampler = getattr(sampler, "sampler", None) if batches is None else batches
        self._sampler = sampler

    def state_dict(self) -> dict[str, Any]:
        if not accelerate.PartialState().is_main_process:
            return {}
        state = {"iteration": getattr(self._loader, "iteration", 0)}
        if self._sampler is not None:
            state |= {"seed": self._sampler.initial_seed, "epoch": self._sampler.epoch}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if hasattr(self._loader, "iteration") and "iteration" in state:
            self._loader.iteration = state["iteration"]
        if self._sampler is not None and "seed" in state:
            self._sampler.initial_seed, self._sampler.epoch = state["seed"], state["epoch"]


def _is_spread(state: Any) -> bool:
    """Whether the ranks hold different parts of this."""
    if _layout.is_tensor(state):
        return not _layout.is_whole(state)
    if isinstance(state, (dict, list, tuple)):
        return any(map(_is_spread, state.values() if isinstance(state, dict) else state))
    return isinstance(state, PerRank)
