"""Turns the plain tree back into Python values.

A load that is refused must change nothing. So restoring has two steps: planning, which only says
where tensors are to go, and a function that is called once the load has succeeded.
"""

from __future__ import annotations

import collections
import functools
import io
import sys
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tiepoint._core import compounds, frameworks, layout as _layout, tree as _tree
from tiepoint._core.state import STATE_PART, Buffers, Purpose, StateBuilder
from tiepoint._core.tree import Key, Node, Path, label_of
from tiepoint._errors import LayoutError
from tiepoint._load import random_state
from tiepoint._load.source import Source, Wanted
from tiepoint._per_rank import PerRank

Finish = Callable[[], Any]

_DICT_TYPES = {tag: kind for kind, tag in _tree.DICT_TAGS.items()}
_LIST_TYPES = {tag: kind for kind, tag in _tree.LIST_TAGS.items()}


class Scope(NamedTuple):
    # Inside an object's state_dict(). What is given there only shows the sharding and the device.
    in_object: bool = False
    # The enclosing PerRank's on_resize. Whether its value is taken is known only after the load.
    on_resize: str | None = None
    # For new tensors.
    device: Any = None
    # In an optimizer's state: what plans its tensors, or gives None for any other node.
    tensor: Callable[[Node, Any, Path], Finish | None] | None = None
    # Inside what stands for a framework's own tree. New tensors are NumPy arrays there.
    in_twin: bool = False


_ORDINARY = Scope()


