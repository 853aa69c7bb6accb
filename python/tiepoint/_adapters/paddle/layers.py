"""PaddlePaddle's layers."""

from __future__ import annotations

import copy
import sys
from collections.abc import Hashable
from typing import Any

from tiepoint._adapters.paddle import tensors as paddle_tensors
from tiepoint._core.model import Model
from tiepoint._core.state import NeedsFloat32
from tiepoint._errors import LayoutError, UsageError


class Layer(Model):
    """A layer, under DataParallel or fleet's wrappers too, which leave its names alone."""

    def __init__(self, layer: Any) -> None:
        wrapper = layer
        while hasattr(layer, "_layers") and type(layer).__module__.startswith("paddle.distributed"):
            if type(layer).__name__.startswith("GroupSharded"):
                break
            layer = layer._layers
        if type(layer).__name__.startswith("GroupSharded"):
            raise UsageError("Paddle's sharding stages 2 and 3 are not supported; use stage 1")
        self._layer = layer
        # These are the layer's own tensors, and no copies.
        adapter = getattr(layer, "get_trainable_state_dict", None)
        state_dict = dict(adapter() if adapter else layer.state_dict())
        super().__init__(state_dict, file_stem="peft_model" if adapter else "")
        buffers = set(map(id, layer.buffers()))
        self.buffers = {name for name, value in self.tensors.items() if id(value) in buffers}
        if isinstance(wrapper, sys.modules["paddle"].DataParallel):
            self.replicas = set(self.tensors)
            self.replica_group = getattr(wrapper.group, "nranks", 0)
        for name, value in self.tensors.items():
            if getattr(value, "is_distributed", False) is True:
                raise LayoutError(
                    f"{name!r} is cut by tensor parallelism, and Paddle does not record how; give "
                    "a state_dict with a tiepoint.Shard for it"
                )

    def identity(self, value: Any) -> Hashable:
        return id(value)

    def rewritten_by_forward(self) -> None:
        return None

    def needs_float32(self) -> dict[str, NeedsFloat32]:
        """As PaddleNLP's from_pretrained has it."""
        words = getattr(self._layer, "_keep_in_fp32_modules", None) or ()
        names = [name for name in self.tensors if any(word in name for word in words)]
        return dict.fromkeys(names, NeedsFloat32.ALWAYS)

    def attached_files(self, *, untied: bool) -> dict[str, bytes]:
        base = getattr(sys.modules.get("paddlenlp.transformers"), "PretrainedModel", None)
        if base is None or not isinstance(self._layer, base):
            return {}
        config = copy.deepcopy(self._layer.config)
        config.architectures = [type(self._layer).__name__]
        if parameters := self._layer.parameters():
            config.dtype = paddle_tensors.dtype_name(parameters[0].dtype)
        return {"config.json": config.to_json_string(saving_file=True).encode()}

    def check_retie(self, names: list[str]) -> None:
        raise UsageError("retie=True does not work on Paddle's layers; tie them before loading")
