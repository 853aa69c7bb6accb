"""A rollback makes an earlier checkpoint the latest, for every job and reader after it."""

import json
import os
import shutil
import signal

import numpy as np
import pytest

import tiepoint
from ending import resumed, resumed_value, run, sidecar
from programs import refused, run as command
from ranks import on_threads
from runs import names, save, state, value_of


def abandoned(target):
    return [info.name for info in tiepoint.open(target).list() if info.abandoned]


def test_a_taken_name_is_refused_by_the_call_which_names_rollback(target):
    save(target, "step-10", "step-20", "step-30")
    with tiepoint.Checkpointer(target) as ckpt:
        ckpt.load("step-10")
        for call in (ckpt.save_async, ckpt.save):
            with pytest.raises(tiepoint.Error, match="step-20.*exists.*rollback"):
                call("step-20", state(7))
    assert names(target) == ["step-10", "step-20", "step-30"]


def test_after_a_rollback_every_restart_stays_on_the_new_line(target):
    save(target, "step-10", "step-20", "step-30")
    told = command("rollback", f"{target}/step-10")
    assert "rolled back to" in told.stdout and "abandoned: 'step-20'" in told.stderr
    assert resumed_value(target) == 0
    save(target, "step-20", value=7)
    assert resumed_value(target) == 7
    assert abandoned(target) == ["step-20-commit-2", "step-30"]
    listed = json.loads(command("ls", "--json", target).stdout)
    assert "true" in json.dumps(listed) and "abandoned" in command("ls", target).stdout


def test_a_rollback_to_an_abandoned_checkpoint_restores_its_line(target):
    save(target, "a", "b", "c")
    reader = tiepoint.open(target)
    reader.rollback("a")
    save(target, "d", value=7)
    reader.rollback("c")
    assert (value_of(reader), abandoned(target)) == (2, ["d"])
    assert [info.name for _, info in zip(range(3), reader.follow(), strict=False)] == list("abc")


def test_all_ranks_of_a_trainer_roll_back_together(target):
    def body(ckpt):
        for step in (1, 2):
            ckpt.save(f"step-{step}", state(step))
        ckpt.snapshot("step-3", state(3))
        assert ckpt.rollback("step-1").name == "step-1"
        return value_of(ckpt)

    assert on_threads(target, 3, body, rescue=True) == [1, 1, 1]
    assert names(target) == ["step-1", "step-2"]


def test_a_snapshot_after_a_jobs_own_rollback_is_rescued(folder):
    body = "ckpt.save(**at(1)); ckpt.save(**at(5)); ckpt.rollback('step-1'); ckpt.snapshot(**at(2))"
    run(folder, body + "; die()")
    assert resumed(folder) == ["step-1", "step-5", "step-2*"]


def test_a_rollback_voids_a_rescue_that_is_under_way(folder, monkeypatch):
    with sidecar(monkeypatch) as keeper:
        stop = f"os.kill({keeper.pid}, signal.SIGSTOP)"
        run(folder, f"ckpt.save(**at(1)); ckpt.snapshot(**at(9)); {stop}; die()")
        command("rollback", folder / "step-1")
        keeper.send_signal(signal.SIGCONT)
        assert resumed(folder) == ["step-1"]


def test_a_refused_rollback_changes_nothing(folder):
    save(folder, "a", "b")
    os.truncate(folder / "a/model.safetensors", 3)
    before = sorted(folder.rglob("*"))
    assert "choose a whole checkpoint" in refused("rollback", folder / "a")
    assert "no checkpoint 'c'" in refused("rollback", folder / "c")
    assert sorted(folder.rglob("*")) == before


def test_a_mirror_copies_a_rollback(target, tmp_path):
    save(target, "a", "b", "c")
    mirror = tmp_path / "mirror"
    copies = tiepoint.mirror(target, mirror, timeout=30)
    assert [next(copies).name for _ in range(3)] == list("abc")
    tiepoint.open(target).rollback("a")
    save(target, "b", value=7)
    assert next(copies).name == "b"
    assert (names(mirror), abandoned(mirror)) == (names(target), ["b-commit-2", "c"])
    assert value_of(tiepoint.open(mirror)) == 7


