"""Pytrees and the objects of Flax NNX, as plain containers."""

from __future__ import annotations

import collections
import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from tiepoint._adapters.jax import arrays
from tiepoint._core import frameworks, layout as _layout, tree as _tree
from tiepoint._core.frameworks import Opened
from tiepoint._errors import LayoutError, UsageError

_CONTAINERS = (dict, list, tuple)
# Their nodes are ours even where they hold no array, as an optimizer's empty state does not.
_LIBRARIES = {"flax", "optax"}
_MOST_LEVELS = 60


def nnx_class(name: str) -> Any:
    """One that nothing is an instance of, in a program without Flax."""
    return getattr(sys.modules.get("flax.nnx"), name, ())


def is_object(value: Any) -> bool:
    """Whether it is one of NNX's, which a load updates in place."""
    return isinstance(value, nnx_class("Pytree"))


def _one_level(value: Any) -> Opened | None:
    """A node's children, by their names as text. None for a leaf."""
    if isinstance(value, nnx_class("Variable")):
        return Opened(value.get_raw_value(), value.replace)
    if is_object(value):
        nnx = sys.modules["flax.nnx"]

        def updated(state: Any) -> Any:
            nnx.update(value, state)
            return value

        return Opened(nnx.state(value), updated)
    if type(value) in (dict, collections.OrderedDict, collections.defaultdict):
        # JAX would sort the keys, and fail for those of several types.
        return Opened(dict(value), lambda children: value | children)
    if type(value) in (list, tuple):
        return None if _layout.is_shard_list(value) else Opened(list(value), type(value))
    if value is None or not jax.tree_util.is_tree_node(type(value)):
        return None
    node = value
    if isinstance(value, nnx_class("State")):
        # It would show its inner levels as plain dicts, whose keys may be numbers.
        node = dict(value)
    pairs, structure = jax.tree_util.tree_flatten_with_path(node, lambda one: one is not node)
    given = {jax.tree_util.keystr(path, simple=True): child for path, child in pairs}
    if len(given) < len(pairs):
        raise UsageError(f"two children of a {type(value).__name__} have the same name")

    def rebuilt(children: Any) -> Any:
        # Orbax stores a node without arrays as None.
        new = given | (children if isinstance(children, dict) else {})
        made = structure.unflatten([new[name] for name in given])
        if node is value:
            return made
        return type(value)({key: getattr(one, "raw_mapping", one) for key, one in made.items()})

    return Opened(dict(given), rebuilt)


def _children(plain: Any) -> list[tuple[Any, Any]]:
    """With their keys. What stands for its one child, as a Variable does, gives that under None."""
    if type(plain) is dict:
        return list(plain.items())
    return list(enumerate(plain)) if type(plain) is list else [(None, plain)]


def nodes_in(value: Any, *, in_objects: bool = True, level: int = 0) -> Iterator[Any]:
    """The value and all below it, but for Python's scalars."""
    yield value
    if level < _MOST_LEVELS and (in_objects or not is_object(value)):
        opened = _one_level(value)
        for _, child in _children(opened.value) if opened else ():
            if type(child) not in frameworks.PLAIN_LEAVES:
                yield from nodes_in(child, in_objects=in_objects, level=level + 1)


def is_ours(value: Any) -> bool:
    """Whether it is a tree with JAX's arrays in it, or a node of a library on top of JAX."""
    if any(map(arrays.is_array, nodes_in(value))):
        return True
    return type(value) not in _CONTAINERS and bool(_LIBRARIES & frameworks.libraries_of(value))


def plain_form(value: Any) -> tuple[str, Any] | None:
    """As Framework.plain_form."""
    if isinstance(value, jax.ShapeDtypeStruct):
        return None
    if arrays.is_key(value):
        fields = {"impl": str(jax.random.key_impl(value)), "data": jax.random.key_data(value)}
        return _tree.JAX_KEY, fields
    opened = _one_level(value)
    return None if opened is None else ("", opened.value)


def key_from(fields: Mapping[str, Any]) -> Any:
    return jax.random.wrap_key_data(fields["data"], impl=fields["impl"])


def twin_of(given: Any, label: str) -> Opened | None:
    """As Framework.twin_of."""
    if arrays.is_key(given):

        def checked(fields: Any) -> Any:
            if not isinstance(fields, Mapping) or fields.get("impl") is None:
                raise LayoutError(f"{label} is a typed key here, but not in the checkpoint")
            return key_from(fields)

        data = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(given.shape, given.dtype))
        like = jax.ShapeDtypeStruct(data.shape, data.dtype, sharding=arrays.sharding_of(given))
        return Opened({"impl": None, "data": like}, checked)
    if arrays.is_array(given):
        return arrays.twin_of(given, label)
    return _one_level(given)


@dataclasses.dataclass
class Flat:
    """A tree's leaves under their paths, joined by dots. None is no leaf."""

    leaves: dict[str, Any]
    # Makes the tree of these leaves, and of its own for any other name.
    rebuild: Callable[[Mapping[str, Any]], Any]

    @classmethod
    def of(cls, tree: Any) -> Flat:
        leaves: dict[str, Any] = {}
        paths: dict[str, tuple[Any, ...]] = {}

        def add(value: Any, path: tuple[Any, ...]) -> Callable[[Mapping[str, Any]], Any]:
            if len(path) > _MOST_LEVELS:
                raise LayoutError(f"a tree nests more than {_MOST_LEVELS} deep, or contains itself")
            if (opened := _one_level(value)) is not None:
                makers = {
                    key: add(child, path if key is None else (*path, key))
                    for key, child in _children(opened.value)
                }
                return lambda new: opened.rebuild(_made(opened.value, makers, new))
            if value is None:
                return lambda _: None
            name = ".".join(map(str, path))
            if name in paths:
                raise UsageError(
                    f"the leaves at {list(paths[name])} and {list(path)} are both named {name!r}; "
                    "give one of them another key"
                )
            leaves[name], paths[name] = value, path
            return lambda new: new.get(name, value)

        return cls(leaves, add(tree, ()))


def _made(plain: Any, makers: Mapping[Any, Callable[[Any], Any]], new: Mapping[str, Any]) -> Any:
    children = {key: make(new) for key, make in makers.items()}
    if type(plain) is dict:
        return children
    return list(children.values()) if type(plain) is list else children[None]
