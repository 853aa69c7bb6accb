"""What the core asks of a framework, and how it finds the one that knows an object.

To add a framework, make the folder _adapters/NAME, give it a framework.py with a subclass of
Framework in the variable FRAMEWORK, and add NAME to _REGISTERED. NAME is the library's own module.
"""

from __future__ import annotations

import enum
import functools
import importlib
import importlib.util
import math
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from tiepoint._core.assembly import Kind
from tiepoint._core.pieces import Layout
from tiepoint._shard import Shape

# They are asked in this order, so one that wraps another's objects comes before it.
_REGISTERED = ("accelerate", "deepspeed", "paddle", "jax", "torch")
# The framework that makes new tensors where the program has imported none.
_DEFAULT = "torch"
PLAIN_LEAVES = frozenset([type(None), bool, int, float, str, bytes])
_CLASS_KEYS = ("architectures", "model_type", "_class_name")


class Access(enum.Enum):
    """What a call does with a piece's memory."""

    READ = enum.auto()  # before the call returns
    WRITE = enum.auto()
    SNAPSHOT = enum.auto()  # copies it before the call returns
    QUEUED_SNAPSHOT = enum.auto()  # the same, but a device may only have queued the copy
    LATE_SNAPSHOT = enum.auto()  # copies it before the optimizer's next step


class Tensors(Protocol):
    """A framework's tensors. A module with these functions will do. `label` is for errors."""

    def layout_of(self, tensor: Any, label: str) -> Layout: ...

    def is_sharded(self, tensor: Any) -> bool: ...

    def view_identity(self, tensor: Any) -> Hashable:
        """Equal for tensors that are the identical view of one memory."""

    def locate(self, tensor: Any, label: str, for_writing: bool) -> tuple[int, Shape] | None:
        """Of a piece: the address and the strides, or None if C++ cannot use the memory."""

    def allocate(self, dtype: str, shape: Shape) -> Any:
        """A new tensor in CPU memory."""

    def to_bytes(self, tensor: Any) -> bytes: ...

    def from_bytes(self, data: bytes, dtype: str, shape: Shape) -> Any: ...

    def assign(self, destination: Any, value: Any) -> None: ...

    def moved_beside(self, value: Any, other: Any) -> Any:
        """`value` on the device of `other`."""


class ReusedBuffers(Protocol):
    """What a framework keeps from call to call, for tensors on devices."""

    def start_over(self, timeout: float) -> None:
        """Begins a call, which waits for a device no longer than that. No copy is under way."""

    def follow_queued(self) -> None:
        """Once all pieces are reached: their copies are to come after the work that is queued on
        the devices now. It waits for that, unless all of them are late."""


class SteadyTensors(Protocol):
    """The tensors of one save that nothing changes before an optimizer's next step."""

    def add(self, optimizer: Any, model: Any) -> list[Any]:
        """Adds its parameters and state, if that is known to be safe, and returns the objects to
        give to `before_step`."""

    def watch(self, piece: Any, label: str) -> bool:
        """Whether the piece is one of them. If so, its memory is kept."""

    def changed(self) -> list[str]:
        """The labels of the watched pieces that have been seen to change."""


class Generator(NamedTuple):
    """One of a process's global random generators."""

    get: Callable[[], bytes]
    set: Callable[[bytes], object]
    seed: Callable[[int], object]


class Opened(NamedTuple):
    """Plain containers and arrays that stand for an object, and a function that makes a new object
    from such containers."""

    value: Any
    rebuild: Callable[[Any], Any]


_Kept = TypeVar("_Kept", bound=ReusedBuffers)


class Buffers:
    """The frameworks' reused buffers of one Checkpointer or Reader."""

    def __init__(self, timeout: float = math.inf) -> None:
        self._by_class: dict[type, Any] = {}
        self._timeout = self._usual_timeout = timeout

    def start_over(self, timeout: float | None) -> None:
        self._timeout = self._usual_timeout if timeout is None else timeout
        for kept in self._by_class.values():
            kept.start_over(self._timeout)

    def follow_queued(self) -> None:
        for kept in self._by_class.values():
            kept.follow_queued()

    def of(self, kind: type[_Kept]) -> _Kept:
        if kind not in self._by_class:
            self._by_class[kind] = kind()
            self._by_class[kind].start_over(self._timeout)
        kept: _Kept = self._by_class[kind]
        return kept


