"""What the core asks of accelerate."""

from __future__ import annotations

from typing import Any

from tiepoint._core import frameworks


class _Accelerate(frameworks.Framework):
    def optimizer_adapter(self, optimizer: Any, *, for_loading: bool) -> Any:
        if not type(optimizer).__module__.startswith("accelerate."):
            return None
        return frameworks.optimizer_adapter(optimizer.optimizer, for_loading=for_loading)

    def place_model(self, model: Any, device_map: Any, offload_folder: Any) -> Any:
        from tiepoint._adapters.accelerate.offload import Dispatch

        return Dispatch(model, device_map, offload_folder)


FRAMEWORK = _Accelerate()
