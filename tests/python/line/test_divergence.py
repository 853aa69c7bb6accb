"""No job resumes from a checkpoint in which training has diverged, and none costs a sound one."""

import numpy as np
import pytest
import torch

import tiepoint
from ending import resumed_value, run
from programs import run as command
from runs import names, state, value_of

pytestmark = pytest.mark.filterwarnings("ignore:.*passed over:tiepoint.CheckpointWarning")


@pytest.mark.parametrize("bad", ["np.nan", "np.inf", "-np.inf"])
def test_a_job_does_not_resume_from_a_rescued_nan_or_infinity(target, bad):
    run(target, f"ckpt.save(**at(1)); ckpt.snapshot(**at(2, {bad})); raise KeyError")
    with pytest.warns(tiepoint.CheckpointWarning, match="passed over 'step-2'.*'w'") as seen:
        assert resumed_value(target) == 1
    assert len(seen) == 1
    assert [info.diverged for info in tiepoint.open(target).list()] == [[], ["w"]]


def test_a_trainer_whose_first_commit_has_a_nan_starts_again(folder):
    run(folder, "ckpt.snapshot(**at(2, np.nan)); die()")
    with tiepoint.Checkpointer(folder) as ckpt:
        assert ckpt.latest() is None
        with pytest.raises(tiepoint.NotFoundError, match="tiepoint rollback"):
            ckpt.load("latest")


def test_so_does_any_job_that_saves_a_step_and_training_state(ckpt):
    nan = {"w": np.full(1, np.nan)}
    assert ckpt.save("step-1", nan, extra={"epoch": 0}, step=1).diverged == ["w"]
    assert ckpt.latest() is None
    assert ckpt.save("imported", nan).diverged == []


def test_a_nan_in_the_optimizer_counts_and_one_in_extra_or_a_buffer_does_not(ckpt):
    model = torch.nn.BatchNorm1d(2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(4, 2)).sum().backward()
    optimizer.step()
    ckpt.save("a", model, optimizer=optimizer)
    model.running_mean[0] = np.nan
    optimizer.state[model.weight]["exp_avg_sq"][0] = np.inf
    ckpt.save("b", model, optimizer=optimizer, extra={"best": torch.tensor(np.nan)})
    optimizer.state[model.weight]["exp_avg"][0] = np.nan
    (name,) = ckpt.save("c", model, optimizer=optimizer).diverged
    assert "weight" in name and "exp_avg" in name
    assert ckpt.latest().name == "b"


def test_a_deliberate_infinity_is_never_passed_over(ckpt):
    mask = np.full(4, -np.inf, np.float32)
    ckpt.save("a", state(1) | {"mask": mask})
    ckpt.save("b", state(2) | {"mask": mask, "new_mask": mask.copy()})
    assert ckpt.latest().name == "b"
    assert ckpt.save("c", state(np.inf) | {"mask": mask}).diverged == ["w"]


def test_a_good_rescue_outlasts_those_that_hold_infinities(folder):
    run(folder, "ckpt.snapshot(**at(1)); die()")
    for step in range(2, 6):
        run(folder, f"ckpt.latest(); ckpt.snapshot(**at({step}, np.inf)); die()")
    assert resumed_value(folder) == 1
    assert names(folder) == ["step-1", "step-2", "step-5"]


def test_a_nan_does_not_evict_the_real_best(target):
    with tiepoint.Checkpointer(target, keep_best=1, best_metric="loss") as ckpt:
        for name, value, loss in [("best", 1, 0.5), ("nan", np.nan, 0), ("later", 3, 0.9)]:
            ckpt.save(name, state(value), metrics={"loss": loss})
    assert names(target) == ["best", "later"]


def test_a_nan_does_not_overwrite_the_only_good_checkpoint_or_its_mirror(target, tmp_path):
    with tiepoint.Checkpointer(target) as ckpt:
        ckpt.save("last", state(1))
        copies = tiepoint.mirror(target, tmp_path / "mirror", timeout=30)
        next(copies)
        ckpt.save("last", state(np.nan), overwrite=True)
        next(copies)
    for place in (target, tmp_path / "mirror"):
        reader = tiepoint.open(place)
        assert value_of(reader, "last") == value_of(reader) == 1
        assert names(place) == ["last", "last-commit-2"]


def test_a_diverged_checkpoint_gives_its_name_up_and_keeps_its_identity_and_pin(target):
    with tiepoint.Checkpointer(target) as ckpt:
        ckpt.save("a", state(1))
        old = ckpt.save("b", state(np.nan))
        ckpt.pin("b")
        ckpt.save_async("b", state(2))
        assert value_of(ckpt, "b") == 2 and np.isnan(value_of(ckpt, old))
        listed = [(info.name, info.id == old.id, info.pinned) for info in ckpt.list()[1:]]
    assert listed == [("b-commit-2", True, True), ("b", False, False)]
    assert "diverged" in command("ls", target).stdout


def test_the_newest_commit_with_training_state_outlasts_weights_alone(target):
    with tiepoint.Checkpointer(target, keep_last=1) as ckpt:
        ckpt.save("full", state(1), extra={"epoch": 1})
        ckpt.save("weights", state(2))
        assert names(target) == ["full", "weights"]
        assert ckpt.latest(with_state=True).name == "full"


def test_a_checkpoint_that_has_lost_a_file_counts_towards_no_rule(folder):
    with tiepoint.Checkpointer(folder, keep_last=2) as ckpt:
        for name in "abcd":
            ckpt.save(name, state(1))
            if name == "b":
                (folder / "b/model.safetensors").unlink()
            if name == "c":
                assert names(folder) == ["a", "b", "c"]
    assert names(folder) == ["c", "d"]
