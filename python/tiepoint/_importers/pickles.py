"""Reads what torch.save wrote, without PyTorch and without running anything that a pickle names.

Every name in a pickle becomes a Record, which only notes what it is given. The Records of tensors
and of the common types are then read as values. Tensors stay in their file.
"""

from __future__ import annotations

import collections
import contextlib
import importlib
import io
import math
import mmap
import os
import pickle
import struct
import threading
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from tiepoint._core import dtypes as _dtypes
from tiepoint._core.layout import Described, Layout, Piece
from tiepoint._core.memory import IndirectMemory
from tiepoint._errors import CorruptionError, Error, LayoutError, NotFoundError, StorageError
from tiepoint._importers import records as _records
from tiepoint._importers.records import Opaque, Record
from tiepoint._shard import Shape

_OLD_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    "BFloat16": "bfloat16", "Bool": "bool", "Byte": "uint8", "Char": "int8",
    "ComplexFloat": "complex64", "Double": "float64", "Float": "float32", "Half": "float16",
    "Int": "int32", "Long": "int64", "Short": "int16", "Untyped": "uint8",
}  # fmt: skip
_STEP_BYTES = 4 << 20


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], storage_of: Callable[[Any], Any] | None = None) -> None:
        super().__init__(file, encoding="utf-8")
        self._storage_of = storage_of

    def find_class(self, module: str, name: str) -> Any:
        return _records.stand_in(module, name)

    def persistent_load(self, identity: Any) -> Any:
        if self._storage_of is None:
            raise pickle.UnpicklingError("it refers to a storage")
        return self._storage_of(identity)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """Opens a file to be parsed. A failure inside becomes an error that names it."""
    try:
        with path.open("rb") as file:
            start = file.read(256)
            if start.startswith(b"version ") and b"\noid sha256:" in start:
                raise CorruptionError(
                    f"{str(path)!r} is a Git LFS pointer, not the file itself; run `git lfs pull`"
                )
            file.seek(0)
            yield file
    except (Error, MemoryError):
        raise
    except FileNotFoundError:
        raise NotFoundError(f"{str(path)!r} is missing") from None
    except OSError as error:
        raise StorageError(f"cannot read {str(path)!r}: {error}") from error
    except Exception as error:
        # A pickle can hold any structure, and so fail in any way.
        raise CorruptionError(
            f"{str(path)!r} is truncated or damaged, or PyTorch did not write it: {error!r}"
        ) from error


def records(file: IO[bytes]) -> Any:
    """A bare pickle, with a Record for each object."""
    return _Unpickler(file).load()


class _Storage:
    """The bytes that one or more tensors view."""

    def __init__(self, path: Path, dtype: str, size: int) -> None:
        self.path, self.dtype, self.size = path, dtype, size
        self.offset = -1
        self.checksum = 0  # torch.save leaves it 0 if told not to compute it
        self._checking = threading.Lock()

    def check(self, file: IO[bytes]) -> None:
        with self._checking:
            found, end = 0, self.offset + self.size
            for at in range(self.offset, end if self.checksum else 0, _STEP_BYTES):
                found = zlib.crc32(os.pread(file.fileno(), min(_STEP_BYTES, end - at), at), found)
            if found != self.checksum:
                raise CorruptionError(f"{str(self.path)!r} fails its checksum")
            self.checksum = 0


