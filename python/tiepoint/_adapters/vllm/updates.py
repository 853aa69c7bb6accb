"""New weights for a running server. They are read twice, to check all of them in bounded memory."""

from __future__ import annotations

import dataclasses
import logging
import os
from typing import Any

from vllm.distributed.weight_transfer import base
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.model_executor.model_loader import reload

import tiepoint
from tiepoint._adapters.vllm.loader import SHAPES
from tiepoint._adapters.vllm.source import Weights, agreed_weights
from tiepoint._errors import listing


@dataclasses.dataclass
class _Offer(base.WeightTransferInitInfo):  # type: ignore[misc]
    checkpoint: str


@dataclasses.dataclass
class _Nothing(base.WeightTransferUpdateInfo):  # type: ignore[misc]
    pass


class Engine(base.WeightTransferEngine):  # type: ignore[misc]
    """`init_transfer_engine` checks a checkpoint and holds it, and `receive_weights` takes it."""

    init_info_cls = _Offer
    update_info_cls = _Nothing
    supports_draft_weight_update = False
    _checked: Weights | None = None

    def init_transfer_engine(self, init_info: _Offer) -> None:
        self.shutdown()
        try:
            self._checked = agreed_weights(init_info.checkpoint, self._check)
        except Exception:
            # vLLM 0.32 reads no answer after the first failure, and then takes those that are left
            # for answers to its next call.
            if self.parallel_config.rank == self.parallel_config.world_size - 1:
                raise

    def start_weight_update(self) -> None:
        pass

    def finish_weight_update(self) -> None:
        pass

    def shutdown(self) -> None:
        self._checked = None

    def update_weights(self, update_info: dict[str, Any]) -> None:
        if self.device.type != "cpu":
            super().update_weights(update_info)
            return
        # There is no accelerator to wait for.
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, update_info: _Nothing) -> None:
        weights, self._checked = self._checked, None
        if weights is None:
            raise tiepoint.UsageError(
                "no checkpoint has been accepted; give one to init_weight_transfer_engine before "
                "each update"
            )
        try:
            self._reload(weights)
        except BaseException:
            logging.getLogger("tiepoint").exception(
                "an update has failed after its check; ending the server, which would otherwise "
                "serve a mix of old and new weights"
            )
            os._exit(1)

    def _check(self, run: tiepoint.Reader, info: tiepoint.Info) -> None:
        if (served := SHAPES.get(self.model)) is None:
            raise tiepoint.UsageError(
                "an update is checked against the first load; start the server with --load-format "
                "tiepoint"
            )
        if info.diverged:
            raise tiepoint.UsageError(
                f"training had diverged in {info.name!r}, in {listing(info.diverged)}"
            )
        shapes = {name: tuple(tensor.shape) for name, tensor in run.weights(info)}
        if unlike := sorted({name for name, _ in shapes.items() ^ served.items()}):
            raise tiepoint.LayoutError(
                f"{info.name!r} is not of the model that is served: {listing(unlike)} are in only "
                "one of them, or differ in shape"
            )

    def _reload(self, weights: Weights) -> None:
        # On a CPU, layers compute from packed copies. vLLM makes those of a mixture again only if
        # it has no kernel, and never that of a head which is tied to the embedding.
        packing = list(self.model.modules()) if self.device.type == "cpu" else []
        for layer in packing:
            if hasattr(getattr(layer, "quant_method", None), "moe_kernel"):
                layer.quant_method.moe_kernel = None
        reload.initialize_layerwise_reload(self.model)
        self.model.load_weights(weights)
        reload.finalize_layerwise_reload(self.model, self.model_config)
        for layer in packing:
            if isinstance(getattr(layer, "quant_method", None), UnquantizedEmbeddingMethod):
                layer.quant_method.process_weights_after_loading(layer)
