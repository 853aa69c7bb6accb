"""The Trainer and accelerate follow the run's line: its `latest`, its retention and its holder."""

import concurrent.futures
import math
import os
import shutil
import threading
import time
import warnings

import accelerate
import pytest
import torch
import transformers
from accelerate.utils import ProjectConfiguration

import tiepoint
from checks import assert_same
from tiepoint.accelerate import load_state, save_state
from trainers import At, names, resumed_step, stopped, trained, trainer

pytestmark = [
    pytest.mark.usefixtures("forget_the_accelerator"),
    # Each test states which checkpoint is taken, which is what these warnings are about.
    pytest.mark.filterwarnings("ignore:.*(passed over|diverged):tiepoint.CheckpointWarning"),
]


def rolling_back():
    return pytest.warns(tiepoint.CheckpointWarning, match="roll(ed|s)? ?back")


def abandoned(target):
    return [info.step for info in tiepoint.open(target).list() if info.abandoned]


def interrupt():
    raise InterruptedError


def test_training_from_an_older_checkpoint_rolls_back_at_its_first_commit(target, tmp_path):
    def make(*callbacks, **changes):
        given = {"checkpointer": target, "callbacks": list(callbacks)}
        return trainer(tmp_path / "out", given=given, **changes)

    expected, run = trained(make()), tiepoint.open(target)
    with pytest.raises(InterruptedError):
        make(At(3, interrupt)).train(f"{target}/checkpoint-2")
    assert (run.latest().step, abandoned(target)) == (8, [])

    with rolling_back(), pytest.raises(InterruptedError):
        make(At(5, interrupt)).train(f"{target}/checkpoint-2")
    assert (run.latest().name, abandoned(target)) == ("checkpoint-4", [4, 6, 8])
    assert resumed_step(tmp_path / "out", target=target) == 4
    assert_same(trained(make(), True), expected)
    assert (run.latest().name, abandoned(target)) == ("checkpoint-8", [4, 6, 8])


def test_training_from_a_diverged_checkpoint_does_not_accept_it(folder):
    job = trainer(folder, max_steps=4, save_total_limit=1)
    job.add_callback(At(3, lambda: job.model.lm_head.weight.data.fill_(math.nan)))
    trained(job)
    with pytest.warns(tiepoint.CheckpointWarning, match="has resumed from .*diverged"):
        trained(trainer(folder, save_total_limit=1), f"{folder}/checkpoint-4")
    assert tiepoint.open(folder).latest().name == "checkpoint-2"


def test_a_rescue_is_a_first_commit_too(folder):
    trained(trainer(folder))
    given = {"checkpointer": {"rescue": True}, "callbacks": [At(4, interrupt)]}
    with pytest.raises(InterruptedError), warnings.catch_warnings(action="ignore"):
        trainer(folder, given=given).train(f"{folder}/checkpoint-2")
    assert (resumed_step(folder), abandoned(folder)) == (3, [4, 6, 8])


def test_training_from_the_newest_or_from_another_run_abandons_nothing(folder, tmp_path):
    trained(trainer(folder, max_steps=2))
    trained(trainer(folder, max_steps=4), f"{folder}/checkpoint-2")
    trained(trainer(tmp_path / "fork", max_steps=4), f"{folder}/checkpoint-2")
    assert (names(folder), abandoned(folder)) == (["checkpoint-2", "checkpoint-4"], [])


def test_auto_resume_takes_latest_and_not_the_highest_number(folder):
    trained(trainer(folder, max_steps=6))
    stopped(trainer(folder), 3)
    assert resumed_step(folder) == tiepoint.open(folder).latest().step == 2
    tiepoint.open(folder).rollback("checkpoint-4")
    assert resumed_step(folder) == 4


def test_auto_resume_stays_with_a_restart_from_an_older_stock_checkpoint(folder):
    trained(trainer(folder, kind=transformers.Trainer, max_steps=6))
    trained(trainer(folder, max_steps=3), f"{folder}/checkpoint-2")
    assert resumed_step(folder) == 3
    trained(trainer(folder, kind=transformers.Trainer), f"{folder}/checkpoint-6")
    assert resumed_step(folder) == 8


def test_auto_resume_ignores_the_new_times_of_older_stock_checkpoints(folder, tmp_path):
    trained(trainer(folder, kind=transformers.Trainer, max_steps=2))
    trained(trainer(folder, max_steps=4), True)
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copy)
    assert resumed_step(copy) == 4