class FileTensor(IndirectMemory):
    """A tensor in a file. `on_read` is told the length of each read."""

    def __init__(self, storage: _Storage, dtype: str, start: int, shape: Shape, strides: Shape):
        super().__init__(dtype, f"a tensor in {str(storage.path)!r}")
        width = _dtypes.ITEM_SIZE[dtype]
        self.shape, self.size = shape, math.prod(shape) * width
        self.on_read: Callable[[int], None] = lambda _: None
        self._storage, self._start = storage, start * width
        self._strides = tuple(stride * width for stride in strides)
        axes = list(zip(shape, self._strides, strict=True))
        last = self._start + sum((length - 1) * stride for length, stride in axes)
        if min((start, *shape, *strides)) < 0 or (self.size and last + width > storage.size):
            raise ValueError("a tensor reaches beyond its storage")
        self._is_packed = all(
            length == 1 or stride == width * math.prod(shape[axis + 1 :])
            for axis, (length, stride) in enumerate(axes)
        )

    def copy_out(self, begin: int, end: int, buffer: memoryview) -> None:
        width, first = _dtypes.ITEM_SIZE[self.dtype], self._storage.offset + self._start
        with self._storage.path.open("rb") as file:
            self._storage.check(file)
            if self._is_packed:
                file.seek(first + begin * width)
                if file.readinto(buffer) != len(buffer):
                    raise CorruptionError("the file has been truncated")
            else:
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                view = np.ndarray(self.shape, f"u{width}", mapped, first, self._strides)
                _copy_range(mapped, view, begin, np.frombuffer(buffer, view.dtype))
        self.on_read(len(buffer))

    def copy_in(self, begin: int, end: int, buffer: memoryview) -> None:
        raise LayoutError("an import does not write to its source")


