"""Storage for torch.distributed.checkpoint, which then saves and loads Tiepoint's checkpoints.

    dcp.save(state, storage_writer=tiepoint.dcp.StorageWriter("run/step-100", model=model))
    dcp.load(state, storage_reader=tiepoint.dcp.StorageReader("run/latest"))

The planner stays in charge: each rank writes and reads exactly the items that it is dealt.
"""

from __future__ import annotations

import dataclasses
import io
import os
import pickle
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch.distributed.checkpoint import metadata as described, storage
from torch.distributed.checkpoint.planner import LoadItemType, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from tiepoint import AbortedError, Checkpointer, LayoutError, Reader, Shard, UsageError
from tiepoint._adapters.torch import tensors as torch_tensors
from tiepoint._adapters.transformers.peft_models import Adapted
from tiepoint._core import (
    arguments as _arguments,
    flat_state as _flat_state,
    layout as _layout,
    tree as _tree,
    versions as _versions,
)
from tiepoint._core.checkpoint_path import absolute
from tiepoint._core.model import Model, describe, joined, without_wrappers
from tiepoint._core.state import STATE_PART, Buffers, Purpose, StateBuilder
from tiepoint._launch import launchers as _launch
from tiepoint._load.restore import Restorer
from tiepoint._load.source import Source, Wanted
from tiepoint._save.encode import Encoder
from tiepoint.integration import CheckpointPath, Options

__all__ = ["StorageReader", "StorageWriter"]

_versions.require(torch)

# Marks a pair whose second item is what torch.save made of an object.
_PICKLED = "tiepoint.pickled"
# Other integrations get these from their library.
_OF_THIS_SAVE = ("step", "metrics", "files")


def _finished(result: Any) -> torch.futures.Future[Any]:
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    return future


class _Storage:
    _path: str

    @property
    def checkpoint_id(self) -> str:
        return self._path

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id:
            self._path = absolute(checkpoint_id)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        try:
            CheckpointPath.to_load(checkpoint_id)
        except UsageError:
            return False
        return True

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan


class StorageWriter(_Storage, storage.StorageWriter):
    """Commits what `dcp.save` or `dcp.async_save` is given as the checkpoint TARGET/NAME.

    Args:
        model: The module that the state is of. It gives the config that from_pretrained needs, and
            says which tied names need no copy. It is not saved, and not kept.
        model_key: Where the model is in the state, such as "app.model", or "" for the top. By
            default that is found by its usual names. All else becomes `extra`.
        allow_pickle: Store an object that is no plain value as the planner's pickle of it.
        options: For the Checkpointer. These are for its `save`: step, metrics, files, ties,
            aliases, may_differ, max_file_size and names.
    """

    def __init__(
        self,
        path: _arguments.Target,
        *,
        model: Any = None,
        model_key: str | None = None,
        overwrite: bool = True,
        allow_pickle: bool = False,
        **options: Any,
    ) -> None:
        self._path = absolute(path)
        self._model_key, self._allow_pickle = model_key, allow_pickle
        self._save = {key: options.pop(key) for key in _OF_THIS_SAVE if key in options}
        given = Options(options)
        self._save |= given.for_save | {"overwrite": overwrite}
        self._options = given.for_checkpointer
        self._rank: int | None = None
        # Only plain values are kept, as an asynchronous save may send this to another process.
        known = describe({} if model is None else model)
        if isinstance(known, Adapted):
            raise UsageError("PEFT renames what it stores; save a PEFT model with a Checkpointer")
        self._ties = [group for group in known.groups() if len(group) > 1]
        tie_of = {name: group for group in self._ties for name in group}
        class_ties = {t: s for t, s in known.class_ties.items() if t in known.tensors}
        untied = any(source not in tie_of.get(name, ()) for name, source in class_ties.items())
        self._rebuilt = {} if untied else class_ties
        self._files = known.attached_files(untied=untied)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._rank = kwargs.get("rank") if kwargs.get("use_collectives", True) else None

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        return [dataclasses.replace(plan, storage_data=len(plans)) for plan in plans]

    def write_data(self, plan: Any, planner: Any) -> torch.futures.Future[list[WriteResult]]:
        place = CheckpointPath.of(self._path)
        # Without collectives each rank plans alone, and the launcher says who the others are.
        ranks: dict[str, Any] = {}
        if self._rank is not None:
            ranks = {"rank": self._rank, "world_size": plan.storage_data}
            if plan.storage_data < _launch.detect().world_size:
                # Another process group may be saving to the same run.
                ranks["job_id"] = place.name
        with Checkpointer(place.run, **(ranks | self._options)) as checkpointer:
            with checkpointer.preparing():
                arguments = self._gather(plan, planner)
            place.prepare_save()
            checkpointer.save(place.name, **(self._save | arguments))
            if checkpointer.rank == 0:
                place.finish_save()
        return _finished([WriteResult(item.index, _size_of(item), None) for item in plan.items])

    def finish(self, metadata: Any, results: list[list[WriteResult]]) -> None:
        """The checkpoint was committed when `write_data` returned."""

    def _gather(self, plan: Any, planner: Any) -> dict[str, Any]:
        mapped = plan.planner_data if isinstance(plan.planner_data, dict) else {}
        leaves: dict[_tree.Path, Any] = {}
        for item in plan.items:
            path, data = mapped.get(item.index.fqn, (item.index.fqn,)), planner.resolve_data(item)
            if item.type == WriteItemType.BYTE_IO:
                leaves[path] = self._plain(item.index.fqn, data, planner)
            else:
                shard = Shard(data, item.tensor_data.size, item.tensor_data.chunk.offsets)
                leaves.setdefault(path, []).append(shard)
        # The planner has dealt some of this rank's tensors to others, and it alone knows of them.
        held = {
            mapped.get(name, (name,)): value
            for name, value in getattr(planner, "state_dict", {}).items()
            if isinstance(value, torch.Tensor)
        }
        tensors = [*held, *(path for path, value in leaves.items() if _layout.is_tensor(value))]
        prefix = _flat_state.model_path(tensors, self._model_key)
        state_dict, extra = _flat_state.split(leaves, prefix)
        views: dict[Hashable, list[str]] = {}
        for path, value in held.items():
            if path[:-1] == prefix and isinstance(path[-1], str):
                views.setdefault(_layout.view_identity(value), []).append(path[-1])
        names = {without_wrappers(str(path[-1])) for path in tensors if path[:-1] == prefix}
        groups = [*self._ties, *([*map(without_wrappers, group)] for group in views.values())]
        ties = [
            sorted(names.intersection(group), key=lambda n: (n in self._rebuilt, group.index(n)))
            for group in joined(groups)
        ]
        files = {**self._files, **(self._save.get("files") or {})}
        return {
            "model": Model(state_dict, copied=names - set(self._rebuilt)),
            "extra": extra,
            "ties": [*(self._save.get("ties") or []), *(tie for tie in ties if len(tie) > 1)],
            "files": {} if self._rank else files,
        }

    def _plain(self, name: str, data: io.BytesIO, planner: Any) -> Any:
        """The value that the planner has pickled."""
        held = getattr(planner, "state_dict", {})
        data.seek(0)
        try:
            # This process has just made the pickle. A planner of its own may hand over any bytes.
            value = torch.load(data, weights_only=False) if name in held else _PICKLED
        except (pickle.UnpicklingError, RuntimeError):
            value = _PICKLED
        if value is not _PICKLED and _is_storable(value):
            return value
        if not self._allow_pickle:
            raise LayoutError(
                f"{name!r} is a {type(held.get(name, data)).__name__} that cannot be stored "
                "without pickle; convert it to plain values, or pass allow_pickle=True"
            )
        return _PICKLED, data.getvalue()


def _size_of(item: Any) -> int:
    data = item.tensor_data
    return 0 if data is None else int(data.chunk.sizes.numel() * data.properties.dtype.itemsize)


def _is_storable(value: Any) -> bool:
    """Whether a load gives back the same, which it does not for an object with a state_dict()."""

    def has_object(item: Any) -> bool:
        if isinstance(item, (dict, list, tuple)):
            return any(map(has_object, item.values() if isinstance(item, dict) else item))
        return _tree.is_stateful(item)

    try:
        Encoder(StateBuilder(Purpose.SAVE, Buffers()), 0, lambda _: False).encode(value, ("value",))
    except LayoutError:
        return False
    return not has_object(value)


