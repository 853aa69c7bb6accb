"""Which checkpoint a job resumes from, after people have copied, damaged or mistyped things."""

import os
import re
import shlex
import shutil
from pathlib import Path

import pytest

import programs
import tiepoint
from ranks import command
from runs import folder_of, names, save, state, value_of

WITHOUT_PRIVATE_FOLDER = shutil.ignore_patterns(".tiepoint")


@pytest.mark.parametrize("spelling", ["step-1", "step-1/", "step-1/.", "latest"])
def test_a_checkpoint_is_refused_as_a_target(folder, spelling):
    save(folder, "step-1")
    before = sorted(folder.rglob("*"))
    advice = f"not a run; give .{re.escape(str(folder))}. as the target, and .(step-1|latest)."
    with pytest.raises(tiepoint.UsageError, match=advice):
        tiepoint.Checkpointer(f"{folder}/{spelling}").close()
    assert sorted(folder.rglob("*")) == before


def test_readers_and_commands_refuse_a_checkpoint_as_a_run(folder, tmp_path):
    path = save(folder, "step-1").path
    (tmp_path / "link").symlink_to(path)
    for target in (path, tmp_path / "link"):
        for call in ("latest", "list", "load", "verify"):
            with pytest.raises(tiepoint.UsageError, match="step-1. is a checkpoint, not a run"):
                getattr(tiepoint.open(target), call)()
    assert "not a run" in command("tiepoint", "ls", path, check=False).stderr


def test_a_daemon_refuses_a_checkpoint_as_a_run(served, daemon, folder):
    shutil.copytree(save(folder, "step-1").path, folder_of(served, daemon))
    for call in (lambda ckpt: ckpt.latest(), lambda ckpt: ckpt.save("a", state(1))):
        with (
            pytest.raises(tiepoint.UsageError, match="not a run"),
            tiepoint.Checkpointer(served) as ckpt,
        ):
            call(ckpt)


@pytest.fixture
def stranger(tmp_path):
    """The fifth commit of another run."""
    return save(tmp_path / "other", *(f"step-{n}0" for n in range(1, 6)), value=46).path


@pytest.mark.parametrize("name", ["step-50", "imported"])
def test_another_runs_checkpoint_does_not_become_the_latest(target, daemon, stranger, name):
    own = save(target, "step-100", "step-200", value=199)
    shutil.copytree(stranger, folder_of(target, daemon) / name)
    with tiepoint.Checkpointer(target, keep_last=1) as ckpt:
        for run in (ckpt, tiepoint.open(target)):
            with pytest.warns(tiepoint.CheckpointWarning, match=f"passed over .{name}.") as caught:
                assert (run.latest(), value_of(run)) == (own, 200)
            assert (len(caught), value_of(run, name)) == (1, 50)
        shown = programs.run("show", f"{target}/latest")
        assert "step-200" in shown.stdout and name in shown.stderr
        assert re.search(f"{name} .* copy", programs.run("ls", target).stdout)
        assert ckpt.save("step-300", state(300)) == tiepoint.open(target).latest()
    assert names(target) == [name, "step-300"]


def test_a_backup_within_the_run_is_neither_the_latest_nor_pruned(target):
    own = save(target, "step-1", "step-2")
    for name in ("a-backup", "the-backup"):
        shutil.copytree(own.path, Path(own.path).with_name(name))
    assert tiepoint.open(target).latest() == own
    save(target, "step-3", keep_last=1)
    assert names(target) == ["a-backup", "the-backup", "step-3"]


def test_a_renamed_checkpoint_is_the_latest_only_after_a_rollback_to_it(target):
    path = Path(save(target, "step-1", "step-2", value=1).path)
    path.rename(path.with_name("final"))
    with pytest.warns(tiepoint.CheckpointWarning, match="passed over 'final'"):
        assert value_of(tiepoint.open(target)) == 1
    tiepoint.open(target).rollback("final")
    assert value_of(tiepoint.open(target)) == 2


@pytest.mark.parametrize("ignore", [None, WITHOUT_PRIVATE_FOLDER], ids=["whole", "visible"])
def test_a_copied_run_resumes_from_its_newest(target, daemon, tmp_path, ignore):
    source, copy = tmp_path / "source", folder_of(target, daemon)
    save(source, "z", "a", "m", value=1)
    shutil.copytree(source, copy, ignore=ignore)
    with tiepoint.Checkpointer(target) as ckpt:
        assert value_of(ckpt) == 3
    save(source, "b", value=4)
    shutil.copytree(source, copy, ignore=ignore, dirs_exist_ok=True)
    assert (names(target), value_of(tiepoint.open(target))) == (["z", "a", "m", "b"], 4)
    save(target, "c", value=5)
    assert value_of(tiepoint.open(target)) == 5
    again = shutil.copytree(copy, tmp_path / "again", ignore=ignore)
    assert value_of(tiepoint.open(again)) == 5
    shutil.copytree(copy, source, dirs_exist_ok=True)
    assert value_of(tiepoint.open(source)) == 5


