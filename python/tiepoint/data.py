"""A data loader for PyTorch that resumes on any number of ranks, with any batch size.

An epoch is one order of all samples. Each step takes the next stretch of that order and deals it
to the ranks in turn, so a single position says where the whole job is.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import math
import random
import struct
import types
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch.utils import data as _torch_data

from tiepoint._core import arguments as _arguments
from tiepoint._errors import LayoutError, UsageError
from tiepoint._launch.job import identify

__all__ = ["Loader"]

_INT64_MAX = 2**63 - 1
_UINT64_MAX = 2**64 - 1


class Loader:
    """PyTorch's DataLoader over one global order, which depends on `seed` and the epoch alone.

    Put it into `extra`. Each sample then comes once in an epoch, with the same augmentation,
    whatever ranks, batch size and workers follow a resume. Only one thread may use it.

    Args:
        dataset: Has a length and takes indices. It is the whole dataset, on every rank.
        batch_size: For each rank. None gives single samples.
        seed: Decides the order, and the random numbers that the dataset and `collate_fn` draw from
            the global generators. It is the same on all ranks.
        rank, world_size: The data-parallel place. By default they are the launcher's.
        options: DataLoader's others, such as `num_workers` and `pin_memory`.
    """

    # Lightning reads it from whatever has a `sampler`.
    batch_sampler = None

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool = False,
        *,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        drop_last: bool = False,
        collate_fn: Callable[[Any], Any] | None = None,
        worker_init_fn: Callable[[int], None] | None = None,
        **options: Any,
    ) -> None:
        _refuse_other_orders(dataset, options)
        launch = identify(rank, world_size)
        is_batched = batch_size is not None
        size = _arguments.integer(batch_size, "batch_size", 1, _INT64_MAX) if is_batched else 1
        if collate_fn is None:
            collate_fn = _torch_data.default_collate if is_batched else _torch_data.default_convert
        seed = _arguments.integer(seed, "seed", 0, _UINT64_MAX)
        self._order = _Order(len(dataset), seed, bool(shuffle))
        self._place = _Place(len(dataset), size, launch.rank, launch.world_size, bool(drop_last))
        self._source = _Source(dataset, self._order, is_batched, collate_fn, worker_init_fn)
        self._options = options
        self._stock = self._new_stock()
        # Whenever there is one, its next batch is that at self._place.
        self._batches: Iterator[Any] | None = None
        self._epochs_ended = 0
        # Whether the place is a loaded one, from which no batch has been taken yet.
        self._is_loaded = False

    @property
    def dataset(self) -> Any:
        return self._source.dataset

    @property
    def batch_size(self) -> int | None:
        return self._place.batch_size if self._source.is_batched else None

    @property
    def world_size(self) -> int:
        return self._place.world_size

    @property
    def batches_left(self) -> int:
        """How many this rank has yet to get in the current epoch."""
        return self._place.batches_in(self._place.length - self._place.samples)

    @property
    def epoch(self) -> int:
        """Counts from 0. An epoch ends with the loop that takes its last batch, or else when
        another batch is asked for."""
        return self._place.epoch

    @property
    def sampler(self) -> Any:
        """Has only `set_epoch`, which Lightning and many a loop look for there."""
        return types.SimpleNamespace(set_epoch=self.set_epoch)

    def __len__(self) -> int:
        """The number of batches that each rank gets in a whole epoch."""
        return self._place.batches_in(self._place.length)

    def __iter__(self) -> Iterator[Any]:
        """Gives the rest of the epoch."""
        # next() may have taken the last batch, or a loop that is still held.
        self._end_epoch_if_spent()
        # A call of next() within the loop may end the epoch.
        ended = self._epochs_ended
        try:
            while self._epochs_ended == ended:
                if self._place.positions():
                    yield self._take()
                else:
                    self._end_epoch()
        finally:
            # A loop that counts its batches never asks for one more.
            if self._epochs_ended == ended:
                self._end_epoch_if_spent()

    def next(self) -> Any:
        """Gives the next batch, from the next epoch if this one has none left."""
        if not self._place.positions():
            self._end_epoch()
        return self._take()

    def set_epoch(self, epoch: int) -> None:
        """Goes to the start of `epoch`, but not back from a position that has just been loaded."""
        epoch = _arguments.integer(epoch, "epoch", 0, _INT64_MAX)
        if not self._is_loaded or epoch > self._place.epoch:
            self._move(epoch, 0)

    def state_dict(self) -> dict[str, int]:
        """The epoch, how many of its samples all ranks have been handed, and what fixes the order.
        It is equal on all ranks that have taken equally many batches."""
        place = self._place
        return {"epoch": place.epoch, "samples": place.samples, **dataclasses.asdict(self._order)}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Drops what was prefetched. A loop over the loader goes on from the loaded position."""
        self._tiepoint_check_state(state)
        self._move(int(state["epoch"]), int(state["samples"]), is_loaded=True)

    def _tiepoint_check_state(self, state: Any) -> None:
        """A Checkpointer's load calls this before it changes anything."""
        keys = self.state_dict().keys()
        if not isinstance(state, Mapping) or state.keys() != keys:
            found = list(state) if isinstance(state, Mapping) else type(state).__name__
            raise LayoutError(f"a Loader's state has the keys {list(keys)}, not {found}")
        for key, own in dataclasses.asdict(self._order).items():
            if state[key] != own:
                what = "the dataset's length" if key == "length" else key
                raise LayoutError(
                    f"{what} is {own!r}, but was {state[key]!r} when the Loader was saved, so the "
                    "saved position is in another order; change it back, or leave the Loader out "
                    "of this load to start the data anew"
                )
        _arguments.integer(state["epoch"], "a Loader's epoch", 0, _INT64_MAX)
        _arguments.integer(state["samples"], "a Loader's samples", 0, self._order.length)

    def _new_stock(self) -> _torch_data.DataLoader[Any]:
        # Nothing in it refers to this object, so the workers end as soon as that is dropped.
        try:
            return _torch_data.DataLoader(
                self._source,
                batch_size=None,
                sampler=self._place,
                collate_fn=_unchanged,
                worker_init_fn=self._source.start_worker,
                # Without one, each of its iterators would draw from the global generator.
                generator=torch.Generator(),
                **self._options,
            )
        except (TypeError, ValueError) as error:
            raise UsageError(f"PyTorch's DataLoader refuses the options: {error}") from None

    def _start(self) -> Iterator[Any]:
        place = self._place
        if len(self.dataset) != place.length:
            raise UsageError(
                f"the dataset's length is {len(self.dataset)}, but was {place.length} when the "
                "Loader was made; make a new Loader"
            )
        words = _hash(self._order.seed, place.epoch, "workers", place.samples, place.rank)
        self._stock.generator.manual_seed(words[0])
        # It draws the workers' seed on the default device, which must be the generator's.
        with torch.device("cpu"):
            return iter(self._stock)

    def _take(self) -> Any:
        try:
            if self._batches is None:
                self._batches = self._start()
            batch = next(self._batches)
        except BaseException as error:
            # DataLoader would skip the batch, and its workers may be dead, so the next call starts
            # afresh. The traceback would keep the old workers running.
            getattr(self._batches, "_shutdown_workers", lambda: None)()
            self._batches, self._stock = None, self._new_stock()
            if isinstance(error, StopIteration):
                raise UsageError("the dataset or collate_fn raised StopIteration") from error
            raise
        self._place.advance()
        self._is_loaded = False
        return batch

    def _move(self, epoch: int, samples: int, *, is_loaded: bool = False) -> None:
        self._batches, self._is_loaded = None, is_loaded
        self._place.epoch, self._place.samples = epoch, samples

    def _end_epoch(self) -> None:
        self._move(self._place.epoch + 1, 0)
        self._epochs_ended += 1

    def _end_epoch_if_spent(self) -> None:
        """A loaded end was saved within a loop. That loop is run again, with no batches, so that
        the code after it runs."""
        if not self._is_loaded and not self._place.positions():
            self._end_epoch()


