"""Copies, mirrors and exports have all that their source has, and show it to nobody else."""

import concurrent.futures
import contextlib
import os
import stat
import subprocess
import time

import pytest
import torch

import tiepoint
from ending import daemon_at
from programs import run as command
from ranks import command as any_command
from runs import UNPRIVILEGED, folder_of, names, save, state, value_of


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "tiepoint.json")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def catch_up(source, mirror):
    with contextlib.suppress(tiepoint.TimeoutError):
        list(tiepoint.mirror(source, mirror, timeout=0.2))


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("how", ["cp", "export", "mirror"])
def test_files_that_were_added_by_hand_come_along(target, daemon, tmp_path, how):
    save(target, "a")
    source, out = folder_of(target, daemon) / "a", tmp_path / "out"
    (source / "eval").mkdir()
    added = {"generation_config.json": b'{"eos_token_id": 7}', "eval/scores.txt": b"1" * 300_000}
    for path, text in added.items():
        (source / path).write_bytes(text)
    if how == "mirror":
        catch_up(target, out)
    else:
        command(how, f"{target}/a", out if how == "cp" else out / "a")
    assert contents(out / "a").items() >= added.items()


def test_what_cannot_come_along_is_named(folder, tmp_path):
    save(folder, "a")
    (folder / "a/.hidden").touch()
    (folder / "a/link").symlink_to("/etc/passwd")
    for verb in ("cp", "export"):
        assert "left out '.hidden', 'link'" in command(verb, folder / "a", tmp_path / verb).stderr


@pytest.mark.parametrize("overwrite", [True, False])
def test_what_pruning_has_left_of_your_files_does_not_block_the_name(target, daemon, overwrite):
    best = folder_of(target, daemon) / "best"
    with tiepoint.Checkpointer(target, keep_last=1) as ckpt:
        ckpt.save("best", state(1))
        (best / "eval.json").write_text("mine")
        for value in (2, 3):
            ckpt.save(f"step-{value}", state(0))
            ckpt.save("best", state(value), overwrite=overwrite)
            assert value_of(ckpt, "best") == value
    assert (best / "eval.json").read_text() == "mine"


def test_a_mirror_goes_on_after_a_copy_was_overwritten_by_hand(folder, tmp_path):
    mirror = tmp_path / "mirror"
    save(folder, "last", value=1)
    catch_up(folder, mirror)
    command("cp", "--overwrite", folder / "last", mirror)
    save(folder, "last", value=2, overwrite=True)
    catch_up(folder, mirror)
    assert (names(mirror), value_of(tiepoint.open(mirror))) == (["last"], 2)


def test_a_mirror_outlasts_a_target_that_is_down(folder, tmp_path):
    save(folder, "a")
    with daemon_at(tmp_path / "served") as address:
        copies = tiepoint.mirror(folder, f"grpc://{address}/mirror", timeout=60)
        next(copies)
    save(folder, "b")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        copy = pool.submit(next, copies)
        time.sleep(6)
        with daemon_at(tmp_path / "served", address):
            assert copy.result().name == "b"


@pytest.mark.parametrize("when", ["before the copy", "after the copy"])
@pytest.mark.filterwarnings("ignore:skipped a commit")
def test_a_mirror_carries_an_amendment_over(folder, tmp_path, when):
    mirror = tmp_path / "mirror"
    save(folder, "a", "b", files={"config.json": "old"})
    if when == "before the copy":
        (folder / "a/config.json").write_text("new")
    catch_up(folder, mirror)
    (folder / "a/config.json").write_text("new")
    tiepoint.amend(folder / "a")
    catch_up(folder, mirror)
    assert names(mirror) == ["a", "b"]
    assert contents(mirror / "a") == contents(folder / "a")


