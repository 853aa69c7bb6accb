"""tiepoint.data.Loader, against a naive model of the job and against the stock DataLoader."""

import collections
import itertools
import multiprocessing
import os
import random
import signal
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import (
    ChainDataset,
    DataLoader,
    DistributedSampler,
    StackDataset,
    Subset,
    get_worker_info,
)

import tiepoint
from ranks import command, on_threads
from tiepoint.data import Loader

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*fork:DeprecationWarning", "ignore:This DataLoader will create", "ignore:'pin_memory'"
)


def draws():
    return random.gauss(0, 1), np.random.randn(), torch.randn(()).item()


class Augmented:
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return index, *draws()


class InBatches(Augmented):
    def __getitems__(self, indices):
        return [(index, len(indices), *draws()) for index in indices]


def noisy_collate(samples):
    return samples, draws()


def take(loader, count):
    return [loader.next() for _ in range(count)]


def at(loader, **position):
    loader.load_state_dict(loader.state_dict() | position)
    return loader


def generators():
    return random.getstate(), repr(np.random.get_state()), torch.get_rng_state().tolist()


@pytest.mark.parametrize("seed", range(40))
def test_any_series_of_resumes_deals_out_what_one_process_alone_would_see(seed):
    rng = random.Random(seed)
    dataset = Augmented(rng.randint(20, 70))
    common = {"shuffle": rng.random() < 0.8, "seed": seed, "collate_fn": list}
    alone = Loader(dataset, len(dataset), **common)
    state = alone.state_dict()
    epoch, left = 0, alone.next()
    for _ in range(5):
        world_size, size, drop_last = rng.randint(1, 4), rng.randint(1, 5), rng.random() < 0.3
        options = common | {"world_size": world_size, "drop_last": drop_last}
        ranks = [Loader(dataset, size, rank=rank, **options) for rank in range(world_size)]
        if rng.random() < 0.1:
            workers = {"num_workers": rng.randint(1, 2), "persistent_workers": rng.random() < 0.5}
            ranks[0] = Loader(dataset, size, rank=0, **options, **workers)
        for loader in ranks:
            loader.load_state_dict(state)
        for _ in range(rng.randint(0, 12)):
            if len(left) < world_size * (size if drop_last else 1):
                epoch, left = epoch + 1, alone.next()
                assert sorted(sample[0] for sample in left) == list(range(len(dataset)))
            expected = [[] for _ in ranks]
            while len(left) >= world_size and len(expected[0]) < size:
                for batch in expected:
                    batch.append(left.pop(0))
            assert [loader.next() for loader in ranks] == expected
        state = ranks[0].state_dict()
        assert all(loader.state_dict() == state for loader in ranks)
        assert (state["epoch"], state["samples"]) == (epoch, len(dataset) - len(left))


@pytest.mark.parametrize(
    ("size", "drop_last"), [(None, False), (1, False), (3, False), (3, True), (7, True)]
)
@pytest.mark.parametrize("world_size", [1, 3])
def test_batches_are_the_stock_loaders(size, drop_last, world_size):
    dataset = [{"x": np.full(2, i, np.float32), "pair": (i, i / 2)} for i in range(23)]
    for rank in range(world_size):
        options = {"batch_size": size, "drop_last": drop_last, "pin_memory": True}
        sampler = DistributedSampler(dataset, world_size, rank, shuffle=False, drop_last=True)
        stock = DataLoader(dataset, sampler=sampler, **options)
        ours = Loader(dataset, rank=rank, world_size=world_size, **options)
        assert (len(ours), ours.batch_size) == (len(stock), size) and ours.dataset is dataset
        torch.testing.assert_close(list(ours), list(stock), rtol=0, atol=0)