class Restorer:
    def __init__(self, source: Source, wanted: Wanted, rank: int) -> None:
        self._source = source
        self._wanted = wanted
        self._rank = rank
        self._shared_objects: dict[str, Finish] = {}
        self.missing: list[str] = []
        # Those of `missing` in `extra` that would go on with stale state, which strict= refuses.
        self.unfilled: list[str] = []
        # The per-rank values that were given, at their paths, for C++ to check their keys.
        self.per_rank_keys: dict[Key, Node] = {}
        # Of those, the ones whose keys have changed. The caller fills it in before finishing.
        self.resized: set[Path] = set()

    def plan(self, node: Node, given: Any, path: Path, scope: Scope = _ORDINARY) -> Finish:
        """`given` is what the caller has at `path`, or None."""
        framework = frameworks.of_tree(given)
        if framework is None or (twin := framework.twin_of(given, label_of(path))) is None:
            return self._plan(node, given, path, scope)
        # A count may be a number at first, and later an array.
        if type(node) in (bool, int, float) and getattr(twin.value, "shape", None) == ():
            return lambda: twin.rebuild(node)
        # The twin of a dict or a list is a copy, which needs no twin in its turn.
        inner = self._plan if type(twin.value) in (dict, list) else self.plan
        finish = inner(node, twin.value, path, scope._replace(in_twin=True))
        return lambda: twin.rebuild(finish())

    def _plan(self, node: Node, given: Any, path: Path, scope: Scope) -> Finish:
        tag, bare = _tree.untagged(node)
        if tag == _tree.JAX_KEY:
            fields = self._plan(bare, given, path, scope._replace(in_twin=True))
            # A twin makes the key from these fields itself. Without JAX, they stay plain fields.
            if isinstance(given, dict) or "jax" not in sys.modules:
                return fields
            return lambda: frameworks.named("jax").decode_value(tag, fields())
        if tag == _tree.INNER_OBJECT:
            return self.plan(bare[0], given, path, scope)
        if tag == _tree.POSITIONS:
            node = [bare.get(position) for position in range(max(bare, default=-1) + 1)]
            tag, bare = "", node
        if _tree.is_marked(bare, "per_rank"):
            return self._per_rank(bare[1], given, path, scope)
        if isinstance(given, PerRank):
            raise LayoutError(f"{label_of(path)} was not saved as a PerRank; give it without one")
        if scope.tensor is not None:
            if (finish := scope.tensor(node, given, path)) is not None:
                return finish
        elif _tree.is_stateful(given) and not _layout.is_tensor(given):
            return self._object(node, given, path, scope)
        elif not scope.in_object and (kind := random_state.kind_of(given)):
            if kind != (bare[0] if tag == _tree.COMPOUND else tag):
                self._dropped(given, f"no {kind}", path, scope)
            saved = self.plan(node, None, path, scope)
            return lambda: random_state.set_from(saved(), given)
        if tag == _tree.COMPOUND:
            return self._compound(bare, given, path, scope)
        if tag == _tree.SPARSE:
            parts = self._list(list, bare, None, path, scope)
            return lambda: frameworks.named("torch").decode_value(tag, parts())
        if tag == _tree.FUNCTION:
            return _kept_function(bare, given, path) if scope.in_object else lambda: bare
        if _tree.is_marked(bare, "tensor") or tag in (_tree.NUMPY_ARRAY, _tree.INLINE_TENSOR):
            return self._tensor(tag, bare, given, path, scope)
        if isinstance(bare, dict) and tag in _DICT_TYPES:
            if not isinstance(given, dict):
                given = self._dropped(given, "a dict", path, scope)
            return self._dict(_DICT_TYPES[tag], bare, given, path, scope)
        if isinstance(bare, list) and tag in _LIST_TYPES:
            if not isinstance(given, (list, tuple, set)) or _layout.is_tensor(given):
                given = self._dropped(given, "a list", path, scope)
            return self._list(_LIST_TYPES[tag], bare, given, path, scope)
        value = _leaf(tag, bare, path)
        self._dropped(given, f"a {type(value).__name__}", path, scope)
        return lambda: value

    def plan_object_state(self, node: Node, current: Any, path: Path) -> Finish:
        """For state that its owner will be handed whole. `current` is what it has now."""
        return self.plan(node, current, path, Scope(in_object=True))

    def note_missing(self, given: Mapping[Key, Any], saved: Container[Key], path: Path) -> None:
        for key, value in given.items():
            if key not in saved:
                place = (*path, key)
                self.missing.append(label_of(place))
                # PerRank(None) asks for a value, as None does.
                is_question = isinstance(value, PerRank) and value.value is None
                is_extra = place[0] not in _tree.RESERVED_KEYS
                if is_extra and not is_question and _is_filled_in_place(value):
                    self.unfilled.append(label_of(place))

    def _dropped(self, given: Any, saved: str, path: Path, scope: Scope) -> Any:
        """Lets the saved value replace a given one of another kind, unless that is to be filled."""
        if not scope.in_object and _is_filled_in_place(given):
            raise LayoutError(
                f"{label_of(path)} is a {type(given).__name__} here but {saved} in the checkpoint; "
                "give None to receive the saved value"
            )

    def _object(self, node: Node, given: Any, path: Path, scope: Scope) -> Finish:
        # Asking can have effects, such as starting a data loader's workers.
        stands_alone = _tree.stands_alone(node)
        current = None if stands_alone else given.state_dict()
        state = self.plan(node, current, path, scope._replace(in_object=True))
        # Plain state is known already, so the package's own objects can refuse it in time.
        check = getattr(type(given), "_tiepoint_check_state", None)
        if check is not None and stands_alone and scope.on_resize != "keep":
            check(given, state())

        def finish() -> Any:
            _tree.state_setter(given)(state())
            return given

        return finish

    def _dict(
        self, kind: type, saved: dict[Key, Node], given: Any, path: Path, scope: Scope
    ) -> Finish:
        takes_all = scope.in_object or not given
        finishes = {
            key: self.plan(node, given.get(key) if given else None, (*path, key), scope)
            for key, node in saved.items()
            if takes_all or key in given or _tree.is_plain(node)
        }
        if not takes_all:
            self.note_missing(given, saved, path)

        def finish() -> Any:
            in_place = type(given) is kind and not scope.in_object
            result = given if in_place else kind()
            for key, entry in finishes.items():
                result[key] = entry()
                if hasattr(result, "move_to_end"):
                    result.move_to_end(key)
            if not takes_all and not in_place:
                for key in given.keys() - saved.keys():
                    result[key] = given[key]
            return result

        return finish

    def _list(self, kind: type, saved: list[Node], given: Any, path: Path, scope: Scope) -> Finish:
        current = list(given) if isinstance(given, (list, tuple)) else []
        for index in range(len(saved), len(current)):
            self._dropped(current[index], "absent", (*path, index), scope)
        current += [None] * (len(saved) - len(current))
        finishes = [self.plan(n, current[i], (*path, i), scope) for i, n in enumerate(saved)]

        def finish() -> Any:
            result = kind(item() for item in finishes)
            if scope.in_object or not isinstance(given, (list, set)) or type(given) is not kind:
                return result
            given.clear()
            (given.extend if isinstance(given, list) else given.update)(result)
            return given

        return finish

    def _compound(self, fields: list[Node], given: Any, path: Path, scope: Scope) -> Finish:
        kind, identity, nodes = fields
        if identity in self._shared_objects:
            return self._shared_objects[identity]
        if kind not in compounds.KINDS:
            raise _unknown_tag(kind, path)
        has_class = kind in (compounds.ENUM, compounds.OBJECT)
        if has_class and scope.in_object and compounds.class_for(kind, *nodes[:2]) is None:
            raise LayoutError(
                f"{label_of(path)} is a {f'{nodes[0]}.{nodes[1]}'!r}; import that class before "
                "loading, since a load imports nothing"
            )
        parts = compounds.take_apart(given, objects=scope.in_object)
        current = (
            parts.items if parts and (parts.kind, len(parts.items)) == (kind, len(nodes)) else []
        )
        if not current:
            self._dropped(given, f"a {kind}", path, scope)
        items = self._list(list, nodes, current, path, scope)

        def finish() -> Any:
            value = compounds.put_together(kind, items())
            is_container = isinstance(value, (dict, collections.deque))
            if scope.in_object or not is_container or type(given) is not type(value):
                return value
            given.clear()
            (given.update if isinstance(given, dict) else given.extend)(value)
            return given

        if identity is None:
            return finish
        return self._shared_objects.setdefault(identity, functools.cache(finish))

    def _tensor(self, tag: str, node: Node, given: Any, path: Path, scope: Scope) -> Finish:
        label, is_array = label_of(path), tag == _tree.NUMPY_ARRAY
        if not _layout.is_tensor(given):
            given = self._dropped(given, "a tensor", path, scope)
        is_sharded = given is not None and not _layout.is_whole(given)
        is_inline = not _tree.is_marked(node, "tensor")
        if is_sharded and (is_inline or scope.on_resize == "keep"):
            raise LayoutError(f"{label} is sharded, which it cannot be in this PerRank")
        if is_sharded or not (given is None or is_inline or scope.in_object or scope.on_resize):
            return self._in_place(node[1], given, label)
        adapter = None if is_array or scope.in_twin else frameworks.for_new_tensors(like=given)
        if is_inline:
            value = _inline_tensor(node[0][2] if is_array else node, label, adapter)
        else:
            stored = self._source.tensors[STATE_PART][node[1]]
            value = _layout.allocate(stored.dtype, stored.shape, label, adapter)
            value = _layout.with_traits(value, self._source.traits_of(node[1]))
            self._wanted.add(STATE_PART, node[1], _layout.layout_of(value, label), label)
        return functools.partial(_delivered, value, given, scope)

    def _in_place(self, name: str, given: Any, label: str) -> Finish:
        destination = given
        if _layout.is_meta(given):
            destination = _layout.framework_of(given).allocate_like(given)
        self._wanted.add(STATE_PART, name, _layout.layout_of(destination, label), label)

        def finish() -> Any:
            if destination is not given:
                _layout.framework_of(given).install(given, destination)
            return given

        return finish

    def _per_rank(self, keys: list[Key], given: Any, path: Path, scope: Scope) -> Finish:
        if given is None:
            given = PerRank(None)
        elif not isinstance(given, PerRank):
            raise LayoutError(
                f"{label_of(path)} was saved for each rank; give it in a tiepoint.PerRank"
            )
        else:
            parent = self.per_rank_keys
            for step in path[:-1]:
                parent = parent.setdefault(step, {})
            key = self._rank if given.key is None else given.key
            parent[path[-1]] = ("per_rank", key, None, given.on_resize == "keep")
        key = self._rank if given.key is None else given.key
        value = None
        if key in keys:
            node = self._source.checkpoint.read_per_rank(list(path), key)
            value = self.plan(node, given.value, path, scope._replace(on_resize=given.on_resize))
        saved = _SavedPerRank(self._source.reopen, path, keys)

        def finish() -> Any:
            if value is not None and path not in self.resized:
                given.value = value()
            given.saved = saved
            return given

        return finish


