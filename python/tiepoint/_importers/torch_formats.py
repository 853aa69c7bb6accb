"""Imports PyTorch's own formats: a torch.save file, a DCP folder, or a folder of .bin shards."""

from __future__ import annotations

import collections
import json
import os
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tiepoint import _native
from tiepoint._core import (
    arguments as _arguments,
    dtypes as _dtypes,
    flat_state as _flat_state,
    layout as _layout,
    module_notes,
    tree as _tree,
)
from tiepoint._core.checkpoint_path import CheckpointPath
from tiepoint._core.layout import Described, Layout
from tiepoint._core.model import Model
from tiepoint._errors import CorruptionError, LayoutError, NotFoundError, UsageError, listing, warn
from tiepoint._importers import pickles as _pickles
from tiepoint._importers.destination import importing_into
from tiepoint._importers.records import Opaque
from tiepoint._results import Info

_INDEX = "pytorch_model.bin.index.json"
# The key of a leaf that stands for what a state_dict says of its modules.
_VERSIONS: Any = object()
_SINGLE = "pytorch_model.bin"
_Leaves = dict[_tree.Path, Any]


def is_torch_format(source: Path) -> bool:
    """Whether the `tiepoint` program leaves this to Python."""
    if source.is_dir():
        if any(source.glob("model*.safetensors*")):
            return False
        return (
            any(source.glob("*.metadata"))
            or any(source.glob("*.distcp"))
            or any(source.glob("pytorch_model*.bin*"))
        )
    if source.name.endswith(".bin.index.json"):
        return True
    return (
        source.is_file()
        and source.suffix not in (".safetensors", ".json")
        and not _is_safetensors(source)
    )


def _is_safetensors(path: Path) -> bool:
    with _pickles.opened(path) as file:
        return file.read(9)[4:] == b"\0\0\0\0{"


def import_torch(
    source: _arguments.Target,
    checkpoint: _arguments.Target,
    *,
    model_key: str | None = None,
    drop_objects: bool = False,
    step: int | None = None,
    overwrite: bool = False,
    max_file_size: int | None = None,
    **options: Any,
) -> Info:
    """Makes a checkpoint of what PyTorch saved, in one process, and runs none of its pickles' code.

    Args:
        source: A torch.save file, a torch.distributed.checkpoint folder, or a Hugging Face folder
            with pytorch_model.bin or its shards.
        checkpoint: TARGET/NAME.
        model_key: Where the model is in the saved dict, such as "app.model", or "" for the top.
            All else becomes `extra`.
        drop_objects: Leave out, with a warning, objects that only their own code could rebuild.
        options: For the Checkpointer. The other arguments are as for its `save`.

    A folder's other files are attached as `tiepoint import` attaches them. Each one that is left
    out gives a CheckpointWarning.
    """
    saving = {"step": step, "overwrite": overwrite, "max_file_size": max_file_size}
    info, remarks = run(Path(source), checkpoint, model_key, drop_objects, saving, options)
    for remark in remarks:
        # Python shows the same text only once, and a loop may import many folders.
        warn(f"{remark} (importing {os.fspath(source)!r})")
    return info


def run(
    path: Path,
    checkpoint: _arguments.Target,
    model_key: str | None,
    drop_objects: bool,
    saving: dict[str, Any],
    options: dict[str, Any],
    check: Callable[[], None] = lambda: None,
) -> tuple[Info, list[str]]:
    """Imports, and returns remarks on what was left out. `check` may raise to stop the save."""
    place, loader = CheckpointPath.as_named(checkpoint), _pickles.Loader()
    leaves, read = _read_weights(loader, path)
    files, parts, remarks = {}, {}, []
    if path.is_dir():
        beside = _native.ModelFolder.open_beside(os.fsencode(path), list(map(os.fsencode, read)))
        files, parts, remarks = beside.read_attachments(), _parts(loader, beside), beside.left_out
    objects: list[str] = []
    versions = {at[:-1]: leaves.pop(at) for at in list(leaves) if at[-1] is _VERSIONS}
    leaves = {at: _without_objects(value, at, objects) for at, value in leaves.items()}
    if objects and not drop_objects:
        raise LayoutError(
            f"{str(path)!r} holds objects that only their own code could rebuild: "
            f"{listing(objects)}; pass drop_objects=True or --drop-objects to import the rest"
        )
    tensors = [at for at, value in leaves.items() if _layout.is_tensor(value)]
    model_path = _flat_state.model_path(tensors, model_key)
    model, extra = _flat_state.split(leaves, model_path)
    if model_path in versions:
        model = collections.OrderedDict(model)
        vars(model)["_metadata"] = versions[model_path]
    if not tensors:
        raise NotFoundError(f"{str(path)!r} holds no tensors, so there is nothing to import")
    if not model:
        keys = list(dict.fromkeys(".".join(map(str, at[:-1])) for at in tensors))
        raise NotFoundError(
            f"found no model in {str(path)!r}; pass one of its dicts of tensors as model_key or "
            f"--model-key: {listing(keys)}"
        )
    sources = [path, *(path / name for name in (*read, *files) if path.is_dir())]
    with importing_into(place.run, sources, options) as ckpt, _Bar(loader.tensors, check):
        # Nothing says which aliases the model's class can rebuild.
        info = ckpt.save(
            place.name, model, parts=parts, extra=extra, files=files, aliases="copy", **saving
        )
    return info, [*remarks, *([f"saved None in place of {listing(objects)}"] if objects else [])]