def test_the_order_never_changes():
    """Checkpoints hold positions in it."""
    small = Loader(range(10), 10, True, collate_fn=list)
    assert take(small, 2) == [[5, 3, 8, 1, 6, 9, 0, 4, 7, 2], [9, 6, 0, 3, 7, 8, 5, 1, 4, 2]]
    huge = Loader(range(10**12), 3, True, seed=2**64 - 1, collate_fn=list)
    assert at(huge, epoch=5, samples=7 * 10**11).next() == [
        427675695982,
        809497019115,
        659809230822,
    ]
    assert len(huge) == 333_333_333_334


def test_the_shuffle_is_a_fair_permutation():
    for length in [*range(1, 10), 63, 64, 65, 81, 82, 1000]:
        order = Loader(range(length), length, True, collate_fn=list).next()
        assert sorted(order) == list(range(length))
    assert abs(np.corrcoef(order, range(1000))[0, 1]) < 0.1
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.1
    counts = collections.Counter(take(Loader(range(4), 4, True, collate_fn=tuple), 1200))
    assert len(counts) == 24 and 25 < min(counts.values()) <= max(counts.values()) < 80


def test_every_seed_epoch_sample_and_generator_has_numbers_of_its_own():
    numbers = [
        number
        for seed in (0, 1)
        for samples, noise in take(Loader(Augmented(4), 2, seed=seed, collate_fn=noisy_collate), 4)
        for number in (*samples[0][1:], *samples[1][1:], *noise)
    ]
    assert len(set(numbers)) == len(numbers)


@pytest.mark.parametrize("dataset", [Augmented(9), InBatches(9)], ids=["samples", "batches"])
def test_workers_change_neither_the_batches_nor_the_callers_generators(dataset, monkeypatch):
    monkeypatch.setattr(torch.cuda, "manual_seed_all", lambda _: seeded.append("cuda"))
    seeded = []
    draws()  # Python and NumPy now hold a second normal number back.
    before = generators()
    options = {"shuffle": True, "collate_fn": noisy_collate}
    expected = take(Loader(dataset, 2, **options), 12)
    for workers in ({}, {"num_workers": 1}, {"num_workers": 2, "persistent_workers": True}):
        assert take(at(Loader(dataset, 2, **options, **workers), samples=4), 10) == expected[2:]
    assert generators() == before and not seeded


def test_spawned_workers_give_the_same():
    # What a spawned worker unpickles must not need this file, which is slow to import.
    options = {"dataset": torch.arange(48.0).view(3, 16), "batch_size": None, "shuffle": True}
    options["collate_fn"] = torch.nn.functional.dropout
    workers = {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}
    spawned, alone = Loader(**options, **workers), Loader(**options)
    torch.testing.assert_close(take(spawned, 5), take(alone, 5), rtol=0, atol=0)


def test_only_a_datasets_own_getitems_reads_whole_batches():
    def first(dataset, size):
        return Loader(dataset, size, collate_fn=list).next()[0]

    assert first(InBatches(6), 3)[1] == first(Subset(InBatches(6), range(5)), 3)[1] == 3
    assert first(StackDataset(range(6), InBatches(6)), 3)[1][1] == 3
    for wrapped in (Subset(Augmented(6), [4, 2, 0]), StackDataset(a=Augmented(6), b=range(6))):
        assert first(wrapped, 3) == first(wrapped, 2)


def test_a_worker_finds_the_callers_dataset():
    def start(number):
        get_worker_info().dataset[:] = [f"worker {number}"] * 2

    loader = Loader([None, None], None, num_workers=2, prefetch_factor=1, worker_init_fn=start)
    assert list(loader) == ["worker 0", "worker 1"]


def test_the_default_device_does_not_matter():
    with torch.device("meta"):
        assert list(Loader(range(2), None)) == [0, 1]


def test_iterating_gives_the_rest_of_the_epoch():
    loader = Loader(range(5), None)
    assert loader.next() == 0 and list(itertools.islice(loader, 2)) == [1, 2]
    assert (list(loader), loader.epoch, len(loader)) == ([3, 4], 1, 5)
    # As after a save at the last batch.
    assert (list(at(loader, samples=5)), loader.epoch) == ([], 2)
    assert [(batch, loader.next()) for batch in loader] == [(0, 1), (2, 3), (4, 0)]
    assert (list(loader), loader.epoch) == ([1, 2, 3, 4], 4)


