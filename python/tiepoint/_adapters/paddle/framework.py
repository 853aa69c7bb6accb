"""What the core asks of PaddlePaddle."""

from __future__ import annotations

import functools
from typing import Any

import paddle

from tiepoint._core.frameworks import Access, Buffers, Framework, Generator, Tensors, libraries_of


class _Paddle(Framework):
    def is_tensor_class(self, kind: type) -> bool:
        return issubclass(kind, paddle.Tensor)

    def describe_model(self, model: Any) -> Any:
        if not isinstance(model, paddle.nn.Layer):
            return None
        from tiepoint._adapters.paddle.layers import Layer

        return Layer(model)

    def optimizer_adapter(self, optimizer: Any, *, for_loading: bool) -> Any:
        if not libraries_of(optimizer) & {"paddle", "paddlenlp"}:
            return None
        from tiepoint._adapters.paddle import optimizers

        return optimizers

    def generators(self) -> dict[str, Generator]:
        from tiepoint._adapters.paddle import generators

        return generators.in_use()

    @functools.cached_property
    def tensors(self) -> Tensors:
        from tiepoint._adapters.paddle import tensors

        return tensors

    def reach(self, tensor: Any, dtype: str, label: str, buffers: Buffers, access: Access) -> Any:
        from tiepoint._adapters.paddle.tensors import IndirectTensor

        return IndirectTensor(tensor, dtype, label, for_writing=access is Access.WRITE)


FRAMEWORK = _Paddle()