class Framework:
    """A subclass overrides what its library has.

    Its module is imported in any program that has imported the library. So it should import the
    rest of its folder, and check versions, only once it has recognised an object.
    """

    # The methods that recognise objects. They may be given any object.

    def is_tensor_class(self, kind: type) -> bool:
        return False

    def describe_model(self, model: Any) -> Any:
        """A _core.model.Model, or None for an object that is not this framework's."""

    def imprint(self, model: Any, optimizers: list[Any]) -> Any:
        """A _core.imprint.Imprint, or None if only describing them tells what has changed."""

    def optimizer_adapter(self, optimizer: Any, *, for_loading: bool) -> Any:
        """A module with `plan_loads` or with `encode`, or None."""

    def encode_value(self, value: Any) -> Any:
        """The node of the plain tree for a value such as a dtype, or None."""

    def is_tree(self, value: Any) -> bool:
        """Whether it is a tensor or a container that a load must not fill, but make anew."""
        return False

    def is_immutable_tree(self, value: Any) -> bool:
        """Whether it has tensors that a load can only replace, in a new tree."""
        return False

    def watch_step(self, given: Mapping[str, Any]) -> Callable[[], None]:
        """Before the first step of `steps`, with its `model`, `optimizer`, `parts` and `extra`. The
        result is called after that step, and raises if the step has left those objects stale."""
        return lambda: None

    def generator_tag(self, value: Any) -> str | None:
        """For a random generator, with `get_state` and `set_state`: its tag in the plain tree."""

    def steady_tensors(self) -> SteadyTensors | None:
        """New and empty. None if an overlapped save is to copy this framework's tensors at once."""

    def missing_state(self, optimizer: Any) -> Iterable[Any]:
        """A stand-in for each tensor that an optimizer will make in its first step."""
        return ()

    def shield_workers(self, signals: Sequence[int]) -> None:
        """Makes its data loaders' workers outlive these signals, which the rank now handles."""

    def generators(self) -> dict[str, Generator]:
        """The global generators in use, by names that are part of the stored format."""
        return {}

    # The methods below are given only objects that this framework has recognised.

    def before_step(self, optimizer: Any, callback: Callable[[], None]) -> Callable[[], None]:
        """Installs a hook, and returns what removes it."""
        raise NotImplementedError

    @functools.cached_property
    def tensors(self) -> Tensors:
        raise NotImplementedError

    def plain_form(self, tree: Any) -> tuple[str, Any] | None:
        """A tag or "", and the plain container to store it as. None if it cannot be stored."""
        raise NotImplementedError

    def twin_of(self, tree: Any, label: str) -> Opened | None:
        """The twin of a tree: plain containers and arrays that a load fills in the tree's place."""
        raise NotImplementedError

    def decode_value(self, tag: str, node: Any) -> Any:
        raise NotImplementedError

    def reach(self, tensor: Any, dtype: str, label: str, buffers: Buffers, access: Access) -> Any:
        """For a piece that `locate` gave no address for, or whose stored `dtype` is another: an
        IndirectMemory."""
        raise NotImplementedError

    def sparse_parts(self, tensor: Any) -> list[Any] | None:
        """What `decode_value` makes a sparse tensor of. None for a dense one."""
        return None

    def traits_of(self, tensor: Any) -> dict[str, Any]:
        """Plain values for what a new, whole tensor would not have of it, such as its strides."""
        return {}

    def with_traits(self, tensor: Any, traits: Any) -> Any:
        """An unfilled tensor of the same dtype and shape that has these traits."""
        return tensor

    def inner_tensors(self, tensor: Any) -> dict[str, Any] | None:
        """What a tensor such as a quantized one is made of, by name. None for an ordinary one."""
        return None

    def declares_replicas(self, tensor: Any) -> bool:
        """Whether the tensor itself says which ranks hold the same pieces of it."""
        return False

    def has_shape(self, tensor: Any, shape: Shape) -> bool:
        return tuple(tensor.shape) == shape

    def mark_written(self, tensors: list[Any]) -> None:
        """Called once a load has filled these."""

    def trace(self, function: Callable[[Any], Any], kinds: Mapping[str, Kind]) -> Any:
        """What the function gives for a dict of such tensors. Where that is a dict, it has a
        _names.traced.Traced in place of each tensor that is made of them."""
        raise NotImplementedError

    def publish_stored(
        self, config: Any, kinds: Any, tied: Any
    ) -> tuple[dict[str, Any], dict[str, str]]:
        """As _adapters/transformers/names.py has it."""
        raise NotImplementedError

    def float32_stored(self, config: Any, shapes: Any, dtype: str) -> list[str] | None:
        """As `of_stored` in _adapters/transformers/float32.py."""
        raise NotImplementedError

    def read_orbax(self, items: Mapping[str, Path], model_key: str | None) -> tuple[Any, Any]:
        """As `read` in _adapters/jax/orbax.py."""
        raise NotImplementedError

    def place_model(self, model: Any, device_map: Any, offload_folder: Any) -> Any:
        """A _load.load_model.Placement."""
        raise NotImplementedError

    # For a framework whose tensors can lack memory, as on PyTorch's meta device.

    def is_meta(self, tensor: Any) -> bool:
        return False

    def allocate_like(self, tensor: Any, device: Any = None) -> Any:
        raise NotImplementedError

    def install(self, placeholder: Any, value: Any) -> None:
        """Gives a meta tensor its value, in the same object."""
        raise NotImplementedError

    def sharded_device(self, tensor: Any) -> Any:
        """Where a sharded tensor is or belongs. None for any other."""