def _read_weights(loader: _pickles.Loader, path: Path) -> tuple[_Leaves, set[str]]:
    """With the names of the files in a folder that they came from."""
    if path.name.endswith(".bin.index.json"):
        return _read_shards(loader, path)
    if not path.is_dir():
        return dict(_leaves(_dict_in(loader, path), ())), set()
    if os.path.lexists(path / _SINGLE):
        saved = _dict_in(loader, path / _SINGLE)
        return {(name,): value for name, value in saved.items()}, {_SINGLE}
    if any(path.glob("pytorch_model*.bin*")):
        return _read_shards(loader, path / _INDEX)
    return _read_dcp(loader, path)


def _parts(loader: _pickles.Loader, folder: _native.ModelFolder) -> dict[str, Model]:
    """The models that subfolders hold as safetensors."""
    parts = {part: Model({}, file_stem=stem) for part, stem in folder.stems.items()}
    for part, metadata in folder.metadata.items():
        parts[part].metadata = metadata
    kept: dict[tuple[str, str], Described] = {}
    for part, name, stored, lengths, kept_name, file, offset in folder.tensors():
        if (dtype := _dtypes.FROM_STORED_NAME.get(stored)) is None:
            raise LayoutError(f"{name!r} in {os.fsdecode(file)!r} is {stored}, which PyTorch lacks")
        shape = _dtypes.in_pairs(tuple(lengths)) if dtype == _dtypes.PACKED_PAIRS else lengths
        if (part, kept_name) not in kept:
            path = Path(os.fsdecode(file))
            kept[part, kept_name] = loader.packed(path, offset, dtype, tuple(shape))
        parts[part].add(name, kept[part, kept_name])
    return parts


def _dict_in(loader: _pickles.Loader, path: Path) -> dict[Any, Any]:
    saved = loader.load(path)
    if not isinstance(saved, dict):
        kind = (
            "tensor" if _layout.is_tensor(saved) else getattr(saved, "name", type(saved).__name__)
        )
        raise LayoutError(f"{str(path)!r} holds a {kind!r}, not a dict; save its state_dict()")
    return saved


def _leaves(saved: dict[Any, Any], path: _tree.Path) -> Iterator[tuple[_tree.Path, Any]]:
    """Looks into the dicts that could be, or could hold, a model."""
    versions = getattr(saved, "_metadata", None)
    if isinstance(versions, dict) and all(
        type(name) is str and type(fields) is dict and module_notes.is_storable(fields)
        for name, fields in versions.items()
    ):
        yield (*path, _VERSIONS), versions
    for key, value in saved.items():
        is_state = isinstance(value, dict) and all(isinstance(name, str) for name in value)
        if is_state and _holds_tensor(value):
            yield from _leaves(value, (*path, key))
        else:
            yield (*path, key), value


def _holds_tensor(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_holds_tensor, value.values()))
    return isinstance(value, Described)


def _without_objects(value: Any, path: _tree.Path, found: list[str]) -> Any:
    if isinstance(value, Opaque):
        found.append(f"{'.'.join(map(str, path))} ({value.name})")
        return None
    if isinstance(value, dict):
        return type(value)({k: _without_objects(v, (*path, k), found) for k, v in value.items()})
    if isinstance(value, (list, tuple, set, frozenset)):
        return type(value)(_without_objects(v, (*path, i), found) for i, v in enumerate(value))
    return value