def _refuse_other_orders(dataset: Any, options: dict[str, Any]) -> None:
    """Also takes those of the refused options that have their defaults out of `options`."""
    if isinstance(dataset, _torch_data.IterableDataset):
        raise UsageError(
            f"{type(dataset).__name__} is an IterableDataset, and a Loader needs indices; give the "
            "stream a state_dict() and save it in a tiepoint.PerRank"
        )
    if not isinstance(dataset, Sized) or not hasattr(dataset, "__getitem__"):
        raise UsageError(
            f"a Loader's dataset needs __len__ and __getitem__, unlike {type(dataset).__name__}"
        )
    for name in ("sampler", "batch_sampler", "generator"):
        if options.pop(name, None) is not None:
            raise UsageError(f"a Loader takes no {name}, since shuffle= and seed= decide its order")
    if not options.pop("in_order", True):
        raise UsageError("a Loader refuses in_order=False, since its state is a place in the order")


@dataclasses.dataclass
class _Place:
    """Where the job is, and this rank's share of each step. It is the DataLoader's sampler."""

    length: int
    batch_size: int
    rank: int
    world_size: int
    drop_last: bool
    epoch: int = 0
    samples: int = 0

    def __post_init__(self) -> None:
        if self.length < self._smallest_step():
            batches = f"batch_size={self.batch_size}, drop_last=True and " if self.drop_last else ""
            raise UsageError(
                f"the dataset has {self.length} samples, but with {batches}"
                f"world_size={self.world_size} an epoch needs at least {self._smallest_step()}"
            )

    def _smallest_step(self) -> int:
        return self.world_size * (self.batch_size if self.drop_last else 1)

    def batches_in(self, samples: int) -> int:
        """How many each rank gets from the last `samples` of an epoch."""
        whole, rest = divmod(samples // self.world_size, self.batch_size)
        return whole + bool(rest and not self.drop_last)

    def positions(self) -> range:
        """Those in the epoch's order of this rank's next batch. None are left at its end."""
        left = self.length - self.samples
        if left < self._smallest_step():
            return range(0)
        end = self.samples + min(self.batch_size, left // self.world_size) * self.world_size
        return range(self.samples + self.rank, end, self.world_size)

    def advance(self) -> None:
        self.samples += len(self.positions()) * self.world_size

    def __iter__(self) -> Iterator[tuple[int, range]]:
        # Prefetching moves only a copy.
        ahead = dataclasses.replace(self)
        while positions := ahead.positions():
            yield ahead.epoch, positions
            ahead.advance()


@dataclasses.dataclass(frozen=True)
class _Order:
    """Which sample is at which position. Checkpoints hold positions, so this must never change."""

    length: int
    seed: int
    shuffle: bool

    def indices(self, epoch: int, positions: range) -> list[int]:
        if not self.shuffle:
            return list(positions)
        keys = _hash(self.seed, epoch, "order")
        # A smaller square would make some orders of a tiny dataset likelier than others.
        side = max(math.isqrt(self.length - 1) + 1, 8)
        return [self._shuffled(position, keys, side) for position in positions]

    def _shuffled(self, index: int, keys: tuple[int, ...], side: int) -> int:
        """A Feistel network permutes the cells of a square, and needs no table. Repeating it until
        the cell is one of the dataset's permutes just those."""
        while True:
            row, column = divmod(index, side)
            for key in keys:
                mixed = (column ^ key) * 0x9E3779B97F4A7C15 & _UINT64_MAX
                mixed = (mixed ^ mixed >> 32) * 0xBF58476D1CE4E5B9 & _UINT64_MAX
                row, column = column, (row + (mixed ^ mixed >> 32)) % side
            index = row * side + column
            if index < self.length:
                return index


@dataclasses.dataclass(eq=False)
class _Source(_torch_data.Dataset[Any]):
    """The dataset that the DataLoader sees, whose items are whole batches. Workers get a copy."""

    dataset: Any
    order: _Order
    is_batched: bool
    collate: Callable[[Any], Any]
    worker_init: Callable[[int], None] | None

    def start_worker(self, number: int) -> None:
        # The caller's code looks for its own dataset there, and the record is read-only.
        object.__setattr__(_torch_data.get_worker_info(), "dataset", self.dataset)
        if self.worker_init is not None:
            self.worker_init(number)

    def __getitem__(self, batch: tuple[int, range]) -> Any:
        epoch, positions = batch
        indices = self.order.indices(epoch, positions)
        seed_for = functools.partial(_seed_generators, self.order.seed, epoch)
        with _generators_kept():
            if self.is_batched and _reads_batches(self.dataset):
                seed_for("samples", *indices)
                samples = self.dataset.__getitems__(list(indices))
            else:
                samples = []
                for index in indices:
                    seed_for("samples", index)
                    samples.append(self.dataset[index])
            seed_for("collate", *indices)
            return self.collate(samples if self.is_batched else samples[0])


def _reads_batches(dataset: Any) -> bool:
    """PyTorch's wrappers have __getitems__ only to pass it on. It should not cost the datasets
    within them a seed for each sample."""
    method = getattr(dataset, "__getitems__", None)
    function = getattr(method, "__func__", None)
    if function is _torch_data.Subset.__getitems__:
        return _reads_batches(dataset.dataset)
    if function is _torch_data.StackDataset.__getitems__:
        parts = dataset.datasets
        return any(map(_reads_batches, parts.values() if isinstance(parts, dict) else parts))
    return bool(method)


def _unchanged(batch: Any) -> Any:
    return batch


def _hash(*words: int | str) -> tuple[int, ...]:
    """Eight numbers of 64 bits, which are the same on every machine and with every library."""
    return struct.unpack("<8Q", hashlib.blake2b(" ".join(map(str, words)).encode()).digest())


def _seed_generators(*words: int | str) -> None:
    # All three are Mersenne Twisters, so one seed would give them related numbers.
    seeds = _hash(*words)
    random.seed(seeds[0])
    np.random.seed(seeds[1] >> 32)
    # torch.manual_seed would seed the accelerators too.
    torch.default_generator.manual_seed(seeds[2])


@contextlib.contextmanager
def _generators_kept() -> Iterator[None]:
    states = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