def test_a_run_that_was_restored_from_a_backup_can_be_rolled_back(folder, tmp_path):
    save(tmp_path / "lost", "a", "b", "c")
    for name in "abc":
        tiepoint.copy(tmp_path / "lost" / name, folder)
    save(folder, "d", value=7)
    tiepoint.open(folder).rollback("a")
    assert (resumed_value(folder), abandoned(folder)) == (0, ["b", "c", "d"])
    save(folder, "b", value=8)
    assert resumed_value(folder) == 8


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_copy_does_not_become_the_latest_when_its_original_is_removed(folder, by_hand):
    save(folder, "step-1", "step-2")
    if by_hand:
        shutil.copytree(folder / "step-2", folder / "diverged")
    else:
        command("cp", folder / "step-2", folder / "diverged")
    command("rm", folder / "step-2")
    with pytest.warns(tiepoint.CheckpointWarning, match="passed over 'diverged'"):
        assert tiepoint.open(folder).latest().name == "step-1"
    command("rollback", folder / "diverged")
    assert resumed_value(folder) == 1


def test_a_rollback_to_a_copy_is_refused_while_its_damaged_original_would_be_loaded(folder):
    save(folder, "step-1", "step-2")
    shutil.copytree(folder / "step-1", folder / "backup")
    reader = tiepoint.open(folder)
    assert reader.rollback("backup").name == reader.latest().name == "step-1"
    (folder / "step-1/model.safetensors").write_bytes(b"")
    with pytest.raises(tiepoint.Error, match="'step-1' is the same commit.*tiepoint rm"):
        reader.rollback("backup")
    reader.delete("step-1")
    assert reader.rollback("backup").name == reader.latest().name == "backup"


def test_a_copy_with_training_state_does_not_count_beside_a_sound_commit(folder, tmp_path):
    save(folder, "weights")
    with tiepoint.Checkpointer(tmp_path / "other") as other:
        tiepoint.copy(other.save("whole", state(1), extra={"step": 1}).path, folder)
    with pytest.warns(tiepoint.CheckpointWarning, match="passed over 'whole'"):
        assert tiepoint.open(folder).latest(with_state=True) is None


def test_an_info_never_means_a_later_commit_of_its_name(target):
    save(target, "last", value=1)
    reader = tiepoint.open(target)
    commits = reader.follow()
    old = next(commits)
    save(target, "last", value=2, overwrite=True)
    with tiepoint.Checkpointer(target) as ckpt:
        for call in (reader.load, ckpt.load, reader.verify, ckpt.pin, ckpt.delete):
            with pytest.raises(tiepoint.NotFoundError):
                call(old)
        assert value_of(ckpt, "last") == 2


def test_an_info_outlasts_an_amendment(folder):
    info = save(folder, "a", files={"notes.txt": "old"})
    (folder / "a/notes.txt").write_text("new")
    tiepoint.amend(folder / "a")
    assert tiepoint.open(folder).read_file(info, "notes.txt") == b"new"


def test_wait_and_follow_agree_on_a_run_that_was_begun_again(folder):
    old = save(folder, "a", "b", "c")
    shutil.rmtree(folder)
    new = save(folder, "a")
    reader = tiepoint.open(folder)
    assert reader.wait(old, timeout=5).id == next(reader.follow(old, timeout=5)).id == new.id


def test_a_rollback_to_a_diverged_checkpoint_accepts_it(ckpt):
    ckpt.save("a", state(1))
    ckpt.save("b", state(np.inf))
    assert ckpt.rollback("b").diverged == []
    ckpt.save("c", state(np.inf))
    assert ckpt.latest().name == "c"