def _is_filled_in_place(given: Any) -> bool:
    if _layout.is_tensor(given) or isinstance(given, PerRank) or _tree.is_stateful(given):
        return True
    if isinstance(given, (dict, list, tuple, collections.deque)):
        return any(map(_is_filled_in_place, given.values() if isinstance(given, dict) else given))
    return random_state.kind_of(given) is not None or frameworks.of_tree(given) is not None


def _delivered(value: Any, given: Any, scope: Scope) -> Any:
    """A tensor that was read into new memory: in the given one where that fits, else by itself."""
    if isinstance(value, np.ndarray):
        fits = isinstance(given, np.ndarray) and given.flags.writeable
        if (
            fits
            and not scope.in_object
            and (given.dtype, given.shape) == (value.dtype, value.shape)
        ):
            given[...] = value
            return given
        return value
    framework = frameworks.of_tensor(given)
    if framework is None or framework.is_meta(given):
        return value if scope.device is None else value.to(scope.device)
    if not scope.in_object and (given.dtype, given.shape) == (value.dtype, value.shape):
        framework.tensors.assign(given, value)
        return given
    return framework.tensors.moved_beside(value, given)


def _inline_tensor(fields: list[Any], label: str, adapter: frameworks.Tensors | None) -> Any:
    dtype, shape, data, *traits = fields
    if adapter is None:
        value = np.frombuffer(data, _layout.numpy_dtype(dtype, label)).reshape(shape).copy()
    else:
        value = adapter.from_bytes(data, dtype, tuple(shape))
    if not traits:
        return value
    laid_out = _layout.with_traits(value, traits[0])
    laid_out[...] = value
    return laid_out


