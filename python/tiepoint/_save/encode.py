"""Turns Python values into the plain tree, and hands their tensors to the save."""

from __future__ import annotations

import io
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tiepoint._core import (
    compounds,
    dtypes as _dtypes,
    frameworks,
    layout as _layout,
    tree as _tree,
)
from tiepoint._core.state import STATE_PART, Copies, StateBuilder
from tiepoint._core.tree import Key, Node, Path, label_of, tagged
from tiepoint._errors import LayoutError
from tiepoint._per_rank import PerRank

# The C++ limit, less the levels that tagged values add.
_MAX_DEPTH = 60
# A per-rank tensor up to this size is stored with its value, which keeps the tensor table from
# growing with the number of ranks.
_INLINE_BYTES = 64 << 10
_INT64 = range(-(2**63), 2**63)


class Scope(NamedTuple):
    inline: bool = False
    rank_key: Key | None = None  # of the enclosing PerRank
    copies: Copies | None = None  # for the tensors within, as in Encoder.reference
    # Inside what an owner's state_dict() gave, which the caller cannot convert to plain values.
    in_object: bool = False
    # In an optimizer's state: what gives the nodes of its tensors, or None to leave one to us.
    tensor: Callable[[Any, Path], Node] | None = None
    # Among an optimizer's options, which the next one is made with.
    in_options: bool = False
    in_compound: bool = False


_ORDINARY = Scope()


class Options(NamedTuple):
    """The options of an optimizer's group, and what it takes to encode them again."""

    group: int  # its id
    node: dict[Key, Node]
    path: Path
    scope: Scope


class Encoder:
    def __init__(self, state: StateBuilder, rank: int, may_differ: Callable[[str], bool]) -> None:
        self._state = state
        self._rank = rank
        self._may_differ = may_differ
        # The first path of each object, by id. The object is kept so that the id stays its own.
        self._first_paths: dict[int, tuple[Any, Path]] = {}
        # What `put` was given, as a tree.
        self.aside: dict[Key, Node] = {}
        # Options that an optimizer's adapter notes here may change without a new description.
        self.options: list[Options] = []

    def for_state(self, state: StateBuilder) -> Encoder:
        return Encoder(state, self._rank, self._may_differ)

    def include(self, aside: dict[Key, Node]) -> None:
        """Takes over the `aside` of another part's encoder, and leaves that unchanged."""
        for key, entries in aside.items():
            self.aside.setdefault(key, {}).update(entries)

    def put(self, path: Path, node: Node) -> None:
        """Stores a node under a reserved key. It may differ between ranks."""
        parent = self.aside
        for key in path[:-1]:
            parent = parent.setdefault(key, {})
        parent[path[-1]] = _tree.own(node)

    def note_traits(self, reference: Node, traits: dict[str, Any]) -> None:
        if traits:
            self.put((_tree.TRAITS_KEY, reference[1]), traits)

    def encode(self, value: Any, path: Path, scope: Scope = _ORDINARY) -> Node:
        """Raises a LayoutError that names the path of whatever cannot be stored."""
        if len(path) > _MAX_DEPTH:
            raise LayoutError(
                f"{label_of(path[:8])}... nests more than {_MAX_DEPTH} deep, or contains itself"
            )
        kind = type(value)
        if value is None or kind in (bool, float, bytes):
            return value
        if kind is int:
            return value if value in _INT64 else tagged(_tree.BIG_INT, hex(value))
        if kind is str:
            return _checked_text(value, path)
        if _layout.is_tensor(value):
            framework = frameworks.of_tensor(value) if scope.in_object else None
            if framework and (parts := framework.sparse_parts(value)):
                return tagged(_tree.SPARSE, self._items(parts, path, scope))
            node = scope.tensor(value, path) if scope.tensor else None
            return self._tensor(value, path, scope) if node is None else node
        if kind in _tree.DICT_TAGS and all(map(_is_key, value)):
            scope = scope._replace(in_options=True) if scope.tensor and "params" in value else scope
            return tagged(_tree.DICT_TAGS[kind], self.entries(value, path, scope))
        if kind in _tree.LIST_TAGS:
            return tagged(_tree.LIST_TAGS[kind], self._items(value, path, scope))
        if isinstance(value, PerRank):
            return self._per_rank(value, path, scope)
        if (owner := frameworks.of_tree(value)) and (plain := owner.plain_form(value)):
            return tagged(plain[0], self.encode(plain[1], path, scope))
        # A fresh optimizer lacks the objects in its state, so nothing could take their state_dict.
        if _tree.is_stateful(value) and scope.tensor is None:
            state = value.state_dict()
            if _tree.is_stateful(state) and not isinstance(state, dict):
                raise LayoutError(f"the state_dict() of {label_of(path)} is not a plain value")
            node = self.encode(state, path, scope._replace(in_object=True))
            return tagged(_tree.INNER_OBJECT, [node]) if scope.in_object else node
        if (node := _library_value(value, path)) is not None:
            return node
        # The next optimizer, or the next object in `extra`, is made with the function again.
        is_remade = scope.in_options or (scope.in_object and scope.tensor is None)
        if is_remade and callable(value) and compounds.take_apart(value, objects=True) is None:
            return tagged(_tree.FUNCTION, _tree.name_of_function(value))
        return self._compound(value, path, scope)

    def entries(self, value: Any, path: Path, scope: Scope = _ORDINARY) -> dict[Key, Node]:
        return {
            _checked_key(key, path): self.encode(entry, (*path, key), scope)
            for key, entry in value.items()
        }

    def reference(
        self, value: Any, path: Path, rank_key: Key | None = None, copies: Copies | None = None
    ) -> Node:
        """Adds a tensor to the save, and returns the node that stands for it.

        Without `copies`, only the replicas that the tensor itself declares may drift.
        """
        label = label_of(path)
        name = _tree.name_of(path if rank_key is None else (*path, rank_key))
        # Optimizer state goes by its parameter's name.
        pattern_name = path[2] if path[0] in _tree.RESERVED_KEYS else ".".join(map(str, path))
        if self._may_differ(str(pattern_name)):
            copies = Copies.UNCHECKED
        elif copies is None:
            copies = Copies.MAY_DRIFT if _layout.declares_replicas(value) else Copies.EQUAL
        self._state.add(
            STATE_PART,
            name,
            _layout.layout_of(value, label),
            label,
            copies=copies,
            is_optimizer_state=path[0] in _tree.OPTIMIZER_KEYS,
        )
        return "tensor", name

    def _items(self, value: Any, path: Path, scope: Scope) -> list[Node]:
        items = [self.encode(item, (*path, index), scope) for index, item in enumerate(value)]
        if isinstance(value, (set, frozenset)):
            if not _tree.is_plain(items) or any(map(_tree.is_stateful, value)):
                raise LayoutError(f"{label_of(path)} is a set of tensors or objects; use a list")
            # A set's order differs between processes.
            items.sort(key=repr)
        return items

    def _compound(self, value: Any, path: Path, scope: Scope) -> Node:
        parts = compounds.take_apart(value, objects=scope.in_object)
        if parts is None:
            raise LayoutError(
                f"{label_of(path)} is a {type(value).__qualname__}, which cannot be stored without "
                "pickle; convert it to plain values, or give its class state_dict() and "
                "load_state_dict()"
            )
        identity = None
        if scope.tensor is not None and parts.kind not in (compounds.PAIRS, compounds.ENUM):
            identity = _tree.name_of(self._first_paths.setdefault(id(value), (value, path))[1])
        scope = scope._replace(in_compound=True)
        return tagged(_tree.COMPOUND, [parts.kind, identity, self._items(parts.items, path, scope)])

    def _per_rank(self, value: PerRank[Any], path: Path, scope: Scope) -> Node:
        if scope.rank_key is not None:
            raise LayoutError(f"{label_of(path)} is a PerRank inside another; remove one of them")
        if scope.in_compound or scope.copies is Copies.OWN:
            raise LayoutError(f"{label_of(path)} is a PerRank, which needs plain dicts around it")
        key = self._rank if value.key is None else _checked_key(value.key, path)
        node = self.encode(value.value, path, scope._replace(inline=True, rank_key=key))
        return "per_rank", key, node, value.on_resize == "keep"

    def _tensor(self, value: Any, path: Path, scope: Scope) -> Node:
        is_array = _layout.is_numpy(value)
        node = _inlined(value, label_of(path), self._state) if scope.inline else None
        if node is None:
            if scope.copies is Copies.OWN and _layout.is_whole(value):
                path = _tree.with_shape(path, value.shape)
            node = self.reference(value, path, scope.rank_key, scope.copies)
            self.note_traits(node, _layout.traits_of(value))
        elif is_array:
            # A node has one tag, so the two are kept apart by a list.
            node = [node]
        return tagged(_tree.NUMPY_ARRAY, node) if is_array else node


