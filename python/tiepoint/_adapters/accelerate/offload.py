"""Loading with a device_map: accelerate places the model, and reads offloaded weights from files.

The files are copies in accelerate's own format, so the checkpoint may be pruned afterwards.
"""

from __future__ import annotations

import contextlib
import json
import operator
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import accelerate
import torch
from accelerate.hooks import remove_hook_from_module
from accelerate.utils import check_device_map

from tiepoint import _native
from tiepoint._adapters.torch import tensors as torch_tensors
from tiepoint._adapters.torch.modules import Modules
from tiepoint._core import arguments as _arguments, dtypes as _dtypes
from tiepoint._core.arguments import Target
from tiepoint._core.layout import Layout, Piece
from tiepoint._core.memory import IndirectMemory
from tiepoint._core.model import Model
from tiepoint._errors import LayoutError, StorageError, UsageError, warn


@contextlib.contextmanager
def _storage_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot write to the offload folder: {error}") from error


def _write(path: Path, offset: int, data: Any) -> None:
    with _storage_errors():
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(offset)
            file.write(data)


def _is_index(path: Path) -> bool:
    """Whether an earlier offload wrote it. A weight's name speaks for itself, and this does not."""
    try:
        return all({"dtype", "shape"} <= e.keys() for e in json.loads(path.read_bytes()).values())
    except (ValueError, AttributeError):
        return False


class _WeightFile(IndirectMemory):
    def __init__(self, path: Path, dtype: torch.dtype, stored_dtype: str, label: str) -> None:
        super().__init__(stored_dtype, label)
        self._path = path
        self._file_dtype = dtype

    def copy_out(self, begin: int, end: int, buffer: memoryview) -> None:
        raise LayoutError("an offloaded weight cannot be saved")

    def copy_in(self, begin: int, end: int, buffer: memoryview) -> None:
        values = torch.frombuffer(buffer, dtype=torch_tensors.dtype_named(self.dtype))
        data = values.to(self._file_dtype).view(torch.uint8).numpy()
        _write(self._path, begin * self._file_dtype.itemsize, data)