def _kept_function(name: str, given: Any, path: Path) -> Finish:
    if not callable(given):
        raise LayoutError(
            f"{label_of(path)} is the function {name!r}, and a checkpoint cannot choose code; "
            "make its owner with that function"
        )
    return lambda: given


def _leaf(tag: str, node: Node, path: Path) -> Any:
    if not tag:
        return node
    if tag == _tree.BIG_INT:
        return int(node, 16)
    if tag == _tree.BYTES_IO:
        return io.BytesIO(node)
    if tag == _tree.NUMPY_SCALAR:
        return np.str_(node[1]) if node[0] == "str" else np.frombuffer(node[1], node[0])[0]
    if tag == _tree.NUMPY_DTYPE:
        return np.dtype(node)
    if tag == _tree.NUMPY_TYPE:
        return np.dtype(node).type
    if tag in _tree.TORCH_TAGS:
        if frameworks.is_installed("torch"):
            return frameworks.named("torch").decode_value(tag, node)
        return tuple(node) if tag == _tree.TORCH_SIZE else node
    raise _unknown_tag(tag, path)


def _unknown_tag(tag: str, path: Path) -> LayoutError:
    return LayoutError(
        f"{label_of(path)} has the type tag {tag!r}, which this release does not know; upgrade it"
    )


class _SavedPerRank(Mapping[Key, Any]):
    """PerRank.saved."""

    def __init__(self, reopen: Callable[[], Source], path: Path, keys: list[Key]) -> None:
        self._reopen = reopen
        self._path = path
        self._keys = sorted(keys, key=lambda key: (isinstance(key, str), key))

    def __iter__(self) -> Iterator[Key]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __getitem__(self, key: Key) -> Any:
        if key not in self._keys:
            raise KeyError(key)
        source = self._reopen()
        wanted = Wanted(source, cast=False)
        node = source.checkpoint.read_per_rank(list(self._path), key)
        finish = Restorer(source, wanted, rank=0).plan(node, None, self._path)
        if not _tree.is_plain(node):
            state = StateBuilder(Purpose.LOAD, Buffers())
            wanted.hand_to(state)
            source.checkpoint.load(state.native, False, None, lambda *_: None)
        return finish()

    def __repr__(self) -> str:
        return f"<saved values for the keys {self._keys}>"