def test_a_run_that_was_copied_whole_goes_on_pruning(folder, tmp_path):
    save(tmp_path / "source", "a", "b")
    shutil.copytree(tmp_path / "source", folder)
    save(folder, "c", keep_last=2)
    assert names(folder) == ["b", "c"]


@pytest.mark.parametrize("had_its_own", [False, True])
def test_a_run_of_only_copies_resumes_from_the_newest(target, daemon, stranger, had_its_own):
    if had_its_own:
        save(target, "own")
        programs.run("rm", f"{target}/own")
    shutil.copytree(stranger, folder_of(target, daemon) / "a")
    shutil.copytree(Path(stranger).with_name("step-20"), folder_of(target, daemon) / "step-20")
    with tiepoint.Checkpointer(target) as ckpt:
        assert value_of(ckpt) == 50
        assert ckpt.save("step-60", state(60)) == ckpt.latest()


@pytest.mark.filterwarnings("ignore::tiepoint.CheckpointWarning")
def test_waiting_passes_over_another_runs_checkpoint(target, daemon, stranger):
    first, run = save(target, "step-100"), tiepoint.open(target)
    shutil.copytree(stranger, folder_of(target, daemon) / "step-50")
    with pytest.raises(tiepoint.TimeoutError):
        run.wait(after=first, timeout=0.02)
    second, third = save(target, "step-200"), save(target, "step-300")
    assert (run.wait(after=first), run.wait(after=second)) == (second, third)


def test_waiting_goes_on_from_a_copy_to_the_runs_first_commit(target, daemon, stranger):
    shutil.copytree(stranger, folder_of(target, daemon) / "start")
    run = tiepoint.open(target)
    start = run.wait()
    first, _ = save(target, "a"), save(target, "b")
    assert run.wait(after=start, timeout=60) == first


@pytest.mark.parametrize("ignore", [None, WITHOUT_PRIVATE_FOLDER], ids=["whole", "visible"])
def test_waiting_skips_nothing_in_a_mirror_of_a_run(folder, tmp_path, ignore):
    save(folder, "a", "b", "c")
    run = tiepoint.open(shutil.copytree(folder, tmp_path / "mirror", ignore=ignore))
    assert run.wait(after=run.list()[0], timeout=60).name == "b"


@pytest.mark.parametrize("file", ["model.safetensors", "state/table.pb", "tiepoint.json"])
@pytest.mark.parametrize(
    "harm", [lambda path: os.truncate(path, 5), os.remove], ids=["cut", "gone"]
)
def test_a_damaged_checkpoint_is_marked_and_the_error_shows_the_way_on(target, file, harm):
    harm(Path(save(target, "step-1", "step-2", "step-3", value=1).path, file))
    rows = programs.run("ls", target).stdout.splitlines()
    assert [row.split()[0] for row in rows if row.endswith("damaged")] == ["step-3"]
    with tiepoint.Checkpointer(target) as ckpt:
        assert [info.name for info in ckpt.list() if file in (info.damage or "")] == ["step-3"]
        for run in (tiepoint.open(target), ckpt):
            with pytest.raises(tiepoint.CorruptionError, match="step-2.*tiepoint rm") as failure:
                value_of(run)
        assert value_of(ckpt, "step-2") == 2
        with pytest.raises(tiepoint.ExistsError, match="damaged.*tiepoint rm"):
            ckpt.save("step-3", state(3))
        (advice,) = re.findall("`(tiepoint rm.*)`", str(failure.value))
        words = shlex.split(advice)
        command(*words, *([] if words[2:] else [f"{target}/step-3"]))
        assert value_of(ckpt) == 2
        ckpt.save("step-3", state(3))


def test_the_last_whole_checkpoint_is_one_of_the_runs_own(folder, stranger):
    save(folder, "step-1", "step-2", "step-3")
    shutil.copytree(stranger, folder / "imported")
    for name in ("step-2", "step-3"):
        os.truncate(folder / name / "model.safetensors", 5)
    with pytest.raises(tiepoint.CorruptionError, match="is .step-1."):
        value_of(tiepoint.open(folder), "step-3")


@pytest.mark.parametrize("kind", [str, Path])
def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert save(kind("~/ckpt"), "a").path == str(tmp_path / "home/ckpt/a")
    assert names(kind("~/ckpt")) == ["a"]
    programs.run("verify", "~/ckpt/a")
    programs.run("export", "~/ckpt/a", "~/plain")
    programs.run("import", "~/plain", "~/ckpt/b")
    assert (os.listdir(tmp_path), names(kind("~/ckpt"))) == (["home"], ["a", "b"])
