import os

import pytest

import tiepoint
from programs import refused, run
from runs import eventually, save, serving, unprivileged
from trained import as_json, train_run


def test_it_finds_runs_at_any_depth_and_adds_them_up(tmp_path):
    for name in ("a", "team/x/b", "a/trial", ".hidden/c"):
        train_run(tmp_path / name, steps=2)
    (tmp_path / "team/loop").symlink_to(tmp_path)
    (tmp_path / "a/best").symlink_to("step-1")
    (tmp_path / "team/notes.txt").write_text("no run")
    os.remove(tmp_path / "team/x/b/step-1/model.safetensors")

    found = tiepoint.runs(tmp_path)
    assert [(one.name, one.checkpoints, one.damaged, one.last, one.step) for one in found] == [
        ("a", 3, 0, "step-2", 2),
        ("a/trial", 2, 0, "step-2", 2),
        ("team/x/b", 2, 1, "step-2", 2),
    ]
    size = sum(info.size for info in tiepoint.open(found[1].target).list())
    assert {one.size for one in found} == {size}
    assert size / 3 < found[0].state_size < size
    for command in ("runs", "ls", "status"):
        assert as_json(command, tmp_path)["total"] == {
            "runs": 3,
            "checkpoints": 7,
            "size": 3 * size,
            "state_size": 3 * found[0].state_size,
        }
        assert run(command, tmp_path).stdout.splitlines()[-1].startswith("total of 3 runs")
    assert [one.name for one in tiepoint.runs(tmp_path / "a")] == [".", "trial"]
    assert [one["name"] for one in as_json("ls", tmp_path / "a/trial")] == ["step-1", "step-2"]


def test_it_shows_the_job_that_trains(tmp_path):
    with serving(tmp_path) as address:
        for root in (address, tmp_path):
            with tiepoint.Checkpointer(f"{root}/run", save_every=1) as ckpt:
                ckpt.latest()
                assert tiepoint.runs(root)[0].trainer
                assert "trained by" in run("status", root).stdout
            assert eventually(lambda root=root: tiepoint.runs(root)[0].trainer is None)


def test_it_shows_a_save_that_waits_for_a_rank(tmp_path):
    with serving(tmp_path) as address:
        ckpt = tiepoint.Checkpointer(f"{address}/new", rank=0, world_size=2, job_id="j", timeout=3)
        future = ckpt.save_async("first", {})
        assert eventually(lambda: [one.saving for one in tiepoint.runs(address)] == [["first"]])
        assert "saving first (declaring)" in run("ls", address).stdout
        assert isinstance(future.exception(), tiepoint.TimeoutError)
        ckpt.close()


def test_a_daemons_json_listing_has_each_checkpoint(tmp_path):
    save(tmp_path / "a", "x", "y")
    with serving(tmp_path) as address:
        assert [(one["run"], one["name"]) for one in as_json("ls", address)] == [
            ("a", "x"),
            ("a", "y"),
        ]
        assert as_json("status", address) == []
        assert as_json("runs", f"{address}/a")["runs"][0]["checkpoints"] == 2


def passes_a_forbidden_folder(root):
    closed, own = tiepoint.runs(root)
    assert "Permission denied" in closed.error
    assert (own.name, own.checkpoints, own.error) == ("own", 1, None)


def test_a_folder_that_may_not_be_read_is_reported_and_stops_nothing(tmp_path):
    save(tmp_path / "own", "a")
    (tmp_path / "closed").mkdir(0)
    unprivileged(passes_a_forbidden_folder, tmp_path)


def test_names_stay_text_and_mistakes_are_named(tmp_path):
    save(tmp_path / "\x1b[2Jred", "a")
    assert "\x1b" not in run("ls", tmp_path).stdout
    assert "there is no folder" in refused("runs", tmp_path / "absent")
    with pytest.raises(tiepoint.UsageError, match="is a checkpoint"):
        tiepoint.runs(tmp_path / "\x1b[2Jred" / "a")
