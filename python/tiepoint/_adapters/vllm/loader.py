"""A server's first load."""

from __future__ import annotations

import copy
import time
import weakref
from collections.abc import Iterator
from typing import Any

from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from tiepoint._adapters.vllm.source import agreed_weights
from tiepoint._shard import Shape

# For each model that has been loaded: the shapes that it took, by name.
SHAPES: weakref.WeakKeyDictionary[Any, dict[str, Shape]] = weakref.WeakKeyDictionary()


class Loader(DefaultModelLoader):  # type: ignore[misc]
    """It reads the model's own path, or the extra config's `checkpoint`."""

    def __init__(self, load_config: Any) -> None:
        load_config = copy.copy(load_config)
        load_config.model_loader_extra_config = dict(load_config.model_loader_extra_config)
        self._checkpoint = load_config.model_loader_extra_config.pop("checkpoint", None)
        super().__init__(load_config)

    def download_model(self, model_config: Any) -> None:
        """The weights are streamed."""

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, Any]]:
        self.counter_before_loading_weights = time.perf_counter()
        shapes = SHAPES[model] = {}
        for name, tensor in agreed_weights(self._checkpoint or model_config.model):
            shapes[name] = tuple(tensor.shape)
            yield name, tensor