class StorageReader(_Storage, storage.StorageReader):
    """Gives `dcp.load` the checkpoint TARGET/NAME, where NAME may be `latest`.

    Args:
        model_key: Where the model is to appear in the state. By default that is where it was saved
            from, or "model" if DCP did not save it.
        allow_pickle: Let the planner unpickle stored objects, which runs their code.
        options: For tiepoint.open.
    """

    def __init__(
        self,
        path: _arguments.Target,
        *,
        model_key: str | None = None,
        allow_pickle: bool = False,
        **options: Any,
    ) -> None:
        self._path = absolute(path)
        self._model_key, self._allow_pickle, self._options = model_key, allow_pickle, options
        self._source: Source | None = None
        # For each flat name: its path, and its node or its part and stored name.
        self._values: dict[str, tuple[_tree.Path, _tree.Node]] = {}
        self._tensors: dict[str, tuple[str, str]] = {}

    def read_metadata(self) -> described.Metadata:
        place = CheckpointPath.to_load(self._path)
        if place.is_outdated_by(".metadata"):
            raise UsageError(f"DCP's own writer saved {place.folder!r} last; use its own reader")
        run = Reader(place.run, **self._options)
        source = self._source = Source(run.checkpoint(place.name), run.checkpoint)
        prefix = tuple(source.values.get(_flat_state.MODEL_KEY, ["model"]))
        if self._model_key is not None:
            prefix = tuple(self._model_key.split(".")) if self._model_key else ()
        own = (*_tree.RESERVED_KEYS, _flat_state.MODEL_KEY, _flat_state.WRAPPED_NAMES)
        leaves = dict(_leaves({k: v for k, v in source.values.items() if k not in own}, ()))
        stored = {(*prefix, name): ("", name) for name in source.tensors[""]}
        wrapped = source.values.get(_flat_state.WRAPPED_NAMES, {})
        stored |= {(*prefix, name): ("", bare) for bare, name in wrapped.items()}
        stored |= {p: (STATE_PART, n[1]) for p, n in leaves.items() if _tree.is_marked(n, "tensor")}
        paths = {".".join(map(str, path)): path for path in [*stored, *leaves]}
        self._tensors = {name: stored[path] for name, path in paths.items() if path in stored}
        self._values = {n: (path, leaves[path]) for n, path in paths.items() if path not in stored}
        items: dict[str, Any] = {name: described.BytesStorageMetadata() for name in self._values}
        for name, (part, stored_name) in self._tensors.items():
            tensor = source.tensors[part][stored_name]
            size = torch.Size(tensor.shape)
            properties = described.TensorProperties(torch_tensors.dtype_named(tensor.dtype))
            whole = described.ChunkStorageMetadata(torch.Size([0] * len(size)), size)
            items[name] = described.TensorStorageMetadata(properties, size, [whole])
        return described.Metadata(items, planner_data=paths)

    def set_up_storage_reader(
        self, metadata: Any, is_coordinator: bool, *_: Any, **__: Any
    ) -> None:
        pass

    def prepare_local_plan(self, plan: Any) -> Any:
        assert self._source is not None
        return dataclasses.replace(plan, storage_data=self._source.info.id)

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        if len({plan.storage_data for plan in plans}) > 1:
            raise AbortedError(f"{self._path!r} changed while the ranks opened it; load it again")
        return plans

    def read_data(self, plan: Any, planner: Any) -> torch.futures.Future[None]:
        source, self._source = self._source, None
        assert source is not None
        try:
            self._read(source, plan, planner)
        finally:
            source.close()
        return _finished(None)

    def _read(self, source: Source, plan: Any, planner: Any) -> None:
        # DCP converts to the destination's dtype without being asked.
        wanted = Wanted(source, cast=True)
        restorer = Restorer(source, wanted, rank=0)
        tensors, values = [], []
        for item in plan.items:
            name = item.storage_index.fqn
            if item.type == LoadItemType.BYTE_IO:
                path, node = self._values[name]
                if _is_pickled(node) and not self._allow_pickle:
                    raise LayoutError(
                        f"{name!r} is a pickle; pass allow_pickle=True if you trust it"
                    )
                values.append((item, _is_pickled(node), restorer.plan(node, None, path)))
                continue
            part, stored_name = self._tensors[name]
            local = planner.resolve_tensor(item).detach()
            shard = Shard(local, source.tensors[part][stored_name].shape, item.storage_offsets)
            wanted.add(part, stored_name, _layout.layout_of(shard, repr(name)), repr(name))
            tensors.append((item, local))
        state = StateBuilder(Purpose.LOAD, Buffers())
        wanted.hand_to(state)
        source.checkpoint.load(state.native, False, None, lambda *_: None)
        state.mark_written()
        for item, local in tensors:
            planner.commit_tensor(item, local)
        for item, is_pickled, finish in values:
            data = io.BytesIO(finish()[1] if is_pickled else b"")
            if not is_pickled:
                torch.save(finish(), data)
            data.seek(0)
            planner.load_bytes(item, data)


def _is_pickled(node: _tree.Node) -> bool:
    tag, bare = _tree.untagged(node)
    return tag == "tuple" and bare[:1] == [_PICKLED]


def _leaves(node: _tree.Node, path: _tree.Path) -> Iterator[tuple[_tree.Path, _tree.Node]]:
    """Flattens as DCP's planner does: dicts, and the lists that hold dicts or tensors."""
    tag, bare = _tree.untagged(node)
    if isinstance(bare, dict):
        for key, entry in bare.items():
            yield from _leaves(entry, (*path, key if tag == _tree.POSITIONS else str(key)))
    elif _is_opened(node):
        for index, item in enumerate(bare):
            yield from _leaves(item, (*path, index))
    elif not _tree.is_marked(bare, "per_rank"):
        yield path, node


def _is_opened(node: _tree.Node) -> bool:
    return isinstance(node, list) and any(
        isinstance(_tree.untagged(item)[1], dict)
        or _tree.is_marked(item, "tensor")
        or _is_opened(item)
        for item in node
    )