def _copy_range(mapped: mmap.mmap, view: Any, begin: int, out: Any) -> None:
    """Fills the flat `out` with a view's elements from `begin`, as a few boxes."""
    row = math.prod(view.shape[1:])
    while len(out):
        index, within = divmod(begin, row)
        if within or len(out) < row:
            count = min(row - within, len(out))
            _copy_range(mapped, view[index], within, out[:count])
        else:
            rows = view[index : index + len(out) // row]
            count = rows.size
            _copy_box(mapped, rows, out[:count].reshape(rows.shape))
        begin, out = begin + count, out[count:]


def _copy_box(mapped: mmap.mmap, view: Any, out: Any) -> None:
    """One row of a transposed tensor spans its whole file, so little is mapped in at a time."""
    reach = [(length - 1) * stride for length, stride in zip(view.shape, view.strides, strict=True)]
    if sum(reach) <= 2 * _STEP_BYTES:
        out[...] = view
        mapped.madvise(mmap.MADV_DONTNEED)
        return
    axis = reach.index(max(reach))
    for halves in zip(np.array_split(view, 2, axis), np.array_split(out, 2, axis), strict=True):
        _copy_box(mapped, *halves)


class _Window(io.RawIOBase):
    """A stretch of a file, as a file."""

    def __init__(self, file: IO[bytes], offset: int, size: int) -> None:
        self._file, self._offset, self._size, self._at = file, offset, size, 0

    def seekable(self) -> bool:
        return True

    def seek(self, distance: int, whence: int = os.SEEK_SET) -> int:
        self._at = max((0, self._at, self._size)[whence] + distance, 0)
        return self._at

    def readinto(self, buffer: Any) -> int:
        room = memoryview(buffer)[: max(self._size - self._at, 0)]
        count = os.preadv(self._file.fileno(), [room], self._offset + self._at)
        self._at += count
        return count


class Loader:
    """Reads saved objects. A tensor becomes a Described, and tied ones the same.

    Attributes:
        tensors: All that it has met.
    """

    def __init__(self) -> None:
        self.tensors: list[FileTensor] = []

    def packed(self, path: Path, offset: int, dtype: str, shape: Shape) -> Described:
        """A tensor whose elements lie in row-major order, as in a safetensors file."""
        storage = _Storage(path, dtype, math.prod(shape) * _dtypes.ITEM_SIZE[dtype])
        storage.offset = offset
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        self.tensors.append(tensor := FileTensor(storage, dtype, 0, shape, strides))
        return _described(tensor)

    def load(self, path: Path, offset: int = 0, size: int | None = None) -> Any:
        """What torch.save wrote to the file, or to a stretch of it."""
        storages: dict[str, _Storage] = {}

        def storage_of(identity: tuple[Any, ...]) -> _Storage:
            _, kind, key, _, count, *view = identity
            dtype = _STORAGE_DTYPES.get(kind.name.rpartition(".")[2].removesuffix("Storage"))
            if dtype is None or any(view):
                raise LayoutError(f"{str(path)!r} holds a {kind.name}, which cannot be imported")
            return storages.setdefault(key, _Storage(path, dtype, count * _dtypes.ITEM_SIZE[dtype]))

        with opened(path) as file:
            end = os.fstat(file.fileno()).st_size
            if offset + (size or 1) > end:
                raise CorruptionError(f"{str(path)!r} is truncated: it has only {end} bytes")
            file.seek(offset)
            if file.read(2) == b"PK":
                saved = _read_archive(file, offset, size or end, storages, storage_of)
            else:
                file.seek(offset)
                saved = _read_old(file, storages, storage_of)
            if any(s.offset < 0 or s.offset + s.size > end for s in storages.values()):
                raise CorruptionError(f"{str(path)!r} is truncated: a tensor's bytes are missing")
            return _Values(self.tensors).of(saved)


def _described(tensor: FileTensor) -> Described:
    whole = Piece(tensor, (0,) * len(tensor.shape), tensor.shape)
    return Described(Layout(tensor.dtype, tensor.shape, [whole]))


def _read_archive(
    file: IO[bytes], offset: int, size: int, storages: dict[str, _Storage], storage_of: Any
) -> Any:
    with zipfile.ZipFile(_Window(file, offset, size)) as archive:
        entries = {info.filename.partition("/")[2]: info for info in archive.infolist()}

    def start_of(entry: zipfile.ZipInfo) -> int:
        if entry.compress_type != zipfile.ZIP_STORED:
            raise LayoutError(f"{file.name!r} is compressed, which torch.save does not do")
        # The entry's own header ends with the lengths of a name and of a field that follow it.
        header = os.pread(file.fileno(), 30, offset + entry.header_offset)
        return offset + entry.header_offset + 30 + int(sum(struct.unpack("<26xHH", header)))

    def read(entry: zipfile.ZipInfo) -> bytes:
        data = os.pread(file.fileno(), entry.file_size, start_of(entry))
        if entry.CRC not in (0, zlib.crc32(data)):
            raise CorruptionError(f"{file.name!r} fails its checksum")
        return data

    if "byteorder" in entries and read(entries["byteorder"]) != b"little":
        raise LayoutError(f"{file.name!r} was saved on a big-endian machine")
    saved = _Unpickler(io.BytesIO(read(entries["data.pkl"])), storage_of).load()
    for key, storage in storages.items():
        entry = entries[f"data/{key}"]
        if entry.file_size == storage.size:
            storage.offset, storage.checksum = start_of(entry), entry.CRC
    return saved


def _read_old(file: IO[bytes], storages: dict[str, _Storage], storage_of: Any) -> Any:
    """The format before PyTorch 1.6: five pickles, then each storage after its length."""
    if records(file) != _OLD_MAGIC:
        raise ValueError("it does not begin as a torch.save file does")
    records(file)
    records(file)
    saved = _Unpickler(file, storage_of).load()
    keys = records(file)
    at = file.tell()
    for key in keys:
        storages[key].offset = at + 8
        at += 8 + storages[key].size
    return saved


def _are_distinct(keys: list[Any]) -> bool:
    """A path and its text, for one, become the same key."""
    try:
        return len(set(keys)) == len(keys) and not any(isinstance(key, Opaque) for key in keys)
    except TypeError:
        return False


class _Values:
    """Turns Records into what they stand for."""

    def __init__(self, tensors: list[FileTensor]) -> None:
        self._tensors = tensors
        self._views: dict[tuple[Any, ...], Described] = {}
        self._enclosing: set[int] = set()

    def of(self, saved: Any) -> Any:
        if saved is None or type(saved) in (bool, int, float, str, bytes):
            return saved
        if id(saved) in self._enclosing:
            return Opaque("a reference to what holds it")
        self._enclosing.add(id(saved))
        value = self._read(saved)
        self._enclosing.remove(id(saved))
        return value

    def _read(self, saved: Any) -> Any:
        kind = type(saved)
        if kind in (list, tuple):
            return kind(map(self.of, saved))
        if kind in (dict, set, frozenset):
            keys = [self.of(key) for key in saved]
            if not _are_distinct(keys):
                return Opaque(f"a {kind.__name__} whose keys are not distinct plain values")
            return kind(
                zip(keys, map(self.of, saved.values()), strict=True) if kind is dict else keys
            )
        if isinstance(saved, Record):
            return self._called(saved, *saved.name.rpartition(".")[::2])
        if isinstance(saved, type):
            name = saved.name  # type: ignore[attr-defined]
            if name.startswith("torch.") and name[6:] in _dtypes.STORED_NAME:
                return getattr(importlib.import_module("torch"), name[6:])
            return _records.plain_class(saved)
        if kind is _Storage or callable(saved):
            return Opaque("storage" if kind is _Storage else "function")
        return bytes(saved) if kind is bytearray else saved

    def _called(self, record: Record, module: str, name: str) -> Any:
        given = record.arguments
        if module == "collections" and name in ("OrderedDict", "defaultdict", "Counter"):
            first = dict(given[0]) if given and name != "defaultdict" else {}
            entries = self.of(first | dict(record.entries))
            is_done = name == "defaultdict" or isinstance(entries, Opaque)
            if is_done:
                return entries
            result = getattr(collections, name)(entries)
            if isinstance(record.state, dict) and "_metadata" in record.state:
                result._metadata = self.of(record.state["_metadata"])
            return result
        if module == "builtins" and name in ("set", "frozenset", "bytes"):
            kind = {"set": set, "frozenset": frozenset}.get(name)
            return self.of(kind(given[0])) if kind else b""
        if record.name == "_codecs.encode" and given[1] == "latin1":
            return given[0].encode("latin1")
        if record.name == "_io.BytesIO":
            return io.BytesIO(self.of(record.state[0]))
        if record.name == "torch.Size":
            return importlib.import_module("torch").Size(given[0])
        if module in ("numpy.core.multiarray", "numpy._core.multiarray"):
            return self._from_numpy(record, name)
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return self.of(given[0])
        if record.name == "torch._tensor._rebuild_from_type_v2":
            is_plain = given[1].name == "torch.Tensor"
            return self.of(given[0](*given[2])) if is_plain else Opaque(given[1].name)
        if module == "torch._utils" and name.startswith("_rebuild_tensor"):
            return self._tensor(given, has_dtype=name.endswith("v3"))
        return _records.plain_object(record, self.of)

    def _from_numpy(self, record: Record, name: str) -> Any:
        if name not in ("scalar", "_reconstruct"):
            return Opaque(record.name)
        if name == "scalar":
            (kind, data), shape, is_fortran = record.arguments, (), False
        else:
            _, shape, kind, is_fortran, data = record.state
        dtype = np.dtype(kind.arguments[0]).newbyteorder(kind.state[1])
        if name == "scalar" and dtype.kind == "U":
            return str(np.frombuffer(self.of(data), dtype)[0]) if dtype.itemsize else ""
        if dtype.kind not in "biufc":
            return Opaque(f"NumPy array of {dtype}")
        array = np.frombuffer(self.of(data), dtype).reshape(shape, order="F" if is_fortran else "C")
        return array[()] if name == "scalar" else array

    def _tensor(self, given: tuple[Any, ...], *, has_dtype: bool) -> Any:
        storage, start, shape, strides = given[:4]
        dtype = given[6].name.removeprefix("torch.") if has_dtype else storage.dtype
        if dtype not in _dtypes.STORED_NAME:
            return Opaque(f"tensor of {dtype}")
        if any(self.of(flags) for flags in given[6 + has_dtype :]):
            return Opaque("conjugated or negated view")
        view = storage, dtype, start, tuple(shape), tuple(strides)
        if view not in self._views or 0 in shape:
            self._tensors.append(tensor := FileTensor(*view))
            self._views[view] = _described(tensor)
        return self._views[view]
