"""What the core asks of DeepSpeed."""

from __future__ import annotations

from typing import Any

import deepspeed

from tiepoint._core.frameworks import Framework, libraries_of


class _DeepSpeed(Framework):
    def describe_model(self, model: Any) -> Any:
        if not isinstance(model, deepspeed.DeepSpeedEngine):
            return None
        from tiepoint._adapters.deepspeed.engines import describe

        return describe(model)

    def optimizer_adapter(self, optimizer: Any, *, for_loading: bool) -> Any:
        if "deepspeed" not in libraries_of(optimizer) or not hasattr(optimizer, "optimizer"):
            return None
        from tiepoint._adapters.deepspeed import optimizers

        return optimizers


FRAMEWORK = _DeepSpeed()