def held(loader):
    loader.held = iter(loader)
    return itertools.islice(loader.held, len(loader))


def broken_off(loader):
    for number, batch in enumerate(loader, 1):
        yield batch
        if number == len(loader):
            break


LOOPS = {
    "whole": iter,
    "islice": lambda loader: itertools.islice(loader, len(loader)),
    "zip": lambda loader: (batch for _, batch in zip(range(len(loader)), loader, strict=False)),
    "break": broken_off,
}


@pytest.mark.parametrize("loop", [*LOOPS.values(), held, lambda loader: take(loader, 3)])
def test_a_loop_that_counts_its_batches_loses_no_epoch(loop):
    loader = Loader(range(3), None, True)
    expected = take(Loader(range(3), None, True), 12)
    assert [batch for _ in range(3) for batch in loop(loader)] + list(loader) == expected


@pytest.mark.parametrize("loop", LOOPS)
def test_each_batch_and_each_end_of_an_epoch_comes_once_wherever_the_save_was(loop):
    def events(state=None):
        """Each with the state that a save after it holds."""
        loader = Loader(range(3), None, True)
        loader.load_state_dict(state or loader.state_dict())
        for epoch in range(loader.epoch, 3):
            for batch in LOOPS[loop](loader):
                yield (epoch, batch), loader.state_dict()
            yield (epoch, "end"), loader.state_dict()

    unbroken = list(events())
    assert len({event for event, _ in unbroken}) == len(unbroken) == 12
    for done, (_, state) in enumerate(unbroken, 1):
        assert list(events(state)) == unbroken[done:]


def test_set_epoch_goes_to_its_start_but_not_back_from_a_load():
    loader, expected = Loader(range(3), None, True), take(Loader(range(3), None, True), 9)
    at(loader, epoch=1, samples=1).sampler.set_epoch(1)
    assert loader.next() == expected[4]
    loader.set_epoch(1)
    assert list(loader) == expected[3:6]
    at(loader, epoch=1, samples=3).set_epoch(2)
    assert list(loader) == expected[6:]


@pytest.mark.parametrize("persistent", [False, True])
def test_a_load_within_a_loop_drops_what_was_prefetched(persistent):
    others = set(multiprocessing.active_children())
    expected = list(Loader(range(12), None, True))
    loader = Loader(range(12), None, True, num_workers=2, persistent_workers=persistent)
    batches = iter(at(loader, epoch=1))
    next(batches)
    at(loader, epoch=0, samples=7)
    assert list(batches) == expected[7:]
    loader.next()
    del loader
    assert set(multiprocessing.active_children()) <= others


class Failing(Augmented):
    """Fails once at the sample 2."""

    def __init__(self, marker, error):
        super().__init__(5)
        self.marker, self.error = marker, error

    def __getitem__(self, index):
        if index == 2 and not self.marker.exists():
            self.marker.touch()
            raise self.error
        return index


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2, "persistent_workers": True}])
@pytest.mark.parametrize(
    ("error", "seen"), [(OSError, OSError), (StopIteration, tiepoint.UsageError)]
)
def test_a_batch_that_fails_does_not_count(tmp_path, workers, error, seen):
    before, others = generators(), set(multiprocessing.active_children())
    loader = Loader(Failing(tmp_path / "failed", error), None, **workers)
    with pytest.raises(seen):
        list(loader)
    assert set(multiprocessing.active_children()) <= others and generators() == before
    assert loader.state_dict()["samples"] == 2 and list(loader) == [2, 3, 4]
    # The traceback has the loader in a cycle, and a DataLoader that is collected from one takes
    # 5 s to stop each worker.
    vars(loader).clear()