def _inlined(value: Any, label: str, state: StateBuilder) -> Node:
    """The node that holds a small, whole tensor itself, or None."""
    if not _layout.is_whole(value):
        return None
    dtype, shape, (piece,) = _layout.layout_of(value, label)
    local = piece.local
    if math.prod(shape) * _dtypes.ITEM_SIZE[dtype] > _INLINE_BYTES or dtype == _dtypes.PACKED_PAIRS:
        return None
    if isinstance(local, np.ndarray):
        data = local.astype(local.dtype.newbyteorder("=")).tobytes()
    else:
        data = state.read_now(local, dtype, label)
    traits = _layout.traits_of(value)
    return tagged(_tree.INLINE_TENSOR, [dtype, list(shape), data, *([traits] if traits else [])])


def _library_value(value: Any, path: Path) -> Node:
    if type(value) is io.BytesIO:
        return tagged(_tree.BYTES_IO, value.getvalue())
    if isinstance(value, np.generic) and value.dtype.kind in "biufcmM":
        return tagged(_tree.NUMPY_SCALAR, [value.dtype.str, value.tobytes()])
    if isinstance(value, np.str_):
        return tagged(_tree.NUMPY_SCALAR, ["str", _checked_text(str(value), path)])
    if isinstance(value, np.dtype) and value.kind in "biufcmMSU":
        return tagged(_tree.NUMPY_DTYPE, value.str)
    if isinstance(value, type) and value in np.sctypeDict.values():
        return tagged(_tree.NUMPY_TYPE, np.dtype(value).char)
    for framework in frameworks.in_use():
        if (node := framework.encode_value(value)) is not None:
            return node
    return None


def _checked_text(text: str, path: Path) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise LayoutError(f"{label_of(path)} is not valid Unicode; store it as bytes") from None
    return text


def _is_key(key: object) -> bool:
    return type(key) is str or (type(key) is int and key in _INT64)


def _checked_key(key: object, path: Path) -> Key:
    if type(key) is str:
        return _checked_text(key, (*path, key))
    if type(key) is int and key in _INT64:
        return key
    raise LayoutError(
        f"{label_of(path)} has the key {key!r}, a {type(key).__name__}; keys must be strings or "
        "integers of 64 bits"
    )
