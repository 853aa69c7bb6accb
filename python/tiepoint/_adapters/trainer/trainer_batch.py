"""The global batch of a checkpoint. Release 1's and the stock Trainer's do not record it."""

from __future__ import annotations

import contextlib
import json
import math
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tiepoint import Checkpointer, Error, Loaded, Reader
from tiepoint._adapters.trainer.stock_folders import ARGUMENTS_FILE, STATE_FILE
from tiepoint._importers import pickles


def of_checkpoint(
    source: Checkpointer | Reader, found: Loaded, state: Mapping[str, Any], trainer: Any
) -> int | None:
    """None if it cannot be known."""
    if "global_batch" in found.extra:
        return int(found.extra["global_batch"])
    # The arguments may be missing, or laid out in an unknown way.
    with contextlib.suppress(Error, AttributeError, LookupError, TypeError, ValueError):
        arguments = json.loads(source.read_file(found.info, "training_args.json"))
        # A model can be split by its own plan, of which the arguments say nothing.
        if arguments.get("parallelism_config") or trainer.get_tp_size() == 1:
            return from_arguments(arguments, state, found.info.world_size)
    return None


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
        arguments = _fields(pickles.records(archive.open(name)))
        ranks = _fields(arguments["distributed_state"])["num_processes"]
        return from_arguments(arguments, json.loads((folder / STATE_FILE).read_bytes()), ranks)
    return None


def _fields(value: Any) -> Mapping[str, Any]:
    fields: Mapping[str, Any] = value if isinstance(value, dict) else value.state if value else {}
    return fields