@pytest.mark.filterwarnings("ignore:skipped")
def test_a_mirror_ends_equal_to_a_source_that_is_amended_all_the_while(folder, tmp_path):
    save(folder, "a", size=4_000_000, files={"config.json": "0"})
    words = ["tiepoint", "cp", "--follow", folder, tmp_path / "mirror"]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as mirror:
        try:
            for number in range(1, 30):
                (folder / "a/config.json").write_text(str(number))
                tiepoint.amend(folder / "a")
            copy, end = tmp_path / "mirror/a/config.json", time.monotonic() + 30
            while not (copy.exists() and copy.read_text() == "29"):
                assert mirror.poll() is None and time.monotonic() < end
                time.sleep(0.05)
        finally:
            mirror.terminate()


def test_commits_within_the_hold_of_either_of_two_followers_are_not_pruned(target):
    """The one follower swaps its lease all the time, while the pruner looks at the other's."""
    count = 150

    def follow(commits, pause):
        steps = []
        for info in commits:
            steps.append(info.step)
            time.sleep(pause)
            if info.step == count:
                return steps

    with tiepoint.Checkpointer(target, keep_last=1) as ckpt:
        ckpt.save("step-1", state(1), step=1)
        followers = [tiepoint.open(target).follow(hold=count, timeout=60) for _ in range(2)]
        with concurrent.futures.ThreadPoolExecutor() as pool:
            seen = pool.map(follow, followers, [0, 0.03])
            for step in range(2, count + 1):
                ckpt.save(f"step-{step}", state(step), step=step)
            assert list(seen) == [list(range(1, count + 1))] * 2


@pytest.mark.parametrize("how", ["follow", "mirror"])
def test_catching_up_does_not_list_the_run_for_each_commit(folder, tmp_path, how):
    """A listing would find the stranger, and warn of it."""
    save(folder, *"abcd")
    reader = tiepoint.open(folder)
    commits = reader.follow() if how == "follow" else tiepoint.mirror(folder, tmp_path / "mirror")
    next(commits)
    (folder / "stranger").mkdir()
    (folder / "stranger/tiepoint.json").write_text("damaged")
    assert [next(commits).name for _ in range(3)] == list("bcd")


@pytest.mark.parametrize("how", ["amend", "cp", "export", "import", "mirror", "overwrite"])
def test_no_step_shows_a_private_file_to_others(folder, tmp_path, how):
    save(folder, "a", files={"secret.txt": "old", "config.json": "{}"})
    source, out = folder / "a", tmp_path / "out"
    if how == "import":
        command("export", source, source := tmp_path / "exported")
    (source / "added.txt").write_text("mine")
    (source / "secret.txt").chmod(0o600)
    source.chmod(0o700)
    if how == "amend":
        (source / "secret.txt").write_text("new")
        tiepoint.amend(source)
    elif how == "overwrite":
        save(folder, "a", overwrite=True)
    elif how == "mirror":
        catch_up(folder, out)
    else:
        command(how, source, out if how == "cp" else out / "a")
    result = source if how in ("amend", "overwrite") else out / "a"
    if how not in ("export", "overwrite"):
        assert mode(result) == 0o700
    private = {"overwrite": ["added.txt"], "export": os.listdir(result)}.get(how, ["secret.txt"])
    assert {mode(result / name) for name in private} == {0o600}


def test_nor_does_an_import_from_pytorchs_format(folder, tmp_path):
    torch.save({"w": torch.ones(1)}, source := tmp_path / "private.pt")
    source.chmod(0o600)
    tiepoint.import_torch(source, folder / "a")
    assert (mode(folder / "a"), mode(folder / "a/model.safetensors")) == (0o700, 0o600)


def test_a_daemon_writes_under_the_jobs_umask(served, daemon):
    earlier = os.umask(0o077)
    try:
        save(served, "a")
    finally:
        os.umask(earlier)
    top = folder_of(served, daemon) / "a"
    assert {mode(path) for path in [top, *top.rglob("*")]} == {0o700, 0o600}


def test_a_run_whose_parent_may_not_be_entered_says_so(tmp_path):
    save(tmp_path / "closed/run", "a")
    (tmp_path / "closed").chmod(0)
    result = any_command(*UNPRIVILEGED, "tiepoint", "ls", tmp_path / "closed/run", check=False)
    (tmp_path / "closed").chmod(0o700)
    assert "Permission denied" in result.stderr