@functools.cache
def named(name: str) -> Framework:
    framework: Framework = importlib.import_module(f"tiepoint._adapters.{name}.framework").FRAMEWORK
    return framework


def in_use() -> list[Framework]:
    """The frameworks whose libraries the program has imported."""
    return [named(name) for name in _REGISTERED if sys.modules.get(name) is not None]


@functools.cache
def is_installed(name: str) -> bool:
    return importlib.util.find_spec(name) is not None


@functools.lru_cache(maxsize=1024)
def _of_class(kind: type) -> Framework | None:
    return next((one for one in in_use() if one.is_tensor_class(kind)), None)


def of_tensor(value: object) -> Framework | None:
    """None for NumPy's arrays, and for what is no tensor."""
    kind: Any = value.__class__
    return _of_class(kind)


def for_new_tensors(like: object = None) -> Tensors | None:
    """None if they are to be NumPy arrays."""
    framework = of_tensor(like)
    if framework is None and _DEFAULT not in sys.modules:
        with_tensors = (one for one in in_use() if type(one).tensors is not Framework.tensors)
        framework = next(with_tensors, None)
    if framework is None and is_installed(_DEFAULT):
        framework = named(_DEFAULT)
    return None if framework is None else framework.tensors


def optimizer_adapter(optimizer: Any, *, for_loading: bool) -> Any:
    for framework in in_use():
        if adapter := framework.optimizer_adapter(optimizer, for_loading=for_loading):
            return adapter
    # The default's adapter takes any object, and says what is wrong with one that it cannot use.
    return named(_DEFAULT).optimizer_adapter(optimizer, for_loading=for_loading)


def of_tree(value: Any) -> Framework | None:
    if type(value) in PLAIN_LEAVES:
        return None
    return next((one for one in in_use() if one.is_tree(value)), None)


def is_immutable_tree(value: Any) -> bool:
    return any(one.is_immutable_tree(value) for one in in_use())


def float32_of_class(
    config: dict[str, Any], shapes: Mapping[str, Shape], dtype: str
) -> list[str] | None:
    """The stored names that the class which a config.json names keeps in float32, in a cast to
    16 bits. None if it names none that an installed library has."""
    if config.keys().isdisjoint(_CLASS_KEYS) or not is_installed("torch"):
        return None
    return named("torch").float32_stored(config, shapes, dtype)


def libraries_of(value: object) -> set[str]:
    """The top-level modules that define its class and that class's bases."""
    return {kind.__module__.partition(".")[0] for kind in type(value).__mro__}
