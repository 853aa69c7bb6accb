"""The plain tree in which values cross to C++, and how Python's types are written in it.

A node is None, a bool, an int of 64 bits, a float, a str, bytes, a list, a dict, or one of

    ("tensor", name)                   a tensor in the state part
    ("tagged", tag, node)              a Python type that is stored as `node`
    ("per_rank", key, node, keep)      going to C++
    ("own", node)                      going to C++: `node` if the ranks agree, else per rank
    ("per_rank", keys)                 coming from C++

The tags and the reserved keys are part of the stored format.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from typing import Any

Node = Any
Key = int | str
Path = tuple[Key, ...]

OPTIMIZER_KEY = "tiepoint.optimizer"
MODULE_STATE_KEY = "tiepoint.module_state"
OPTIMIZER_RECORD_KEY = "tiepoint.optimizer_record"
TRAITS_KEY = "tiepoint.tensor_traits"
OPTIMIZER_KEYS = (OPTIMIZER_KEY, OPTIMIZER_RECORD_KEY)
RESERVED_KEYS = (*OPTIMIZER_KEYS, MODULE_STATE_KEY, TRAITS_KEY)
# In an optimizer's entry: state that a load gave to a rank, and that no step has changed there.
IDLE_STATE = "idle state"


class Positions(dict[int, Any]):
    """Some items of a list, by position. Ranks may hold different ones, and it loads as a list."""


POSITIONS = "list by position"
DICT_TAGS: dict[type, str] = {
    dict: "",
    collections.OrderedDict: "OrderedDict",
    collections.Counter: "Counter",
    Positions: POSITIONS,
}
LIST_TAGS: dict[type, str] = {list: "", tuple: "tuple", set: "set", frozenset: "frozenset"}
BIG_INT = "int"  # hexadecimal text
BYTES_IO = "io.BytesIO"
TORCH_SIZE = "torch.Size"
TORCH_DTYPE = "torch.dtype"
TORCH_DEVICE = "torch.device"
TORCH_GENERATOR = "torch.Generator"  # [device, bytes]
TORCH_TAGS = (TORCH_SIZE, TORCH_DTYPE, TORCH_DEVICE, TORCH_GENERATOR)
SPARSE = "torch.sparse"  # [layout, shape, is_coalesced, indices, values], as for COO
JAX_KEY = "jax.key"  # {"impl": the name of its implementation, "data": a tensor}
FUNCTION = "function"  # its name. A load keeps the one that its owner was made with
INNER_OBJECT = "inner object"  # [its state_dict], within that of another object
COMPOUND = "compound"  # [kind, identity, items], as in compounds.py
NUMPY_DTYPE = "numpy.dtype"
NUMPY_TYPE = "numpy.type"  # a class such as numpy.float32
NUMPY_SCALAR = "numpy.scalar"  # [dtype, bytes]
NUMPY_ARRAY = "numpy.ndarray"  # around a tensor or an inline tensor
INLINE_TENSOR = "inline tensor"  # [dtype, shape, bytes], and perhaps its traits
LIKE_PARAMETER = "like parameter"  # around a tensor of optimizer state
TENSOR_SUBCLASS = "tensor subclass"  # optimizer state: {"recipe": [...], "tensors": {name: tensor}}


def tagged(tag: str, node: Node) -> Node:
    return ("tagged", tag, node) if tag else node


def own(node: Node) -> Node:
    return "own", node


def untagged(node: Node) -> tuple[str, Node]:
    return node[1:] if type(node) is tuple and node[0] == "tagged" else ("", node)


def is_marked(node: Node, mark: str) -> bool:
    return type(node) is tuple and node[0] == mark


def is_plain(node: Node) -> bool:
    """Whether `node` holds no tensor and no per-rank value, so that it needs no further read."""
    node = untagged(node)[1]
    if isinstance(node, dict):
        return all(map(is_plain, node.values()))
    if isinstance(node, list):
        return all(map(is_plain, node))
    return not isinstance(node, tuple)


def stands_alone(node: Node) -> bool:
    """Whether it can be restored with no look at what its owner has now."""
    tag, bare = untagged(node)
    if isinstance(bare, (dict, list)) and tag != INNER_OBJECT:
        return all(map(stands_alone, bare.values() if isinstance(bare, dict) else bare))
    return tag not in (FUNCTION, INNER_OBJECT) and not isinstance(bare, tuple)


def tensor_names(node: Node) -> list[str]:
    node = untagged(node)[1]
    if isinstance(node, (dict, list)):
        children = node.values() if isinstance(node, dict) else node
        return [name for child in children for name in tensor_names(child)]
    return [node[1]] if is_marked(node, "tensor") else []


def is_stateful(value: object) -> bool:
    has_state = not isinstance(value, type) and callable(getattr(value, "state_dict", None))
    return has_state and callable(state_setter(value))


def state_setter(value: object) -> Any:
    """PyTorch's method, or Paddle's."""
    return getattr(value, "load_state_dict", None) or getattr(value, "set_state_dict", None)


def name_of_function(value: Any) -> str:
    return str(getattr(value, "__qualname__", type(value).__qualname__))


def label_of(path: Path) -> str:
    """How messages name a place in the tree."""
    root, keys = "extra", path
    if path and path[0] in RESERVED_KEYS:
        root = "optimizer" if path[0] in OPTIMIZER_KEYS else "model"
        keys = path[1:] if path[1] else path[2:]
    return root + "".join([f"[{key!r}]" for key in keys])


def with_shape(path: Path, shape: Sequence[int]) -> Path:
    """For a place in which the ranks may have tensors of different shapes."""
    return (*path, "x".join(map(str, shape))) if shape else path


def name_of(path: Path) -> str:
    """The name of a tensor at `path`: the same on every rank, and different for every path."""
    words = [_escaped(key) if isinstance(key, str) else f"#{key}" for key in path]
    if path[0] in RESERVED_KEYS:
        return "/".join([words[0].removeprefix("tiepoint."), words[1] or "#model", *words[2:]])
    return "/".join(["extra", *words])


@functools.lru_cache(maxsize=64)
def _escaped(key: str) -> str:
    if key.isprintable() and "%" not in key and "/" not in key and "#" not in key:
        return key
    return "".join(c if c.isprintable() and c not in "%/#" else f"%{ord(c):x};" for c in key)
