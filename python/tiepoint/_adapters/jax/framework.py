"""What the core asks of JAX."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

from tiepoint._adapters.jax import arrays, stale, trees
from tiepoint._core import versions
from tiepoint._core.assembly import Kind
from tiepoint._core.frameworks import Access, Buffers, Framework, Opened, Tensors
from tiepoint._errors import UsageError


class _Jax(Framework):
    def is_tensor_class(self, kind: type) -> bool:
        # A typed key is stored as a value, with the name of its implementation.
        return issubclass(kind, jax.Array) and kind.__name__ != "PRNGKeyArray"

    def describe_model(self, model: Any) -> Any:
        if arrays.is_array(model) or not trees.is_ours(model):
            return None
        from tiepoint._adapters.jax.models import Tree

        versions.require(jax)
        return Tree(model)

    def optimizer_adapter(self, optimizer: Any, *, for_loading: bool) -> Any:
        if trees.is_object(optimizer):
            from tiepoint._adapters.jax import optimizers

            return optimizers
        if trees.is_ours(optimizer):
            raise UsageError(
                "optimizer= takes an nnx.Optimizer, which a load can update in place; give the "
                "state of optax in extra=, or as one of parts="
            )
        return None

    def is_tree(self, value: Any) -> bool:
        # An object may have its own say. nnx.Rngs has any attribute, so only a class can tell.
        return not hasattr(type(value), "state_dict") and trees.is_ours(value)

    def is_immutable_tree(self, value: Any) -> bool:
        return any(map(arrays.is_array, trees.nodes_in(value, in_objects=False)))

    def watch_step(self, given: Mapping[str, Any]) -> Callable[[], None]:
        return stale.Watch(given)

    @functools.cached_property
    def tensors(self) -> Tensors:
        return arrays

    def plain_form(self, tree: Any) -> tuple[str, Any] | None:
        return trees.plain_form(tree)

    def twin_of(self, tree: Any, label: str) -> Opened | None:
        return trees.twin_of(tree, label)

    def decode_value(self, tag: str, node: Any) -> Any:
        return trees.key_from(node)

    def reach(self, tensor: Any, dtype: str, label: str, buffers: Buffers, access: Access) -> Any:
        return arrays.reach(tensor, dtype, label)

    def declares_replicas(self, tensor: Any) -> bool:
        return not tensor.is_fully_addressable

    def trace(self, function: Callable[[Any], Any], kinds: Mapping[str, Kind]) -> Any:
        from tiepoint._adapters.jax import tracing

        return tracing.trace(function, kinds)

    def read_orbax(self, items: Mapping[str, Path], model_key: str | None) -> tuple[Any, Any]:
        from tiepoint._adapters.jax import orbax

        return orbax.read(items, model_key)


FRAMEWORK = _Jax()
