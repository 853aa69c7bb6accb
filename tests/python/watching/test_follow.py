"""Reader.follow gives every commit to a reader that is slower than the trainer."""

import shutil

import numpy as np
import pytest

import tiepoint


def save(ckpt, *steps):
    return [ckpt.save(f"step-{n}", {"w": np.full(3, n)}, step=n) for n in steps]


def steps_in(ckpt):
    return [info.step for info in ckpt.list()]


def test_a_slow_evaluator_gets_all_five(target):
    run = tiepoint.open(target)
    with tiepoint.Checkpointer(target, keep_last=1) as ckpt:
        save(ckpt, 1)
        commits = run.follow(timeout=0.2)
        save(ckpt, 2, 3, 4, 5)
        assert [run.load(next(commits)).model["w"][0] for _ in range(5)] == [1, 2, 3, 4, 5]
        save(ckpt, 6)
        assert steps_in(ckpt) == [5, 6]
        assert next(commits).step == 6
        with pytest.raises(tiepoint.TimeoutError):
            next(commits)
        save(ckpt, 7)
        assert steps_in(ckpt) == [7]


def test_what_is_beyond_the_hold_is_pruned_with_a_warning(target):
    with tiepoint.Checkpointer(target, keep_last=1) as ckpt:
        save(ckpt, 1)
        commits = tiepoint.open(target).follow(hold=1)
        assert next(commits).step == 1
        save(ckpt, 2, 3, 4, 5)
        assert steps_in(ckpt) == [1, 2, 5]
        with pytest.warns(tiepoint.CheckpointWarning, match="skipped up to 2 commits before"):
            assert [next(commits).step for _ in range(2)] == [2, 5]


def test_it_begins_after_a_given_commit_and_outlasts_the_run(folder):
    commits = tiepoint.open(folder).follow()
    with tiepoint.Checkpointer(folder) as ckpt:
        first = save(ckpt, 1, 2)[0]
    assert next(tiepoint.open(folder).follow(first)).step == 2
    assert [next(commits).step for _ in range(2)] == [1, 2]
    shutil.rmtree(folder)
    with tiepoint.Checkpointer(folder) as ckpt:
        save(ckpt, 9)
    assert next(commits).step == 9


def test_an_older_copy_that_comes_late_is_not_passed_over_in_silence(ckpt, tmp_path):
    first, second, third = save(ckpt, 1, 2, 3)
    copies = tmp_path / "copies"
    tiepoint.copy(second.path, copies)
    commits = tiepoint.open(copies).follow()
    assert next(commits).step == 2
    for info in (first, third):
        tiepoint.copy(info.path, copies)
    with pytest.warns(tiepoint.CheckpointWarning, match="skipped .*step-1.*copied in after"):
        assert next(commits).step == 3


def test_a_damaged_commit_and_a_lease_that_cannot_be_written_warn(ckpt, folder):
    save(ckpt, 1, 2)
    (folder / "step-1/state/table.pb").write_text("damage")
    (folder / ".tiepoint/readers").write_text("in the way")
    with pytest.warns(tiepoint.CheckpointWarning) as caught:
        assert next(tiepoint.open(folder).follow()).step == 2
    assert [str(one.message)[:16] for one in caught] == ["cannot write a l", "skipped a commit"]