def test_the_trainer_neither_resumes_a_nan_nor_prunes_for_one(folder):
    one = trainer(folder, save_total_limit=1)
    one.add_callback(At(5, lambda: next(one.model.parameters()).data.fill_(math.nan)))
    one.train()
    assert [i.step for i in tiepoint.open(folder).list() if not i.diverged] == [4]
    resumed = trained(trainer(folder, save_total_limit=1), True)
    assert all(tensor.isfinite().all() for tensor in resumed.values())
    assert tiepoint.open(folder).latest().name == "checkpoint-8"


def test_every_limit_keeps_what_keep_last_does_beside_a_pin(tmp_path):
    with tiepoint.Checkpointer(tmp_path / "plain", keep_last=2) as ckpt:
        for step in (1, 2, 3, 4):
            ckpt.save(f"step-{step}", {"w": torch.zeros(1)})
            if step == 3:
                ckpt.pin("step-3")
    assert names(tmp_path / "plain") == ["step-3", "step-4"]

    run = tmp_path / "trainer"
    given = {"callbacks": [At(4, lambda: tiepoint.open(run).pin("checkpoint-3"))]}
    trained(trainer(run, given=given, max_steps=4, save_steps=1, save_total_limit=2))
    assert names(run) == ["checkpoint-3", "checkpoint-4"]

    accelerator, _ = numbering(tmp_path, iteration=1, total_limit=2)
    for _ in range(3):
        save_state(accelerator)
    tiepoint.open(tmp_path / "checkpoints").pin("checkpoint_3")
    save_state(accelerator)
    assert names(tmp_path / "checkpoints") == ["checkpoint_3", "checkpoint_4"]


def test_a_second_trainer_is_refused_while_the_first_trains_on(folder):
    has_begun, may_end = threading.Event(), threading.Event()

    class Slow(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            has_begun.set()
            time.sleep(0.05)
            control.should_training_stop = control.should_save = may_end.is_set()

    first = trainer(folder, given={"callbacks": [Slow()]}, max_steps=10**6, save_steps=10**6)
    second = trainer(folder, given={"checkpointer": {"timeout": 3}})
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        training = pool.submit(first.train)
        try:
            assert has_begun.wait(60)
            with (
                pytest.raises(tiepoint.Error, match="train"),
                warnings.catch_warnings(action="ignore"),
            ):
                second.train()
        finally:
            may_end.set()
        training.result()
    assert second.state.global_step == 0
    assert names(folder) == [f"checkpoint-{first.state.global_step}"]


@pytest.mark.parametrize("lends", [False, True], ids=["target", "checkpointer"])
def test_the_line_is_free_however_training_ends(ckpt, folder, lends):
    given = {"checkpointer": ckpt if lends else folder}
    stopped(trainer(folder, given=given), 3)
    tiepoint.open(folder).rollback("checkpoint-2")
    trained(trainer(folder, given=given, max_steps=4), True)
    tiepoint.open(folder).rollback("checkpoint-2")


def test_a_trainer_that_never_saves_holds_nothing(folder):
    trained(trainer(folder, max_steps=1, save_strategy="no"))
    assert os.listdir(folder) == []


def numbering(project, **options):
    """An Accelerator with automatic names, and the one weight of its model."""
    settings = ProjectConfiguration(project, automatic_checkpoint_naming=True, **options)
    accelerator = accelerate.Accelerator(cpu=True, project_config=settings)
    return accelerator, accelerator.prepare(torch.nn.Linear(1, 1, bias=False)).weight.data


def test_accelerate_resumes_latest_past_a_nan_and_after_a_rollback(tmp_path):
    accelerator, weight = numbering(tmp_path)
    for value in (0, 1, math.nan):
        weight.fill_(value)
        save_state(accelerator)
    load_state(accelerator)
    assert weight.item() == 1
    # No load rolls back by itself.
    load_state(accelerator, tmp_path / "checkpoints" / "checkpoint_0")
    load_state(accelerator)
    assert weight.item() == 1
    tiepoint.open(tmp_path / "checkpoints").rollback("checkpoint_0")
    resumed, weight = numbering(tmp_path)
    load_state(resumed)
    assert (weight.item(), save_state(resumed).name) == (0, "checkpoint_3")
