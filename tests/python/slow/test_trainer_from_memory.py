"""A killed Trainer goes on from its keepers' memory, before its snapshot has been committed."""

import os
import warnings

import pytest
import transformers

import tiepoint
import training
from checks import assert_same
from held_rescue import held_rescue
from ranks import in_processes
from remote import wait_until
from tiepoint.transformers import Trainer
from trainers import At, names, trained, trainer

LAYOUTS = {"alone": 1, "ddp": 2, "fsdp2": 2}


def make(layout, folder, target=None, *, seed=0, kind=Trainer, **changes):
    """It saves the steps 3, 6 and 8."""
    if layout != "alone":
        training.as_launched()
    if layout == "fsdp2":
        training.allow_fsdp_on_the_cpu()
        os.environ["FSDP_VERSION"] = "2"
        changes |= {"fsdp": "full_shard", "fsdp_config": {"version": 2}}
    given = {
        "checkpointer": {"target": target, "rescue": True, "timeout": 90},
        "eval_dataset": training.examples(2),
    }
    changes = {"save_steps": 3, "neftune_noise_alpha": 1.0} | changes
    return trainer(folder, "gpt2", seed, kind=kind, given=given, **changes)


def unbroken(layout, folder, changes):
    return trained(make(layout, folder, **changes))


def killed(held, layout, changes):
    """Its last snapshot is of step 4."""
    one = make(layout, held.folder, held.served, **changes)
    one.add_callback(At(5, held.die))
    one.train()


def resumed(held, layout, changes, is_served=False):
    """Also returns what was committed when it had made step 5 and begun step 6."""
    one, seen = make(layout, held.folder, held.served if is_served else None, seed=1, **changes), []
    one.add_callback(steps := Steps())
    one.add_callback(At(6, lambda: seen.extend(held.release())))
    return trained(one, True), steps.made, seen


class Steps(transformers.TrainerCallback):
    def __init__(self):
        self.made = []

    def on_step_end(self, args, state, control, **_):
        self.made.append(state.global_step)


BEST = {"eval_strategy": "steps", "eval_steps": 3, "load_best_model_at_end": True}


@pytest.mark.parametrize(
    ("layout", "changes", "is_served"),
    [("alone", {}, False), ("alone", BEST, True), ("ddp", {}, False), ("fsdp2", {}, False)],
)
def test_it_trains_on_while_the_rescue_is_pending(folder, tmp_path, layout, changes, is_served):
    ranks = LAYOUTS[layout]
    expected = in_processes(ranks, unbroken, layout, tmp_path / "unbroken", changes)[0]
    with held_rescue(folder) as held:
        held.run_until_killed(ranks, killed, layout, changes)
        for weights, made, seen in in_processes(ranks, resumed, held, layout, changes, is_served):
            assert (made, seen) == ([5, 6, 7, 8], [3])
            assert_same(weights, expected)
    assert names(folder)[-2:] == ["checkpoint-6", "checkpoint-8"]


def resumed_after_commit(held):
    class Slow(Trainer):
        def create_scheduler(self, *given, **named):
            assert held.release() == [3]
            wait_until(lambda: tiepoint.open(held.folder).latest().step == 4)
            return super().create_scheduler(*given, **named)

    return trained(make("alone", held.folder, seed=1, kind=Slow), True)


def test_the_rescue_may_commit_halfway_and_under_another_name(folder, tmp_path):
    (expected,) = in_processes(1, unbroken, "alone", tmp_path / "unbroken", {})
    (folder / "checkpoint-4").mkdir(parents=True)
    (folder / "checkpoint-4" / "notes.txt").touch()
    with held_rescue(folder) as held:
        held.run_until_killed(1, killed, "alone", {})
        assert_same(in_processes(1, resumed_after_commit, held), [expected])


def resumed_from_best(held, changes):
    class Releasing(tiepoint.Checkpointer):
        def read_file(self, name, path):
            assert name.in_memory
            held.release()
            return super().read_file(name, path)

    with Releasing(held.folder, rescue=True) as ckpt:
        given = {"checkpointer": ckpt, "eval_dataset": training.examples(2)}
        trained(trainer(held.folder, given=given, **changes), True)


def test_a_snapshot_of_the_best_step_is_pinned(folder):
    changes = BEST | {"eval_steps": 4, "save_steps": 8}
    with held_rescue(folder) as held:
        held.run_until_killed(1, killed, "alone", changes)
        in_processes(1, resumed_from_best, held, changes)
    assert [info.name for info in tiepoint.open(folder).list() if info.pinned] == ["checkpoint-4"]


def resumed_after_loss(held, layout, changes):
    class Losing(Trainer):
        def create_scheduler(self, *given, **named):
            """The Trainer has read its state by now, and has yet to load the optimizer."""
            held.lose()
            return super().create_scheduler(*given, **named)

    one = make(layout, held.folder, seed=1, kind=Losing, **changes)
    one.add_callback(steps := Steps())
    return trained(one, True), steps.made


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_snapshot_that_is_lost_halfway_gives_way_to_the_last_commit(folder, tmp_path, layout):
    ranks = LAYOUTS[layout]
    expected = in_processes(ranks, unbroken, layout, tmp_path / "unbroken", {})[0]
    with held_rescue(folder) as held:
        held.run_until_killed(ranks, killed, layout, {})
        for weights, made in in_processes(ranks, resumed_after_loss, held, layout, {}):
            assert made == [4, 5, 6, 7, 8]
            assert_same(weights, expected)


def killed_after_loss(held):
    one = make("alone", held.folder, seed=1, save_steps=8)
    one.add_callback(At(5, held.lose))
    one.add_callback(At(7, held.die))
    one.train(True)


def finished(held):
    warnings.filterwarnings("ignore", ".*no snapshot of it")
    (one := make("alone", held.folder, seed=2, save_steps=8)).add_callback(steps := Steps())
    return trained(one, True), steps.made


def test_the_job_makes_up_for_a_rescue_that_is_lost_later(folder, tmp_path):
    (expected,) = in_processes(1, unbroken, "alone", tmp_path / "unbroken", {})
    with held_rescue(folder) as held:
        held.run_until_killed(1, killed, "alone", {"save_steps": 8})
        with pytest.raises(AssertionError, match=r"^\s*(assert |$)"):
            in_processes(1, killed_after_loss, held)
        assert_same(in_processes(1, finished, held), [(expected, [7, 8])])


def refused_after_loss(held):
    with pytest.raises(tiepoint.CorruptionError, match="partly filled"):
        resumed_after_loss(held, "alone", {})


def test_without_a_commit_it_does_not_pass_for_a_new_run(folder):
    with held_rescue(folder) as held:
        held.run_until_killed(1, killed, "alone", {"save_steps": 8})
        in_processes(1, refused_after_loss, held)
