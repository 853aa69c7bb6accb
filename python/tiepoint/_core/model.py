"""A model as saves and loads see it: named tensors, whatever holds them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, MutableMapping
from typing import Any, NamedTuple

from tiepoint import _native
from tiepoint._core import arguments as _arguments, frameworks, layout as _layout
from tiepoint._core.assembly import Assembly
from tiepoint._core.state import STATE_PART, NeedsFloat32
from tiepoint._errors import UsageError
from tiepoint._shard import Shape

EXTRA_STATE = "_extra_state"


def is_extra_state(name: str) -> bool:
    """Whether a state_dict's entry is what a module's get_extra_state() returned."""
    return name == EXTRA_STATE or name.endswith("." + EXTRA_STATE)


def name_in_state(part: str, name: str) -> str:
    """The name in the state part of a model's tensor for which its folder has no place."""
    return f"model/{part or '#model'}/{name}"


class Published(NamedTuple):
    """How a model's tensors are stored, if not as they are in memory."""

    assemblies: Mapping[str, _native.Assembly] = {}
    # The names that should have an assembly and cannot, each with the reason.
    left: Mapping[str, str] = {}
    # Where these are given, they replace the model's own: for each tied name, the ties of what it
    # is stored as; and the names that are written out even where they are aliases.
    ties: Mapping[str, list[list[str]]] | None = None
    copied: Collection[str] | None = None


class Offer(NamedTuple):
    """A stored tensor that has not been read. `read` fills any tensor of its shape."""

    dtype: str
    shape: Shape
    read: Callable[[Any], None]


class Handover(NamedTuple):
    """What a load has for a model's own loading code, once the other tensors are filled.

    Attributes:
        offers: By name, the tensors that `choose_for_hooks` chose.
        values: What it chose of the stored entries that are no tensors and that it does not have.
        left: The model's names for which nothing was loaded, and nothing is offered.
        metadata: Gives what `Model.module_metadata` gave to the save.
        is_strict: Whether the caller wants names that do not fit refused.
        device_for: Says where a tensor on the meta device belongs. None if those are to stay.
    """

    offers: Mapping[str, Offer]
    values: Mapping[str, Any]
    left: Collection[str]
    metadata: Callable[[], Mapping[str, Any] | None]
    is_strict: bool
    device_for: Callable[[Any], Any] | None