class Dispatch:
    """Until `finish`, the model and the files that it may be using are left as they are."""

    def __init__(self, model: Model, device_map: Any, folder: Target | None) -> None:
        module = model.only_module() if isinstance(model, Modules) else None
        if module is None or any(map(torch_tensors.is_sharded, model.tensors.values())):
            raise UsageError("device_map needs one module that is neither wrapped nor sharded")
        self._model = model
        self._module = module
        self._device_map = _resolved(device_map, module)
        self._disk_names = {
            name
            for name, value in model.tensors.items()
            if isinstance(value, torch.nn.Parameter) and self._place_of(name) == "disk"
        }
        if "disk" in self._device_map.values() and folder is None:
            raise UsageError("the device_map puts weights on 'disk'; pass offload_folder=")
        self._folder = None if folder is None else Path(_arguments.target(folder or "."))
        self._staging = f"{_native.PRIVATE_FOLDER}-offload-{uuid.uuid4().hex}"
        self._index: dict[str, dict[str, Any]] = {}

    def _place_of(self, name: str) -> Any:
        while name and name not in self._device_map:
            name = name.rpartition(".")[0]
        return self._device_map[name]

    def is_on_disk(self, name: str) -> bool:
        return name in self._disk_names

    def device_of(self, name: str) -> torch.device:
        place = self._place_of(name)
        return torch.device("cpu" if place == "disk" else place)

    def _partial(self, file_name: str) -> Path:
        assert self._folder is not None
        return self._folder / self._staging / file_name

    def offloaded(self, name: str, stored_dtype: str, label: str) -> Layout:
        """The file that the parameter `name` is loaded into."""
        parameter = self._model.tensors[name]
        dtype, shape, _ = torch_tensors.layout_of(parameter, label)
        if "/" in name or parameter.numel() == 0 or dtype == _dtypes.PACKED_PAIRS:
            raise LayoutError(f"accelerate cannot offload {label}; map it to a device")
        self._index[name] = {"dtype": dtype, "shape": list(shape)}
        file = _WeightFile(self._partial(name + ".dat"), parameter.dtype, stored_dtype, label)
        return Layout(dtype, shape, [Piece(file, (0,) * len(shape), shape)])

    def finish(self) -> None:
        warnings = [] if self._folder is None else self._publish_files(self._folder)
        self._remove_hooks()
        with self._unloaded_tensors_hidden():
            accelerate.dispatch_model(
                self._module,
                self._device_map,
                offload_dir=self._folder,
                skip_keys=getattr(self._module, "_skip_keys_device_placement", None),
            )
        self._model.tensors.update(
            (name, value)
            for name, value in self._module.state_dict(keep_vars=True).items()
            if name in self._model.tensors
        )
        for message in warnings:
            warn(message)

    def _remove_hooks(self) -> None:
        """Those of an earlier dispatch put back what they have offloaded, even over new values."""
        offloaded = self._offloaded_ids()
        for module in self._module.modules():
            outer = getattr(module, "_hf_hook", None)
            for hook in getattr(outer, "hooks", [outer]):
                to_restore = getattr(hook, "original_devices", {})
                for name in list(to_restore):
                    tensor = operator.attrgetter(name)(module)
                    if id(tensor) in offloaded or not tensor.is_meta:
                        del to_restore[name]
        remove_hook_from_module(self._module, recurse=True)

    def _offloaded_ids(self) -> set[int]:
        return {id(self._module.get_parameter(name)) for name in self._index}

    def _publish_files(self, folder: Path) -> list[str]:
        """Returns a warning for each thing of somebody else's that had to be renamed."""
        for name in self._disk_names - self._index.keys():
            # The checkpoint lacks it, as it does a new head, and it keeps its present value.
            if not (value := self._model.tensors[name]).is_meta:
                self.offloaded(name, torch_tensors.dtype_name(value.dtype), repr(name))
                _write(self._partial(name + ".dat"), 0, torch_tensors.to_bytes(value))
        _write(self._partial("index.json"), 0, json.dumps(self._index, indent=2).encode())
        with _storage_errors():
            index = folder / "index.json"
            warnings = (
                [_native.move_aside(index)] if index.exists() and not _is_index(index) else []
            )
        return warnings + _native.publish_over(folder, self._staging, False)

    @contextlib.contextmanager
    def _unloaded_tensors_hidden(self) -> Iterator[None]:
        """accelerate refuses to place a tensor without a value. The load reports those itself."""
        offloaded = self._offloaded_ids()
        hidden = [
            (holder, name, tensor)
            for module in self._module.modules()
            for holder in (module._parameters, module._buffers)
            for name, tensor in holder.items()
            if tensor is not None and tensor.is_meta and id(tensor) not in offloaded
        ]
        for holder, name, _ in hidden:
            holder[name] = None
        try:
            yield
        finally:
            for holder, name, tensor in hidden:
                holder[name] = tensor  # type: ignore[assignment]

    def discard(self) -> None:
        """Removes the staging folder, with whatever a failed load has written."""
        if self._folder is not None:
            shutil.rmtree(self._folder / self._staging, ignore_errors=True)


def _resolved(device_map: Any, module: torch.nn.Module) -> dict[str, Any]:
    if device_map == "auto":
        unsplit = list(getattr(module, "_no_split_modules", None) or ())
        return dict(accelerate.infer_auto_device_map(module, no_split_module_classes=unsplit))
    places = dict(device_map) if isinstance(device_map, Mapping) else {"": device_map}
    try:
        check_device_map(module, places)
        for place in places.values():
            if place != "disk":
                torch.empty(0, device=place)
    except (ValueError, TypeError, RuntimeError, AssertionError) as error:
        raise UsageError(f"the device_map {device_map!r} does not fit: {error}") from error
    return _without_nesting(places, module)


def _without_nesting(places: dict[str, Any], root: torch.nn.Module) -> dict[str, Any]:
    """accelerate would move all that is in a module, even what has a place of its own."""
    places = dict(places)
    for name, module in root.named_modules(remove_duplicate=False):
        prefix = name + "." if name else ""
        if name in places and any(other != name and other.startswith(prefix) for other in places):
            place = places.pop(name)
            for member in (*module._modules, *module._parameters, *module._buffers):
                places.setdefault(prefix + member, place)
    return places
