"""The global batch of checkpoints that do not record it: release 1's and the stock Trainer's."""

from __future__ import annotations

import contextlib
import json
import math
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tiepoint._adapters.trainer.stock_folders import ARGUMENTS_FILE, STATE_FILE
from tiepoint._errors import Error

# What comes of arguments that are missing, or laid out in an unknown way.
UNKNOWN = (Error, AttributeError, LookupError, TypeError, ValueError)


class _Object:
    """Stands for an object of any class, and keeps its attributes."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return type("Object", (_Object,), {})


def from_arguments(arguments: Mapping[str, Any], state: Mapping[str, Any], ranks: int) -> int:
    batch = arguments["per_device_train_batch_size"]
    # The state's figure is that of the run's first launch, so it serves only where it must.
    first = state.get("train_batch_size") or batch
    if arguments.get("auto_find_batch_size"):
        batch = first
    elif "_n_gpu" in arguments:
        batch *= max(arguments["_n_gpu"], 1)
    elif ranks == 1 and not arguments.get("use_cpu") and first % batch == 0:
        batch = first  # One process may have driven several GPUs.
    sizes = _fields(arguments.get("parallelism_config"))
    ranks //= math.prod(sizes.get(f"{kind}_size") or 1 for kind in ("tp", "cp", "sp"))
    if _fields(arguments.get("accelerator_config")).get("split_batches"):
        ranks = 1
    return int(batch * arguments["gradient_accumulation_steps"] * ranks)


def of_stock_folder(folder: Path) -> int | None:
    """None if it cannot be known. No code of the pickled arguments is run."""
    # A damaged pickle can raise anything, and the stock Trainer resumes without this one.
    with contextlib.suppress(Exception), zipfile.ZipFile(folder / ARGUMENTS_FILE) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        arguments = _fields(_Unpickler(archive.open(name)).load())
        ranks = _fields(arguments["distributed_state"])["num_processes"]
        return from_arguments(arguments, json.loads((folder / STATE_FILE).read_bytes()), ranks)
    return None


def _fields(value: Any) -> Mapping[str, Any]:
    fields: Mapping[str, Any] = value if isinstance(value, dict) else value.state if value else {}
    return fields
