"""Under Lightning, a tiepoint.data.Loader gives each sample once in each epoch."""

import contextlib

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import tiepoint
import tiepoint.lightning as ours
from lightning_runs import Net, launched, make
from ranks import in_processes
from tiepoint.data import Loader

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")

SAMPLES = 12


def loader(size=4, **place):
    return Loader(range(SAMPLES), size, shuffle=True, **place)


EXPECTED = [
    (epoch, sample)
    for epoch, batch in enumerate(map(Loader.next, [loader(SAMPLES)] * 3))
    for sample in batch.tolist()
]


class Noting(Net):
    """Notes each sample with its epoch, and fails when it is given more than `steps` batches."""

    def __init__(self, size=4, steps=100):
        super().__init__()
        self.size, self.steps, self.seen, self.validated = size, steps, [], []

    def train_dataloader(self):
        return loader(self.size)

    def training_step(self, batch):
        if (steps := self.steps) == 0:
            raise InterruptedError
        self.steps = steps - 1
        self.seen += [(self.current_epoch, sample) for sample in batch.tolist()]
        return super().training_step(torch.ones(3))

    def val_dataloader(self):
        return loader()

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            self.validated += batch.tolist()


def fit(folder, model, saving, strategy=None, **options):
    """With `saving` of None it takes snapshots, and nothing else."""
    trainer = lightning.Trainer(
        strategy=strategy or ours.SingleDeviceStrategy(checkpointer={"rescue": saving is None}),
        accelerator="cpu",
        callbacks=[ModelCheckpoint(folder, **(saving or {"every_n_train_steps": 100}))],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"max_epochs": 3, "limit_val_batches": 0} | options,
    )
    with contextlib.suppress(InterruptedError):
        trainer.fit(model, ckpt_path="last")
    return model.seen


@pytest.mark.parametrize("strategy", [None, "auto"])
def test_an_unbroken_job_trains_and_validates_on_all(folder, strategy):
    assert fit(folder, model := Noting(), {}, strategy, limit_val_batches=1.0) == EXPECTED
    assert sorted(model.validated) == sorted([*range(SAMPLES)] * 3)


LAST = {"save_last": True}
STEPS = {"max_steps": 9}
VALIDATING = {"limit_val_batches": 1.0}
AFTER_VALIDATION = LAST | {"save_on_train_epoch_end": False}


@pytest.mark.parametrize(
    ("steps", "saving", "options"),
    [
        pytest.param(1, None, {}, id="snapshots"),
        pytest.param(2, None, STEPS | VALIDATING, id="snapshots-max_steps"),
        pytest.param(2, None, {"reload_dataloaders_every_n_epochs": 1}, id="snapshots-reloaded"),
        pytest.param(5, None, {"accumulate_grad_batches": 2}, id="snapshots-accumulating"),
        pytest.param(1, LAST | {"every_n_train_steps": 1}, VALIDATING, id="steps"),
        pytest.param(3, LAST, {}, id="epochs"),
        pytest.param(3, LAST, STEPS, id="epochs-max_steps"),
        pytest.param(3, LAST, STEPS | VALIDATING, id="epochs-max_steps-validating"),
        pytest.param(1, AFTER_VALIDATION, VALIDATING | {"val_check_interval": 1}, id="validations"),
    ],
)
def test_a_job_may_fail_again_and_again(folder, steps, saving, options):
    jobs = [fit(folder, Noting(steps=steps), saving, **options) for _ in range(0, 9, steps)]
    assert [one for seen in jobs for one in seen] == EXPECTED


@pytest.mark.parametrize(
    ("before", "steps", "after"), [(2, 4, 6), (2, 1, 6), (6, 1, 2), (6, 2, 2), (2, 6, 6)]
)
def test_the_batch_size_may_change(folder, before, steps, after):
    seen = fit(folder, Noting(before, steps), None)
    assert seen + fit(folder, model := Noting(after), None, **VALIDATING) == EXPECTED
    assert len(model.validated) == SAMPLES * (3 - len(seen) // SAMPLES)


def on_two_ranks(folder):
    def trainer():
        strategy = launched(ours.DDPStrategy, checkpointer={"rescue": True})
        return make(strategy, folder, 3, every_n_train_steps=100)

    with pytest.raises(tiepoint.UsageError, match="2 data-parallel ranks"):
        trainer().fit(Net(), loader(rank=0, world_size=1))
    with pytest.raises(InterruptedError):
        trainer().fit(model := Noting(2, 4))
    return model.seen


def test_the_number_of_ranks_may_change(folder):
    first, second = in_processes(2, on_two_ranks, folder)
    seen = [one for pair in zip(first, second, strict=True) for one in pair]
    assert seen + fit(folder, Noting(2), None) == EXPECTED


def test_a_save_in_the_middle_of_a_batch_is_warned_of(folder):
    class Saving(Noting):
        def on_train_batch_start(self, _, index):
            if index == 1:
                self.trainer.save_checkpoint(folder / "last.ckpt")

    fit(folder, Saving(steps=1), LAST)
    with pytest.warns(UserWarning, match="in the middle of a batch"):
        assert fit(folder, Noting(), LAST) == EXPECTED[8:]
