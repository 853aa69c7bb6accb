"""What the core asks of PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from tiepoint._adapters.torch import subclasses, tensors as torch_tensors
from tiepoint._core import tree
from tiepoint._core.assembly import Kind
from tiepoint._core.frameworks import Access, Buffers, Framework, Generator, SteadyTensors, Tensors
from tiepoint._core.model import not_a_model
from tiepoint._shard import Shape


def _stages_of(model: Any) -> list[Any]:
    given = list(model) if isinstance(model, (list, tuple)) else [model]
    # A PipelineStage holds its module as `submod`.
    return [s if isinstance(s, torch.nn.Module) else getattr(s, "submod", s) for s in given]


class _Torch(Framework):
    def is_tensor_class(self, kind: type) -> bool:
        return issubclass(kind, torch.Tensor)

    def describe_model(self, model: Any) -> Any:
        stages = _stages_of(model)
        others = [stage for stage in stages if not isinstance(stage, torch.nn.Module)]
        if len(others) == len(stages):
            return None
        if others:
            raise not_a_model(others[0])
        from tiepoint._adapters.torch.stages import Stage
        from tiepoint._adapters.transformers.pretrained import class_for

        trees = list(map(Stage, stages))
        return class_for(trees)(trees)

    def imprint(self, model: Any, optimizers: list[Any]) -> Any:
        given: Any
        if isinstance(model, dict):
            given, is_ours = model, isinstance(next(iter(model.values()), None), torch.Tensor)
        else:
            given = _stages_of(model)
            is_ours = bool(given) and all(isinstance(stage, torch.nn.Module) for stage in given)
        if not is_ours:
            return None
        from tiepoint._adapters.torch import imprints

        return imprints.of(given, optimizers)

    def optimizer_adapter(self, optimizer: Any, *, for_loading: bool) -> Any:
        from tiepoint._adapters.torch import optimizer_load, optimizer_save

        return optimizer_load if for_loading else optimizer_save

    def encode_value(self, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return tree.tagged(tree.TORCH_DTYPE, torch_tensors.dtype_name(value))
        if isinstance(value, torch.Size):
            return tree.tagged(tree.TORCH_SIZE, list(value))
        if isinstance(value, torch.device):
            return tree.tagged(tree.TORCH_DEVICE, str(value))
        if isinstance(value, torch.Generator):
            state = torch_tensors.to_bytes(value.get_state())
            return tree.tagged(tree.TORCH_GENERATOR, [value.device.type, state])
        return None

    def generator_tag(self, value: Any) -> str | None:
        return tree.TORCH_GENERATOR if type(value) is torch.Generator else None

    @functools.cached_property
    def tensors(self) -> Tensors:
        return torch_tensors

    def decode_value(self, tag: str, node: Any) -> Any:
        if tag == tree.SPARSE:
            return torch_tensors.from_sparse_parts(*node)
        if tag == tree.TORCH_DEVICE:
            return torch.device(node)
        if tag == tree.TORCH_GENERATOR:
            state = torch_tensors.from_bytes(node[1], "uint8", (len(node[1]),))
            return torch.Generator(node[0]).set_state(state)
        return torch.Size(node) if tag == tree.TORCH_SIZE else torch_tensors.dtype_named(node)

    def reach(self, tensor: Any, dtype: str, label: str, buffers: Buffers, access: Access) -> Any:
        from tiepoint._adapters.torch.devices import DeviceBuffers

        return buffers.of(DeviceBuffers).reach(tensor, dtype, label, access)

    def steady_tensors(self) -> SteadyTensors:
        from tiepoint._adapters.torch import steady

        return steady.SteadyTensors()

    def missing_state(self, optimizer: Any) -> Iterable[Any]:
        from tiepoint._adapters.torch import steady

        return steady.missing_state(optimizer)

    def shield_workers(self, signals: Sequence[int]) -> None:
        from tiepoint._adapters.torch import loader_workers

        loader_workers.shield(signals)

    def generators(self) -> dict[str, Generator]:
        from tiepoint._adapters.torch import generators

        return generators.in_use()

    def before_step(self, optimizer: Any, callback: Callable[[], None]) -> Callable[[], None]:
        from tiepoint._adapters.torch import steady

        return steady.before_step(optimizer, callback)

    def trace(self, function: Callable[[Any], Any], kinds: Mapping[str, Kind]) -> Any:
        from tiepoint._adapters.torch import stand_ins

        return stand_ins.trace(function, kinds)

    def publish_stored(
        self, config: Any, kinds: Any, tied: Any
    ) -> tuple[dict[str, Any], dict[str, str]]:
        from tiepoint._adapters.transformers import names

        return names.publish_stored(config, kinds, tied)

    def sparse_parts(self, tensor: Any) -> list[Any] | None:
        return torch_tensors.sparse_parts(tensor) if torch_tensors.is_sparse(tensor) else None

    def traits_of(self, tensor: Any) -> dict[str, Any]:
        is_plain = type(tensor) in torch_tensors.PLAIN_TYPES and tensor.layout is torch.strided
        strides = torch_tensors.odd_strides(tensor) if is_plain else None
        return {} if strides is None else {"strides": strides}

    def with_traits(self, tensor: Any, traits: Any) -> Any:
        if "strides" not in traits:
            return tensor
        return torch.empty_strided(
            tensor.shape, traits["strides"], dtype=tensor.dtype, device="cpu"
        )

    def float32_stored(self, config: Any, shapes: Any, dtype: str) -> list[str] | None:
        from tiepoint._adapters.transformers import float32

        return float32.of_stored(config, shapes, dtype)

    def inner_tensors(self, tensor: Any) -> dict[str, Any] | None:
        return subclasses.inner_tensors(tensor)

    def declares_replicas(self, tensor: Any) -> bool:
        return torch_tensors.is_dtensor(tensor)

    def has_shape(self, tensor: Any, shape: Shape) -> bool:
        return not torch.nn.parameter.is_lazy(tensor) and tensor.shape == shape

    def mark_written(self, tensors: list[Any]) -> None:
        torch.autograd.graph.increment_version(tensors)

    def is_meta(self, tensor: Any) -> bool:
        return torch_tensors.is_meta(tensor)

    def allocate_like(self, tensor: Any, device: Any = None) -> Any:
        return torch_tensors.allocate_like(tensor, device=device)

    def install(self, placeholder: Any, value: Any) -> None:
        torch_tensors.install(placeholder, value)

    def sharded_device(self, tensor: Any) -> Any:
        return torch_tensors.device_of(tensor) if torch_tensors.is_dtensor(tensor) else None


FRAMEWORK = _Torch()