class Model:
    """A bare state_dict. Each kind of module is a subclass.

    Attributes:
        tensors: By name, in the model's order.
        values: What its modules keep that is no tensor, by name.
        buffers: The names that are no parameters. Their replicas may drift.
        replicas: The other names whose copies on several ranks a framework declares to be replicas.
        replica_group: How many ranks keep those in step, or 0 for all. If more ranks give such a
            name, they may be holding shards of it.
        metadata: For the headers of its files.
        class_ties: The source of each name that a transformers class ties to another.
        untied_on_purpose: Those of them that from_pretrained found with values of their own.
        copied: The names that are written out even where they are aliases.
        composites: By id, the names of tensors whose inner tensors stand for them.
        folders: For the names that are not stored with the rest: the state part, or a subfolder
            with which the name then begins.
        file_stem: What its tensor files are named for, or "" for the default.
    """

    # Whose tensors a function in `names=` gets.
    library = "torch"
    # Whether it matters to a load which of its names are one tensor.
    keeps_ties = True

    def __init__(
        self, state_dict: Mapping[str, Any], *, file_stem: str = "", copied: Collection[str] = ()
    ) -> None:
        self._state_dict = state_dict
        self.file_stem, self.copied = file_stem, copied
        self.tensors: dict[str, Any] = {}
        self.values: dict[str, Any] = {}
        self.buffers: set[str] = set()
        self.replicas: set[str] = set()
        self.replica_group = 0
        self.metadata: dict[str, str] = {}
        self.class_ties: dict[str, str] = {}
        self.untied_on_purpose: set[str] = set()
        self.composites: dict[int, list[str]] = {}
        self.folders: dict[str, str] = {}
        self._keys: dict[str, str] = {}
        for key, value in state_dict.items():
            name = without_wrappers(_arguments.text(key, "a name in a state_dict"))
            # A rank without a piece of the tensor may give an empty list of Shards.
            if type(value) is not list or value or is_extra_state(name):
                self.add(name, value)
            self._keys[name] = key

    def add(self, name: str, value: Any) -> None:
        framework = frameworks.of_tensor(value)
        if framework is not None and (inner := framework.inner_tensors(value)) is not None:
            self.composites.setdefault(id(value), []).append(name)
            for suffix, part in inner.items():
                self.add(f"{name}.{suffix}", part)
            return
        entries = self.values if self._is_value(name, value) else self.tensors
        if entries.setdefault(name, value) is not value:
            raise UsageError(
                f"two different entries are named {name!r}; give each pipeline stage the names "
                "that it has in the whole model, or give the models as parts="
            )

    def _is_value(self, name: str, value: Any) -> bool:
        return is_extra_state(name) and not _layout.is_tensor(value)

    def place_of(self, part: str, name: str) -> tuple[str, str]:
        """The part and the name that a tensor is stored under, if this model is `part`."""
        if (folder := self.folders.get(name)) is None:
            return part, name
        # Parts do not nest.
        if folder == STATE_PART or part:
            return STATE_PART, name_in_state(part, name)
        return folder, name.removeprefix(f"{folder}/")

    def fit_to(
        self, part: str, stored: Mapping[str, Mapping[str, Any]], values: Collection[str]
    ) -> None:
        """Before a load, chooses what to take of the `stored` tensors, by part, and `values`."""

    def module_metadata(self) -> dict[str, Any] | None:
        """As module_notes.py has it, by prefix. None if it is not known."""
        if (by_name := getattr(self._state_dict, "_metadata", None)) is None:
            return None
        return {
            without_wrappers(f"{name}.").lstrip("."): dict(one) for name, one in by_name.items()
        }

    def has_load_hooks(self) -> bool:
        """Whether the model has loading code of its own. `choose_for_hooks` is called only then."""
        return False

    def choose_for_hooks(self, misfits: Collection[str]) -> Callable[[str], bool]:
        """Says which names that code must see before anything is filled. `misfits` are the names
        that only one side has."""
        raise NotImplementedError

    def hand_over(self, handover: Handover) -> tuple[list[str], list[str]]:
        """Runs that code, and returns the names that it found missing, and unexpected."""
        return [], []

    def parameter_names(self) -> Mapping[int, list[str]]:
        """By id, for the parameters that a hook keeps out of `tensors`."""
        return {}

    def device_for(self, tensor: Any) -> Any:
        """Where a tensor on the meta device belongs, if that is not with the sharded ones."""

    def identity(self, value: Any) -> Hashable:
        """Equal for the entries that are one tensor."""
        return _layout.view_identity(value)

    def groups(self) -> list[list[str]]:
        """The names of each distinct tensor."""
        names: dict[Hashable, list[str]] = {}
        for name, value in self.tensors.items():
            names.setdefault(self.identity(value), []).append(name)
        return list(names.values())

    def holder(self) -> Model:
        """The model that holds the parameters, and so names them for an optimizer."""
        return self

    def is_replica(self, name: str, parameter: Any) -> bool:
        """Also for a parameter that a hook keeps out of `tensors`."""
        return name in self.replicas

    def leaves_out(self, parameter: Any) -> bool:
        """Whether an optimizer may have this parameter although `tensors` lacks it."""
        return False

    def rewritten_by_forward(self) -> Collection[int] | None:
        """The ids of the parameters that change outside an optimizer's step. None if any may."""
        return ()

    def follows_imprint(self) -> bool:
        """Whether all that it tells a save follows from what Framework.imprint looks at."""
        # A subclass reads more of its model than the imprint covers, unless it overrides this.
        return type(self) is Model

    def is_pretrained(self) -> bool:
        """Whether from_pretrained is to open the saved folder."""
        return False

    def attached_files(self, *, untied: bool) -> dict[str, bytes]:
        """What from_pretrained needs beside the weights."""
        return {}

    def needs_float32(self) -> Mapping[str, NeedsFloat32] | None:
        """The names that its class exempts from a cast. None if it has no class that would say."""
        return None

    def published(self, layouts: Mapping[str, _layout.Layout], tied: Collection[str]) -> Published:
        """For a save of tensors with these layouts. `tied` are those that a tie names."""
        return Published()

    def other_names(self, name: str) -> Iterable[str]:
        """The names under which a related model's checkpoint may hold the tensor `name`."""
        return ()

    def converted(self, stored: Mapping[str, Shape]) -> Mapping[str, str | Assembly]:
        """What stored tensors that have none of the model's names give for its names."""
        return {}

    def ignores(self, stored_name: str) -> bool:
        """Whether the model's class expects to meet this name, and has no use for it."""
        return False

    def check_retie(self, names: list[str]) -> None:
        """Raises if retie(names) cannot work."""
        if not isinstance(self._state_dict, MutableMapping):
            raise UsageError("retie=True needs a module or a dict that can be changed")

    def retie(self, names: list[str]) -> None:
        """Makes all `names` the first one's tensor."""
        for name in names[1:]:
            self.replace(name, self.tensors[names[0]])

    def replace(self, name: str, value: Any) -> None:
        (self.tensors if name in self.tensors else self.values)[name] = value
        if isinstance(self._state_dict, MutableMapping) and name in self._keys:
            self._state_dict[self._keys[name]] = value

    def check_loadable(self) -> None:
        """Raises if filling the tensors would not change what the model computes."""

    def finish_load(self) -> None:
        """Called last, once the tensors are filled and the values replaced."""

    def loaded(self) -> Any:
        """What the caller of the load gets, after `finish_load`."""
        return self.tensors | self.values

    def left_unloaded(self) -> str | None:
        """After a load, a warning about a part of the model that was left as it was."""

    def meta_buffers(self) -> list[str]:
        return []


@dataclasses.dataclass(frozen=True)
class NamesOf:
    """In place of a model in a load of its optimizers alone. The model is not filled."""

    model: Any


def without_wrappers(name: str) -> str:
    """Drops what torch.compile, activation checkpointing and FSDP add to a name."""
    if "_mod" not in name:
        return name
    *modules, last = name.split(".")
    wrappers = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
    return ".".join([*(word for word in modules if word not in wrappers), last])


def describe(model: Any) -> Model:
    """The Model for a state_dict, a module, or a list of pipeline stages."""
    if isinstance(model, Model):
        return model
    given = list(model) if isinstance(model, (list, tuple)) else [model]
    if not given:
        return Model({})
    for framework in frameworks.in_use():
        if isinstance(described := framework.describe_model(model), Model):
            return described
    if isinstance(model, Mapping):
        return Model(model)
    raise not_a_model(given[0])


def not_a_model(value: object) -> UsageError:
    return UsageError(
        "a model must be a module, a list of pipeline stages, a state_dict or a tree, not a "
        + type(value).__name__
    )


def joined(groups: Iterable[Iterable[str]]) -> list[list[str]]:
    """Joins the groups that share a name. Names keep the order in which they first appear."""
    numbers: dict[str, int] = {}
    ties = [[numbers.setdefault(name, len(numbers)) for name in group] for group in groups]
    names = list(numbers)
    return [[names[number] for number in tie] for tie in _native.join_ties(len(names), ties)]
