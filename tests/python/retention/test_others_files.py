"""Pruning and overwriting remove only what a save wrote, and never through a link."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

import programs
import tiepoint
from ranks import command
from runs import (
    LARGE,
    by_both_routes,
    calling,
    eventually,
    folder_of,
    leftovers,
    names,
    save,
    state,
    unprivileged,
    value_of,
)

THEIRS = {"tokenizer.json": b"tokens", "eval/scores.json": b"0.9", "state/notes.txt": b"notes"}


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def read(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def edit(path):
    """Changes a file in place, and keeps its length."""
    with open(path, "r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"mine")
    return path.read_bytes()


@pytest.fixture
def base(tmp_path):
    """Another run's pinned checkpoint, with a user's files in it."""
    folder = Path(save(tmp_path / "base", "step-1000", value=7).path)
    programs.run("pin", folder)
    write(folder, THEIRS)
    return folder


LINKS = {
    "absolute": lambda source, path: path.symlink_to(source),
    "relative": lambda source, path: path.symlink_to(os.path.relpath(source, path.parent)),
    "cp -rs": lambda source, path: command("cp", "-rs", source, path),
    "cp -al": lambda source, path: command("cp", "-al", source, path),
}


@pytest.mark.parametrize("link", LINKS)
def test_a_linked_checkpoint_loads_and_is_never_pruned(folder, base, link):
    before = read(base)
    folder.mkdir()
    LINKS[link](base, folder / base.name)
    with tiepoint.Checkpointer(folder, keep_last=1) as ckpt:
        assert value_of(ckpt) == 7
        ckpt.save("step-1001", state(1))
        ckpt.save("step-1002", state(2))
        assert read(base) == before
        assert (value_of(ckpt), value_of(ckpt, base.name)) == (2, 7)
    assert names(folder) == ["step-1000", "step-1002"]


@pytest.mark.parametrize("link", LINKS)
def test_deleting_a_link_keeps_what_it_leads_to(folder, base, link):
    before = read(base)
    save(folder, "own")
    LINKS[link](base, folder / base.name)
    programs.run("rm", folder / base.name)
    assert read(base) == before
    assert not os.path.lexists(folder / base.name)


@pytest.mark.filterwarnings("ignore::tiepoint.CheckpointWarning")
@pytest.mark.parametrize("link", LINKS)
def test_overwriting_a_link_keeps_what_it_leads_to(folder, base, link):
    before = read(base)
    folder.mkdir()
    LINKS[link](base, folder / base.name)
    save(folder, base.name, value=1, overwrite=True)
    assert read(base) == before
    assert value_of(tiepoint.open(folder)) == 1


@pytest.mark.filterwarnings("ignore::tiepoint.CheckpointWarning")
@pytest.mark.parametrize("entry", ["state", "ema", "model.safetensors"])
def test_pruning_follows_no_link_within_a_checkpoint(target, daemon, tmp_path, entry):
    old, archive = Path(save(target, "old", parts={"ema": state(1)}).path), tmp_path / "archive"
    archive.mkdir()
    shutil.move(old / entry, archive / entry)
    (old / entry).symlink_to(archive / entry)
    before = read(archive)
    save(target, "new", keep_last=1)
    assert eventually(lambda: not leftovers(folder_of(target, daemon)))
    assert read(archive) == before
    assert (names(target), os.listdir(old)) == (["new"], [entry])


def test_an_overwrite_keeps_a_users_files(target):
    best = Path(save(target, "best").path)
    write(best, THEIRS)
    (best / "empty").mkdir()
    (best / "dangling").symlink_to("nothing")
    save(target, "best", "best", value=1, overwrite=True)
    assert eventually(lambda: not leftovers(best.parent))
    assert THEIRS.items() <= read(best).items()
    assert (best / "empty").is_dir() and (best / "dangling").is_symlink()
    assert value_of(tiepoint.open(target)) == 2
    programs.run("verify", f"{target}/best")


@pytest.mark.parametrize(
    ("theirs", "renamed"),
    [
        ("config.json", "config.json.replaced"),
        ("config.json/draft", "config.json.replaced/draft"),
        ("ema", "ema.replaced"),
        ("ema/model.safetensors", "ema/model.safetensors.replaced"),
        ("model.safetensors.index.json", "model.safetensors.index.json.replaced"),
    ],
)
def test_a_file_in_the_way_of_an_overwrite_is_renamed_with_a_warning(target, theirs, renamed):
    best = Path(save(target, "best").path)
    write(best, {theirs: b"mine"})
    with pytest.warns(tiepoint.CheckpointWarning, match=r"\.replaced") as caught:
        save(target, "best", files={"config.json": "{}"}, parts={"ema": state(1)}, overwrite=True)
    assert (len(caught), read(best)[renamed]) == (1, b"mine")
    tiepoint.open(target).verify("best")


def test_a_file_that_was_renamed_once_keeps_that_name(folder):
    best = Path(save(folder, "best", files={"config.json": "{  }"}).path)
    for text in (b"first", b"second"):
        write(best, {"config.json": text})
        with pytest.warns(tiepoint.CheckpointWarning, match="config.json.replaced"):
            save(folder, "best", files={"config.json": "{  }"}, overwrite=True)
    found = read(best)
    assert (found["config.json.replaced"], found["config.json.replaced-2"]) == (b"first", b"second")


@pytest.mark.parametrize("size", [4, LARGE])
@pytest.mark.parametrize("then", ["nothing", "touch", "copy the run"])
def test_pruning_keeps_a_file_that_was_edited(folder, size, then):
    old = Path(save(folder, "old", size=size).path)
    edited = edit(old / "model.safetensors")
    if then == "touch":  # As people do where old files are purged.
        command("touch", old / "model.safetensors")
        command("touch", old / "tiepoint.json")
    elif then == "copy the run":
        folder = shutil.copytree(folder, folder.with_name("copy"), copy_function=shutil.copy)
        old = folder / "old"
        command("touch", old / "tiepoint.json")  # It may be copied last.
    with pytest.warns(tiepoint.CheckpointWarning, match="model.safetensors.*changed"):
        save(folder, "new", keep_last=1)
    assert read(old) == {"model.safetensors": edited}


def test_pruning_keeps_an_older_folder_that_took_the_place_of_a_part(folder, tmp_path):
    mine = Path(save(tmp_path / "base", "a", parts={"ema": state(1, LARGE)}).path, "ema")
    before = read(mine)
    old = Path(save(folder, "old", parts={"ema": state(2, LARGE)}).path)
    shutil.rmtree(old / "ema")
    mine.rename(old / "ema")
    with pytest.warns(tiepoint.CheckpointWarning, match="ema/model.safetensors"):
        save(folder, "new", keep_last=1)
    assert read(old / "ema") == before


def overwrite_around_closed_folders(root):
    for target, run in by_both_routes(root):
        save(target, "best")
        modes = {"read-only": 0o555, "closed": 0}
        for name, mode in modes.items():
            write(run / "best" / name, THEIRS)
            (run / "best" / name).chmod(mode)
        save(target, "best", overwrite=True)
        assert eventually(lambda run=run: not leftovers(run))
        for name, mode in modes.items():
            assert (run / "best" / name).stat().st_mode & 0o777 == mode
            (run / "best" / name).chmod(0o755)
            assert read(run / "best" / name) == THEIRS


def test_an_overwrite_keeps_folders_that_may_not_be_written(tmp_path):
    unprivileged(overwrite_around_closed_folders, tmp_path)


def overwrite_for_a_while(folder):
    with tiepoint.Checkpointer(folder) as ckpt:
        print(flush=True)
        for _ in range(500):
            ckpt.save("best", state(1), overwrite=True)


def kill_during_an_overwrite(folder, when):
    with subprocess.Popen(calling(overwrite_for_a_while, folder), stdout=subprocess.PIPE) as child:
        try:
            child.stdout.readline()
            while not when() and child.poll() is None:
                pass
        finally:
            child.kill()


# Enough that moving them takes a while.
MANY = THEIRS | {f"sample-{number:03}": b"%d" % number for number in range(300)}


def test_a_users_files_outlast_kills_during_overwrites(folder):
    best = Path(save(folder, "best", value=1).path)
    write(best, MANY)
    moments = [
        lambda: any(folder.glob(".tiepoint/overwrites/*")),
        lambda: not (best / "sample-000").exists(),
        # The next recovers from that, and is killed while it does.
        lambda: (best / "sample-100").exists(),
        lambda: (best / "sample-100").exists() and not (best / "sample-299").exists(),
    ]
    for moment in moments:
        kill_during_an_overwrite(folder, moment)
        assert value_of(tiepoint.open(folder)) == 1
    save(folder, "next")
    assert MANY.items() <= read(best).items()
    assert not leftovers(folder) and not list(best.glob("*.replaced*"))
    programs.run("verify", best)


def test_a_job_that_resumes_after_a_kill_finds_the_users_files_before_it_saves(folder):
    best = Path(save(folder, "best", value=1).path)
    write(best, MANY)
    kill_during_an_overwrite(folder, lambda: not (best / "sample-000").exists())
    with tiepoint.Checkpointer(folder) as ckpt:
        assert value_of(ckpt) == 1
        assert MANY.items() <= read(best).items()
