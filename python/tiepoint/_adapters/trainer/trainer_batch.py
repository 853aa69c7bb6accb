"""The global batch of a Trainer, and of a checkpoint that does not record it."""

from __future__ import annotations

import contextlib
import json
import math
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tiepoint import Checkpointer, Error, Loaded, Reader
from tiepoint._adapters.trainer.stock_folders import ARGUMENTS_FILE, STATE_FILE
from tiepoint._importers import pickles


class Batch(NamedTuple):
    """With accelerate's `split_batches` the ranks share one batch, and so count as one."""

    per_device: int
    accumulation: int
    ranks: int

    @property
    def total(self) -> int:
        return math.prod(self)

    def __str__(self) -> str:
        return (
            f"{self.total} (per-device batch {self.per_device} x accumulation {self.accumulation} "
            f"x ranks {self.ranks})"
        )


def of_trainer(trainer: Any) -> Batch:
    size, accumulation = trainer._train_batch_size, trainer.args.gradient_accumulation_steps
    ranks = trainer.get_total_train_batch_size(trainer.args) // (size * accumulation)
    return Batch(size, accumulation, 1 if trainer.accelerator.split_batches else ranks)


def of_checkpoint(
    source: Checkpointer | Reader, found: Loaded, state: Mapping[str, Any], trainer: Any
) -> Batch | None:
    """Of one that release 1 or 2 has saved, or that was imported. None if it cannot be known."""
    # The arguments may be missing, or laid out in an unknown way.
    with contextlib.suppress(Error, AttributeError, LookupError, TypeError, ValueError):
        arguments = json.loads(source.read_file(found.info, "training_args.json"))
        batch = from_arguments(arguments, state, found.info.world_size)
        if (total := found.extra.get("global_batch")) is not None:
            ranks, rest = divmod(total, batch.per_device * batch.accumulation)
            return Batch(total, 1, 1) if rest else batch._replace(ranks=ranks)
        # A model can be split by its own plan, of which the arguments say nothing.
        if arguments.get("parallelism_config") or trainer.get_tp_size() == 1:
            return batch
    return None


def from_arguments(arguments: Mapping[str, Any], state: Mapping[str, Any], ranks: int) -> Batch:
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
    return Batch(batch, arguments["gradient_accumulation_steps"], ranks)


def of_stock_folder(folder: Path) -> Batch | None:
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
