"""The plug-in that gives vLLM the load format and the weight transfer backend `tiepoint`."""

from __future__ import annotations

import logging

from tiepoint._core import versions as _versions
from tiepoint._errors import UsageError

__all__ = ["register"]


def register() -> None:
    """vLLM calls it once in each of its processes, wherever this package is installed."""
    import vllm

    try:
        _versions.require(vllm)
    except UsageError as error:  # It must not stop a server that has no use for us.
        logging.getLogger("tiepoint").warning("vLLM has no load format 'tiepoint': %s", error)
        return
    from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
    from vllm.model_executor.model_loader import register_model_loader

    from tiepoint._adapters.vllm.loader import Loader

    register_model_loader("tiepoint")(Loader)
    WeightTransferEngineFactory.register_engine(
        "tiepoint", "tiepoint._adapters.vllm.updates", "Engine"
    )
