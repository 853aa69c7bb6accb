"""Imports PyTorch's own formats: a torch.save file, a DCP folder, or a folder of .bin shards."""

from __future__ import annotations

import json
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tiepoint import _arguments, _flat_state, _layout, _pickles, _tree
from tiepoint._checkpointer import Checkpointer
from tiepoint._errors import CorruptionError, LayoutError, NotFoundError, UsageError, listing, warn
from tiepoint._layout import Described, Layout
from tiepoint._place import Place
from tiepoint._results import Info

_INDEX = "pytorch_model.bin.index.json"
_SINGLE = "pytorch_model.bin"
_ATTACHED_ENDINGS = (".jinja", ".json", ".md", ".model", ".py", ".spm", ".tiktoken", ".txt")
_LARGEST_ATTACHMENT = 64 << 20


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
    """
    path, place, loader = Path(source), Place.of(checkpoint), _pickles.Loader()
    files = _attachments(path) if path.is_dir() else {}
    if not path.is_dir():
        leaves = dict(_leaves(_dict_in(loader, path), ()))
    elif (path / _SINGLE).is_symlink() or any(path.glob("pytorch_model*.bin*")):
        leaves = {(name,): value for name, value in _read_shards(loader, path).items()}
    else:
        leaves = _read_dcp(loader, path)
    objects: list[str] = []
    leaves = {at: _without_objects(value, at, objects) for at, value in leaves.items()}
    if objects and not drop_objects:
        raise LayoutError(
            f"{str(path)!r} holds objects that only their own code could rebuild: "
            f"{listing(objects)}; pass drop_objects=True or --drop-objects to import the rest"
        )
    tensors = [at for at, value in leaves.items() if _layout.is_tensor(value)]
    model, extra = _flat_state.split(leaves, _flat_state.model_path(tensors, model_key))
    if not model:
        keys = list(dict.fromkeys(".".join(map(str, at[:-1])) for at in tensors))
        raise NotFoundError(
            f"found no model in {str(path)!r}; pass one of its dicts of tensors as model_key or "
            f"--model-key: {listing(keys) or 'it has none'}"
        )
    with Checkpointer(place.run, rank=0, world_size=1, **options) as ckpt, _Bar(loader.tensors):
        # Nothing says which aliases the model's class can rebuild.
        info = ckpt.save(
            place.name, model, extra=extra, files=files, aliases="copy", step=step,
            overwrite=overwrite, max_file_size=max_file_size,
        )  # fmt: skip
    if objects:
        warn(f"saved None in place of {listing(objects)}")
    return info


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
    if isinstance(value, _pickles.Opaque):
        found.append(f"{'.'.join(map(str, path))} ({value.name})")
        return None
    if isinstance(value, dict):
        return type(value)({k: _without_objects(v, (*path, k), found) for k, v in value.items()})
    if isinstance(value, (list, tuple, set, frozenset)):
        return type(value)(_without_objects(v, (*path, i), found) for i, v in enumerate(value))
    return value


def _attachments(folder: Path) -> dict[str, bytes]:
    files = {}
    for path in sorted(folder.iterdir()):
        is_ours = path.name.startswith(".") or path.name.endswith((".index.json", "tiepoint.json"))
        if path.suffix in _ATTACHED_ENDINGS and not is_ours and not path.is_dir():
            with _pickles.opened(path) as file:
                if len(contents := file.read(_LARGEST_ATTACHMENT + 1)) <= _LARGEST_ATTACHMENT:
                    files[path.name] = contents
    return files


def _read_shards(loader: _pickles.Loader, folder: Path) -> dict[str, Any]:
    if (folder / _SINGLE).is_symlink() or (folder / _SINGLE).exists():
        return _dict_in(loader, folder / _SINGLE)
    with _pickles.opened(folder / _INDEX) as file:
        shard_of = {
            name: shard.replace("\\", "/").rpartition("/")[2]
            for name, shard in json.loads(file.read())["weight_map"].items()
        }
    if missing := sorted({shard for shard in shard_of.values() if not (folder / shard).exists()}):
        raise NotFoundError(
            f"a shard is missing: {str(folder / _INDEX)!r} lists {listing(missing)}"
        )
    tensors = {
        name: value
        for shard in dict.fromkeys(shard_of.values())
        for name, value in _dict_in(loader, folder / shard).items()
        if shard_of.get(name, shard) == shard
    }
    if absent := [name for name in shard_of if name not in tensors]:
        raise CorruptionError(f"{str(folder / _INDEX)!r} lists {listing(absent)}, which are absent")
    return tensors


def _read_dcp(loader: _pickles.Loader, folder: Path) -> dict[_tree.Path, Any]:
    # A save without collectives leaves one for each rank.
    indexes = [folder / ".metadata"]
    if not indexes[0].exists() and not (indexes := sorted(folder.glob("__*.metadata"))):
        if any(folder.glob("*.distcp")):
            raise NotFoundError(f"{str(folder)!r} has no .metadata, so its save did not finish")
        raise UsageError(
            f"{str(folder)!r} has no .metadata and no {_SINGLE}; see `tiepoint import`"
        )
    leaves: dict[_tree.Path, Any] = {}
    for index in indexes:
        with _pickles.opened(index) as file:
            _add_dcp_items(loader, folder, _pickles.records(file).state, leaves)
    return leaves


def _add_dcp_items(
    loader: _pickles.Loader, folder: Path, metadata: dict[str, Any], leaves: dict[_tree.Path, Any]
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
    """Shows on a terminal's stderr how much of the tensors has been read."""

    _WIPE = "\r\033[K"

    def __init__(self, tensors: list[_pickles.FileTensor]) -> None:
        self._done, self._total = 0, sum(tensor.size for tensor in tensors)
        self._shown, self._lock = "", threading.Lock()
        if sys.stderr is not None and sys.stderr.isatty():
            for tensor in tensors:
                tensor.on_read = self._advance

    def _advance(self, count: int) -> None:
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
