"""The Trainer gives each sample once in an epoch, whatever batch it resumes with."""

import pytest
import torch
import transformers
from torch.utils import data

import tiepoint
import training
from ranks import in_processes
from tiepoint.transformers import Trainer

pytestmark = pytest.mark.usefixtures("forget_the_accelerator")

STOCK = transformers.Trainer
COUNT = 23
ROWS = [{"input_ids": torch.tensor([number])} for number in range(COUNT)]


class Noting(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.seen = []

    def forward(self, input_ids):
        self.seen += input_ids.flatten().tolist()
        return {"loss": super().forward(input_ids.float()).square().mean()}


class Stream(data.IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(ROWS[self.epoch :] + ROWS[: self.epoch])


class SizedStream(Stream):
    def __len__(self):
        return COUNT


class Backwards(Trainer):
    def _get_train_sampler(self, *_):
        return range(COUNT - 1, -1, -1)


class Unrecorded(tiepoint.Checkpointer):
    """Saves as release 1 did, or with a global batch as release 2 did."""

    global_batch = None

    def save(self, *given, files, extra, **named):
        files.pop("data_position.json", None)
        extra = extra | ({"global_batch": self.global_batch} if self.global_batch else {})
        return super().save(*given, files=files, extra=extra, **named)


def launch(folder, batch, until=None, *, kind=Trainer, rows=ROWS, given=None, **changes):
    """Trains up to a step, or to the end, and returns the samples that this took."""
    settings = {"max_steps": -1, "num_train_epochs": 3, "save_strategy": "no"} | changes
    size, accumulation = batch
    arguments = training.arguments(
        folder,
        per_device_train_batch_size=size,
        gradient_accumulation_steps=accumulation,
        **settings,
    )
    one = kind(Noting(), arguments, train_dataset=rows, **(given or {}))

    class Stopping(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = state.global_step == until

        def on_save(self, *_, **__):
            raise InterruptedError

    def with_this_batch(batch_size, loop=one._inner_training_loop, **named):
        """Early releases of transformers go back to the checkpoint's per-device batch."""
        one._train_batch_size = size
        return loop(size, **named)

    one._inner_training_loop = with_this_batch
    one.add_callback(Stopping())
    try:
        one.train(any(folder.glob("checkpoint-*")))
    except InterruptedError:
        return one.model.seen
    assert one.state.global_step == one.state.max_steps
    assert one.lr_scheduler.get_last_lr()[0] == 0
    return one.model.seen


def unbroken(tmp_path, **changes):
    return launch(tmp_path / "unbroken", (1, 1), kind=STOCK, **changes)


# The batch, as per-device size and accumulation, and the step at which each launch stops.
HISTORIES = {
    "doubled": [((2, 1), 4), ((2, 2), None)],
    "halved": [((4, 1), 3), ((2, 1), None)],
    "within a step": [((2, 1), 5), ((3, 2), None)],
    "less than a step": [((1, 1), 2), ((2, 3), None)],
    "a last batch less": [((3, 1), 3), ((2, 2), 5), ((2, 2), 7), ((7, 2), None)],
    "between epochs": [((4, 1), 6), ((5, 1), None)],
    "again and again": [((4, 1), 8), ((3, 1), 10), ((3, 1), 11), ((1, 2), 16), ((5, 2), None)],
}


@pytest.mark.parametrize("rows", [ROWS, SizedStream()], ids=["shuffled", "stream"])
@pytest.mark.parametrize("history", HISTORIES)
def test_each_sample_comes_once(folder, tmp_path, history, rows):
    seen = [
        n for batch, until in HISTORIES[history] for n in launch(folder, batch, until, rows=rows)
    ]
    assert seen == unbroken(tmp_path, rows=rows)


def test_the_stock_trainer_loses_its_place(folder, tmp_path):
    seen = launch(folder, (2, 1), 4, kind=STOCK) + launch(folder, (2, 2), kind=STOCK)
    assert len(seen) == len(unbroken(tmp_path)) - 8


@pytest.mark.parametrize("rows", [ROWS, Stream()], ids=["shuffled", "stream"])
@pytest.mark.parametrize("history", ["halved", "again and again"])
def test_max_steps_are_all_taken(folder, tmp_path, history, rows):
    options = {"rows": rows, "max_steps": 18}
    seen = [
        n for batch, until in HISTORIES[history] for n in launch(folder, batch, until, **options)
    ]
    assert seen == unbroken(tmp_path, rows=rows, max_steps=100)[: len(seen)]


def test_a_stream_goes_on_beyond_max_steps_of_a_smaller_batch(folder, tmp_path):
    options = {"rows": Stream(), "max_steps": 8}
    seen = launch(folder, (5, 1), 3, **options) + launch(folder, (1, 1), **options)
    assert seen == list(range(20))


def test_a_persistent_worker_skips_only_in_the_first_epoch(folder):
    options = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    options["rows"] = SizedStream()
    seen = launch(folder, (1, 1), 2, **options) + launch(folder, (5, 1), **options)
    assert sorted(seen) == sorted([*range(COUNT)] * 3)


@pytest.mark.parametrize("saved_by", ["stock", "release 1", "release 2"])
@pytest.mark.parametrize(
    ("options", "dropped"),
    [({}, 0), ({"dataloader_drop_last": True}, 1), ({"rows": Stream(), "max_steps": 12}, 0)],
    ids=["shuffled", "dropping", "stream"],
)
def test_a_checkpoint_without_its_place_resumes_too(folder, tmp_path, saved_by, options, dropped):
    if saved_by == "stock":
        seen = launch(folder, (2, 3), 6, kind=STOCK, **options)
    else:
        with Unrecorded(folder) as ckpt:
            ckpt.global_batch = 6 if saved_by == "release 2" else None
            seen = launch(folder, (2, 3), 6, given={"checkpointer": ckpt}, **options)
    seen += launch(folder, (1, 5), **options)
    expected = unbroken(tmp_path, **options | ({"max_steps": 99} if "rows" in options else {}))
    del expected[COUNT - dropped : COUNT]
    assert len(seen) > 2 * COUNT and seen == expected[: len(seen)]


def test_an_unknown_order_is_refused_within_an_epoch(folder):
    assert launch(folder, (2, 3), 2, kind=Backwards) == list(range(22, 10, -1))
    with pytest.raises(tiepoint.UsageError, match="batch of 6 .* gradient_accumulation_steps=2,"):
        launch(folder, (3, 1), kind=Backwards)
    with pytest.raises(tiepoint.UsageError, match="steps=3 and per_device_train_batch_size=2,"):
        launch(folder, (4, 1), kind=Backwards)
    assert launch(folder, (3, 2), 4, kind=Backwards) == list(range(10, -1, -1))
    assert launch(folder, (4, 1), kind=Backwards) == list(range(22, -1, -1)) * 2


def test_ignore_data_skip_begins_an_epoch_afresh(folder):
    launch(folder, (2, 3), 2, kind=Backwards)
    assert launch(folder, (4, 1), 3, kind=Backwards, ignore_data_skip=True) == [22, 21, 20, 19]


def test_other_data_is_entered_as_the_stock_trainer_does(tmp_path):
    def after_other_data(kind):
        launch(tmp_path / kind.__module__, (2, 1), 5, kind=kind, rows=ROWS[:4])
        return launch(tmp_path / kind.__module__, (2, 1), kind=kind)

    assert after_other_data(Trainer) == after_other_data(STOCK)


KINDS = {
    "shuffled": {},
    "split": {"accelerator_config": {"split_batches": True}},
    "stream": {"rows": SizedStream()},
    "shared out": {"rows": SizedStream(), "accelerator_config": {"dispatch_batches": False}},
}


def on_a_rank(folder, until):
    training.as_launched()
    seen = {kind: launch(folder / kind, (2, 1), until, **KINDS[kind]) for kind in KINDS}
    if until == 3:
        seen["stock"] = launch(folder / "stock", (2, 1), until, kind=STOCK)
    return seen


def test_another_number_of_ranks_goes_on_at_the_same_sample(folder, tmp_path):
    def in_step(ranks, kind):
        size = 1 if kind == "split" else 2
        parts = [torch.tensor(rank[kind]).view(-1, size) for rank in ranks]
        return torch.cat(parts, dim=1).flatten().tolist()

    first = in_processes(2, on_a_rank, folder, 3)
    seen = {kind: in_step(first, kind) for kind in first[0]}
    for kind in seen:
        seen[kind] += launch(folder / kind, (5, 1), 7, **KINDS.get(kind, {}))
    last = in_processes(2, on_a_rank, folder, 10)
    for kind in seen:
        seen[kind] += in_step(last, kind) if kind in KINDS else []
        expected = unbroken(tmp_path / kind, **KINDS.get(kind, {}))
        assert len(seen[kind]) >= COUNT and seen[kind] == expected[: len(seen[kind])], kind
