"""What a torchtitan job saves and loads, as the arguments of a Checkpointer."""

from __future__ import annotations

import functools
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torchtitan.components.checkpointer.base import EMA, LR_SCHEDULER, OPTIMIZER, TRAIN_STATE

import tiepoint
from tiepoint._adapters.torch.tensors import dtype_name
from tiepoint._loop import generators
from tiepoint._loop.steps import RANDOM_KEY
from tiepoint.integration import warn

# Those of the Hugging Face assets that describe a model and its tokenizer.
_ASSET_SUFFIXES = (".jinja", ".json", ".model", ".py", ".tiktoken", ".txt")
_OF_OTHER_WEIGHTS = (".index.json", "tiepoint.json")


class Contents:
    """`parts` are the keywords with which torchtitan builds a manager."""

    def __init__(self, parts: Mapping[str, Any], for_save: Mapping[str, Any], rank: int) -> None:
        self.model = parts["model_parts"]
        self._optimizers = parts["optimizers"]
        self._ema = parts["ema"]
        self._others = {**parts["extra_states"], LR_SCHEDULER: parts["lr_schedulers"]}
        self._rank = rank
        self._for_save = dict(for_save)
        self._config: dict[str, Any] | None = None
        adapter = parts["sd_adapter"]
        if adapter is not None and self._for_save.get("names", "published") == "published":
            self._publish_with(adapter)

    def _publish_with(self, adapter: Any) -> None:
        if any(".lora_" in name for part in self.model for name, _ in part.named_parameters()):
            warn(
                "torchtitan has no Hugging Face names for LoRA's weights, so the files keep its "
                'own names. Pass options={"names": "memory"} to accept that'
            )
            return
        self._for_save["names"] = adapter.to_hf
        folder = Path(adapter.hf_assets_path or "")
        assets = sorted(folder.iterdir()) if adapter.hf_assets_path and folder.is_dir() else []
        files = {
            path.name: path
            for path in assets
            if path.name.endswith(_ASSET_SUFFIXES)
            and not (path.name.endswith(_OF_OTHER_WEIGHTS) or path.name.startswith("."))
            and path.is_file()
        }
        if (config := files.pop("config.json", None)) is not None:
            self._config = _unquantized_config(config)
        elif self._rank == 0:
            warn(
                f"hf_assets_path, {adapter.hf_assets_path!r}, has no config.json, so "
                "from_pretrained will not open the checkpoints by itself; put the model's there"
            )
        if self._rank == 0:
            self._for_save["files"] = {name: path.read_bytes() for name, path in files.items()}

    def to_save(self, dtype: str | None, model_only: bool) -> dict[str, Any]:
        arguments = self._for_save | {"model": self.model, "dtype": dtype}
        if self._config is not None and dtype is not None:
            arguments["config"] = self._config
        elif self._config is not None and self._rank == 0:
            # from_pretrained casts every weight to the config's dtype.
            dtypes = (parameter.dtype for part in self.model for parameter in part.parameters())
            widest = dtype_name(functools.reduce(torch.promote_types, dtypes))
            keys = [key for key in ("dtype", "torch_dtype") if key in self._config]
            arguments["config"] = self._config | dict.fromkeys(keys, widest)
        if model_only:
            return arguments
        extra = self._others | {RANDOM_KEY: tiepoint.PerRank(generators.capture())}
        # Its count of tokens is each rank's own, and torchtitan keeps one of them too.
        if self._rank != 0:
            extra.pop(TRAIN_STATE, None)
        if self._ema is not None:
            extra[EMA] = self._ema.state_dict()
        return arguments | {"optimizer": list(self._optimizers), "extra": extra}

    def load(
        self,
        checkpointer: tiepoint.Checkpointer,
        name: str | tiepoint.Info,
        without: Collection[str],
    ) -> None:
        with checkpointer.preparing():
            keys = {*self._others, OPTIMIZER, *(() if self._ema is None else [EMA])}
            if unknown := sorted(set(without) - keys):
                raise tiepoint.UsageError(
                    f"exclude_from_loading has {unknown[0]!r}, which is none of {sorted(keys)}"
                )
            random: tiepoint.PerRank[Any] = tiepoint.PerRank(None, on_resize="keep")
            extra = {key: one for key, one in self._others.items() if key not in without}
            extra[RANDOM_KEY] = random
            if self._ema is not None and EMA not in without:
                # As a dict, so that a pipeline's stage reads only its own.
                extra[EMA] = self._ema.state_dict()
        optimizers = None if OPTIMIZER in without else list(self._optimizers)
        found = checkpointer.load(name, self.model, optimizer=optimizers, extra=extra)
        generators.restore(random.value or {}, found.info.step or 0)
        if self._ema is not None:
            self._ema.load_state_dict(extra.get(EMA, {}))

    def load_model(self, checkpointer: tiepoint.Checkpointer, name: str | tiepoint.Info) -> None:
        checkpointer.load(name, self.model, cast=True)
        if self._ema is not None:
            self._ema.load_state_dict({})  # It then starts from the weights.


def _unquantized_config(path: Path) -> dict[str, Any]:
    """The published model may be quantized, and the one in training is not."""
    try:
        config = dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise tiepoint.UsageError(f"{str(path)!r} is not a JSON object: {error}") from None
    config.pop("quantization_config", None)
    return config
