"""A Lightning job with `rescue` takes snapshots, and goes on from its keepers' memory."""

import warnings

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import LearningRateFinder, WeightAveraging

import tiepoint
import tiepoint.lightning as ours
from checks import assert_same
from held_rescue import held_rescue
from lightning_runs import Net, launched, listed, make
from ranks import in_processes
from tiepoint._adapters.lightning import folder as folders
from tiepoint.data import Loader
from training import whole_weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")

RANKS = {"SingleDeviceStrategy": 1, "DDPStrategy": 2, "ModelParallelStrategy": 2}


class Watch(lightning.Callback):
    """Calls each action as the step of its number begins."""

    def __init__(self, actions=None):
        self.actions, self.made = actions or {}, []

    def on_train_batch_start(self, trainer, *_):
        self.made.append(trainer.global_step + 1)
        self.actions.get(self.made[-1], list)()


def train(kind, folder, *callbacks, path=None, seed=0, rescue=True, model=None, **saving):
    """Three epochs of three steps. By default, each epoch is saved."""
    given = {"checkpointer": {"rescue": rescue, "timeout": 90}}
    build = getattr(ours, kind)
    strategy = build(**given) if RANKS[kind] == 1 else launched(build, **given)
    model = model or Net(seed=seed)
    trainer = make(strategy, folder, 3, *callbacks, **saving)
    samples = torch.rand(12 * RANKS[kind], 3, generator=torch.Generator().manual_seed(0))
    trainer.fit(model, Loader(samples, 4, shuffle=True), ckpt_path=path)
    return whole_weights(model)


def averaging(averages):
    return [WeightAveraging()] if averages else []


def unbroken(kind, folder, averages=False):
    return train(kind, folder, *averaging(averages), rescue=False)


def killed(held, kind, step, saving, averages=False):
    """Its last snapshot is of `step`. A ModelCheckpoint cannot name a daemon by itself."""
    folders.Checkpointer = lambda _, **options: tiepoint.Checkpointer(held.served, **options)
    train(kind, held.folder, *averaging(averages), Watch({step + 1: held.die}), **saving)


def resumed(held, kind, step, saving, averages):
    """Also returns what was committed when it had made a step, and begun the next."""
    seen = []
    watch = Watch({step + 2: lambda: seen.extend(held.release())})
    weights = train(kind, held.folder, *averaging(averages), watch, path="last", seed=1, **saving)
    return weights, watch.made, seen


@pytest.mark.parametrize(
    ("kind", "step", "saving", "averages"),
    [
        ("SingleDeviceStrategy", 1, {}, False),
        ("SingleDeviceStrategy", 4, {"save_last": True}, True),
        ("DDPStrategy", 4, {"save_last": True}, False),
        ("DDPStrategy", 4, {}, True),
        ("ModelParallelStrategy", 4, {}, False),
    ],
)
def test_it_trains_on_while_the_rescue_is_pending(folder, tmp_path, kind, step, saving, averages):
    expected = in_processes(RANKS[kind], unbroken, kind, tmp_path / "unbroken", averages)[0]
    with held_rescue(folder) as held:
        held.run_until_killed(RANKS[kind], killed, kind, step, saving, averages)
        results = in_processes(RANKS[kind], resumed, held, kind, step, saving, averages)
    for weights, made, seen in results:
        assert made == list(range(step + 1, 10))
        assert set(seen) == ({3} if step > 3 else set())
        assert_same(weights, expected)


def resumed_after_loss(held, kind, method):
    """The keeper dies when the module's `method` is first called."""

    def losing(*given, **named):
        delattr(model, method)
        held.lose()
        return getattr(model, method)(*given, **named)

    setattr(model := Net(seed=1), method, losing)
    return train(kind, held.folder, watch := Watch(), path="last", model=model), watch.made


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        # Between the reads of the pickle and the model.
        ("DDPStrategy", "state_dict"),
        # All but the optimizer has been restored by then.
        ("DDPStrategy", "configure_optimizers"),
        ("ModelParallelStrategy", "state_dict"),
    ],
)
def test_a_snapshot_that_is_lost_halfway_gives_way_to_the_commit(folder, tmp_path, kind, method):
    expected = in_processes(2, unbroken, kind, tmp_path / "unbroken")[0]
    with held_rescue(folder) as held:
        held.run_until_killed(2, killed, kind, 5, {})
        for weights, made in in_processes(2, resumed_after_loss, held, kind, method):
            assert made == list(range(4, 10))
            assert_same(weights, expected)


def killed_after_loss(held, kind):
    train(kind, held.folder, Watch({5: held.lose, 6: held.die}), path="last", seed=1)


def finished(held, kind):
    warnings.filterwarnings("ignore", ".*no snapshot of it")
    return train(kind, held.folder, watch := Watch(), path="last", seed=2), watch.made


def test_the_next_snapshot_makes_up_for_a_rescue_that_is_lost_later(folder, tmp_path):
    kind = "SingleDeviceStrategy"
    (expected,) = in_processes(1, unbroken, kind, tmp_path / "unbroken")
    with held_rescue(folder) as held:
        held.run_until_killed(1, killed, kind, 4, {})
        with pytest.raises(AssertionError, match=r"^\s*(assert |$)"):
            in_processes(1, killed_after_loss, held, kind)
        assert_same(in_processes(1, finished, held, kind), [(expected, [6, 7, 8, 9])])


def interrupt():
    raise InterruptedError


@pytest.mark.parametrize("step", [2, 3, 5])
def test_a_snapshot_resumes_as_a_checkpoint_of_its_step_does(tmp_path, step):
    kind, results = "SingleDeviceStrategy", []
    for rescue, every in ((False, step), (True, 100)):
        options = {"rescue": rescue, "every_n_train_steps": every, "save_last": not rescue}
        with pytest.raises(InterruptedError):
            train(kind, tmp_path / str(rescue), Watch({step + 1: interrupt}), **options)
        weights = train(kind, tmp_path / str(rescue), watch := Watch(), path="last", **options)
        results.append([weights, watch.made])
    assert_same(results[1], results[0])
    assert results[1][1][0] == step + 1


def test_a_job_that_saves_its_last_step_leaves_no_rescue(folder):
    with pytest.warns(UserWarning, match="no last checkpoint"):
        train("SingleDeviceStrategy", folder, path="last")
    assert listed(folder) == ["epoch=2-step=9.ckpt"]


def test_the_tuners_trials_are_not_rescued(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    finder = LearningRateFinder(num_training_steps=20, attr_name="rate", update_attr=False)
    (model := Net()).rate = 0.1
    with pytest.raises(InterruptedError):
        callbacks = finder, Watch({3: interrupt})
        train("SingleDeviceStrategy", folder, *callbacks, model=model, every_n_train_steps=100)
    assert listed(folder) == ["rescued-step=2.ckpt"]
