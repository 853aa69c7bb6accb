"""The order in which a Trainer's loader gives the samples of an epoch, and how to skip some."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from accelerate import data_loader
from torch.utils import data
from transformers.trainer_pt_utils import LengthGroupedSampler

from tiepoint._adapters.trainer.trainer_batch import Batch

_FREE_SAMPLERS = (data.SequentialSampler, data_loader.SeedableRandomSampler)


class Order:
    """What is known of a loader that accelerate has prepared. Any other is taken to give the same
    samples in each step for as long as the global batch stays the same.

    Attributes:
        source: The sampler or the iterable dataset that decides the order, as far as it is known.
        depends_on: The members of a Batch with which the order may change. If there are none, the
            epoch is one sequence of samples that batches of any size cut up.
    """

    def __init__(self, loader: Any, batch: Batch, *, is_skipped_as_usual: bool) -> None:
        base: Any = getattr(loader, "base_dataloader", None)
        self._loader = self._holder = base
        self.source, self.depends_on = loader, {"total"}
        if base is None or not is_skipped_as_usual:
            return
        is_dispatched = isinstance(loader, data_loader.DataLoaderDispatcher)
        if isinstance(base.dataset, data.IterableDataset):
            is_shared_out = isinstance(base.dataset, data_loader.IterableDatasetShard)
            self._holder, self._field = base.dataset if is_shared_out else base, "dataset"
            self.source, size = self._holder.dataset, self._holder.batch_size
            # Workers take turns batch by batch, and accelerate may give each rank whole shards.
            self.depends_on |= {"per_device"} if base.num_workers > 1 else set()
            if not is_dispatched and hasattr(self.source, "n_shards"):
                self.depends_on.add("ranks")
            is_free = self.depends_on == {"total"}
        else:
            self._holder = getattr(base.batch_sampler, "batch_sampler", base.batch_sampler)
            if type(self._holder) is not data.BatchSampler:
                self.source = self._holder or loader
                return
            self.source, self._field, size = (
                self._holder.sampler,
                "sampler",
                self._holder.batch_size,
            )
            if isinstance(self.source, LengthGroupedSampler):  # It sorts by one rank's share.
                self.depends_on.add("ranks")
            # Where it dispatches these, accelerate skips the batches of only one rank.
            is_free = type(self.source) in _FREE_SAMPLERS and (
                not is_dispatched or batch.ranks == 1
            )
        if is_free and size == batch.per_device:
            self.depends_on = set()

    @contextlib.contextmanager
    def without_first(self, count: int) -> Iterator[None]:
        """Inside, the loader leaves out so many samples. The order must depend on nothing."""
        kind = _StreamRest if self._field == "dataset" else _Rest
        # A DataLoader refuses a new dataset by assignment.
        vars(self._holder)[self._field] = kind(self.source, count)
        try:
            yield
        finally:
            vars(self._holder)[self._field] = self.source
            self._loader._iterator = None  # A persistent worker has its own copy.


class _Rest:
    def __init__(self, whole: Any, start: int) -> None:
        self._whole, self._start = whole, start

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._whole, self._start, None)

    def __len__(self) -> int:
        return max(len(self._whole) - self._start, 0)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._whole, name)


class _StreamRest(_Rest, data.IterableDataset[Any]):
    pass