def _read_shards(loader: _pickles.Loader, index: Path) -> tuple[_Leaves, set[str]]:
    folder = index.parent
    with _pickles.opened(index) as file:
        try:
            contents = json.loads(file.read())
        except json.JSONDecodeError as error:
            raise CorruptionError(f"{str(index)!r} is not valid JSON: {error}") from None
        shard_of = {
            name: shard.replace("\\", "/").rpartition("/")[2]
            for name, shard in contents["weight_map"].items()
        }
    if not shard_of:
        raise CorruptionError(
            f"{str(index)!r} has an empty weight_map, so there are no tensors to import"
        )
    if missing := sorted({shard for shard in shard_of.values() if not (folder / shard).exists()}):
        raise NotFoundError(f"a shard is missing: {str(index)!r} lists {listing(missing)}")
    tensors = {
        name: value
        for shard in dict.fromkeys(shard_of.values())
        for name, value in _dict_in(loader, folder / shard).items()
        if shard_of.get(name, shard) == shard
    }
    if absent := [name for name in shard_of if name not in tensors]:
        raise CorruptionError(f"{str(index)!r} lists {listing(absent)}, which are absent")
    return {(name,): value for name, value in tensors.items()}, {index.name, *shard_of.values()}


def _read_dcp(loader: _pickles.Loader, folder: Path) -> tuple[_Leaves, set[str]]:
    # A save without collectives leaves one for each rank.
    indexes = [folder / ".metadata"]
    if not indexes[0].exists() and not (indexes := sorted(folder.glob("__*.metadata"))):
        if any(folder.glob("*.distcp")):
            raise NotFoundError(f"{str(folder)!r} has no .metadata, so its save did not finish")
        raise UsageError(
            f"{str(folder)!r} has no .metadata and no {_SINGLE}; see `tiepoint import`"
        )
    leaves: _Leaves = {}
    read = {index.name for index in indexes}
    for index in indexes:
        with _pickles.opened(index) as file:
            _add_dcp_items(loader, folder, _pickles.records(file).state, leaves, read)
    # A rank that had nothing to write leaves an empty file.
    empty = (path for path in folder.glob("*.distcp") if path.is_file() and not path.stat().st_size)
    return leaves, read | {path.name for path in empty}


def _add_dcp_items(
    loader: _pickles.Loader, folder: Path, metadata: dict[str, Any], leaves: _Leaves, read: set[str]
) -> None:
    paths = {name: (name,) for name in metadata["state_dict_metadata"]}
    paths |= metadata.get("planner_data") or {}
    for name, described in metadata["state_dict_metadata"].items():
        if described.name.endswith(".TensorStorageMetadata"):
            dtype = described.state["properties"].state[0].name.removeprefix("torch.")
            shape = tuple(described.state["size"].arguments[0])
            leaves.setdefault(paths[name], Described(Layout(dtype, shape, [])))
    for item, stored in metadata["storage_data"].items():
        name, where = item.state["fqn"], stored.state
        if where.get("transform_descriptors"):
            raise LayoutError(f"{name!r} is stored through {where['transform_descriptors']}")
        path = folder / Path(where["relative_path"].replace("\\", "/")).name
        if not path.exists():
            raise NotFoundError(f"a shard is missing: {str(path)!r} should hold {name!r}")
        read.add(path.name)
        value = loader.load(path, where["offset"], where["length"])
        if not metadata["state_dict_metadata"][name].name.endswith(".TensorStorageMetadata"):
            leaves.setdefault(paths[name], value)
            continue
        whole = leaves[paths[name]].layout
        if not isinstance(value, Described) or value.layout.dtype != whole.dtype:
            raise LayoutError(f"{name!r} in {str(path)!r} is not a plain tensor of {whole.dtype}")
        offset = tuple(item.state["offset"].arguments[0])
        whole.pieces.append(value.layout.pieces[0]._replace(offset=offset))


class _Bar:
    """Shows on a terminal's stderr how much of the tensors has been read, and calls `check`."""

    _WIPE = "\r\033[K"

    def __init__(self, tensors: list[_pickles.FileTensor], check: Callable[[], None]) -> None:
        self._done, self._total = 0, sum(tensor.size for tensor in tensors)
        self._shown, self._lock = "", threading.Lock()
        self._check, self._is_on_terminal = check, sys.stderr is not None and sys.stderr.isatty()
        for tensor in tensors:
            tensor.on_read = self._advance

    def _advance(self, count: int) -> None:
        self._check()
        if not self._is_on_terminal:
            return
        with self._lock:
            self._done = min(self._done + count, self._total)
            bar = "#" * (30 * self._done // self._total)
            line = f"[{bar:30}] {self._done / 1e9:.2f} GB of {self._total / 1e9:.2f} GB"
            if line != self._shown:
                self._shown = line
                print(self._WIPE + line, end="", file=sys.stderr, flush=True)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        if self._shown:
            print(self._WIPE, end="", file=sys.stderr, flush=True)