def test_a_worker_outlives_a_notice(folder):
    with tiepoint.Checkpointer(folder, stop_on=[signal.SIGTERM]):
        loader = Loader(range(20), None, num_workers=1, collate_fn=lambda _: os.getpid())
        worker = loader.next()
        command("sh", "-c", f"kill -TERM {worker}")
        assert list(loader) == [worker] * 19


def test_a_checkpoint_resumes_on_other_ranks(folder):
    def job(ckpt):
        place = {"rank": ckpt.rank, "world_size": ckpt.world_size}
        data = Loader(range(30), ckpt.world_size, True, collate_fn=list, **place)
        if ckpt.latest():
            ckpt.load("latest", extra={"data": data})
            return list(data)
        batches = take(data, 2)
        ckpt.save("a", extra={"data": data})
        return batches

    ranks = on_threads(folder, 3, job) + on_threads(folder, 2, job)
    assert sorted(i for batches in ranks for batch in batches for i in batch) == list(range(30))


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        ({"dataset": range(11)}, "the dataset's length is 11, but was 10"),
        ({"seed": 1}, "seed is 1, but was 0"),
        ({"shuffle": True}, "shuffle is True, but was False"),
    ],
)
def test_another_order_is_refused_before_anything_changes(ckpt, changed, cause):
    saved = at(Loader(range(10)), samples=4)
    ckpt.save("a", {"w": torch.ones(2)}, extra={"data": saved})
    model, data = {"w": torch.zeros(2)}, Loader(**{"dataset": range(10)} | changed)
    with pytest.raises(tiepoint.LayoutError, match=cause):
        data.load_state_dict(saved.state_dict())
    with pytest.raises(tiepoint.LayoutError, match=cause):
        ckpt.load("a", model, extra={"data": data})
    assert not model["w"].any() and data.state_dict()["samples"] == 0
    ckpt.load("a", model)
    assert model["w"].all()


def test_a_state_that_is_no_position_is_refused():
    loader = Loader(range(10))
    with pytest.raises(tiepoint.LayoutError, match=r"has the keys .*, not \['position'\]"):
        loader.load_state_dict({"position": 3})
    with pytest.raises(tiepoint.UsageError, match="samples must be an integer from 0 to 10"):
        at(loader, epoch=1, samples=11)
    assert loader.epoch == 0


def test_a_dataset_that_grows_in_use_is_refused():
    loader = Loader([0, 1])
    list(loader)
    loader.dataset.append(2)
    with pytest.raises(tiepoint.UsageError, match="length is 3, but was 2"):
        loader.next()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sampler": [0]}, "no sampler"),
        ({"batch_sampler": [[0]]}, "no batch_sampler"),
        ({"generator": torch.Generator()}, "no generator"),
        ({"in_order": False}, "in_order=False"),
        ({"dataset": ChainDataset([])}, "IterableDataset.*tiepoint.PerRank"),
        ({"dataset": iter([0])}, "needs __len__ and __getitem__"),
        ({"dataset": []}, "has 0 samples"),
        ({"rank": 0, "world_size": 4}, "has 3 samples, but with world_size=4 .* at least 4"),
        ({"batch_size": 5, "drop_last": True}, "drop_last=True .* at least 5"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"seed": None}, "seed must be"),
        ({"rank": 2, "world_size": 2}, "rank must be"),
        ({"persistent_workers": True}, "persistent_workers option needs num_workers"),
        ({"workers": 2}, "'workers'"),
    ],
)
def test_unfit_arguments_are_refused(options, cause):
    with pytest.raises(tiepoint.UsageError, match=cause):
        Loader(**{"dataset": range(3), "sampler": None, "in_order": True} | options)


def test_pytorch_is_imported_at_the_first_use_and_the_rank_is_the_launchers():
    program = """if True:
        import sys, tiepoint
        assert not hasattr(tiepoint, "date") and "torch" not in sys.modules
        print(list(tiepoint.data.Loader(range(7), None)))"""
    launched = os.environ | {"RANK": "1", "WORLD_SIZE": "3"}
    assert command(sys.executable, "-c", program, env=launched).stdout == "[1, 4]\n"
