"""`tiepoint cp`, with and without --follow."""

import os
import random
import shutil
import subprocess
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import tiepoint
from checks import assert_same
from copies import assert_travels, files_of
from manual import ROOT
from ranks import command


def save(ckpt, step, size=10, **options):
    return ckpt.save(f"step-{step}", {"w": np.full(size, step)}, step=step, **options)


def listed(target):
    return [info.name for info in tiepoint.open(target).list()]


def test_a_checkpoint_goes_to_a_daemon_and_back_whole(tmp_path, served):
    assert_travels(tmp_path / "first", served, tmp_path / "back")


def test_a_copy_is_a_visitor(ckpt, folder, tmp_path):
    for step in (1, 2, 3):
        save(ckpt, step)
    with tiepoint.Checkpointer(tmp_path / "other", keep_last=1) as other:
        for name in ("step-3", "step-1"):
            assert tiepoint.copy(folder / name, tmp_path / "other").copied
        assert other.latest().name == "step-3"
        save(other, 10)
        tiepoint.copy(folder / "step-2", tmp_path / "other")
        save(other, 11)
        assert other.latest().name == "step-11"
    assert listed(tmp_path / "other") == ["step-1", "step-2", "step-3", "step-11"]


def test_one_of_release_1_is_a_visitor_too(ckpt, folder):
    save(ckpt, 0)
    made = tiepoint.copy(ROOT / "tests/formats/run-v1/step-2", folder)
    assert files_of(made.path) == files_of(ROOT / "tests/formats/run-v1/step-2")
    with pytest.warns(tiepoint.CheckpointWarning, match="passed over 'step-2'"):
        assert ckpt.latest().name == "step-0"


def test_the_second_argument_is_a_run_or_a_name_in_one(ckpt, folder, tmp_path, served):
    save(ckpt, 1)
    for given, made in [
        (tmp_path / "new", tmp_path / "new/step-1"),
        (tmp_path / "new/best", tmp_path / "new/best"),
        (f"{tmp_path}/new/inner/", tmp_path / "new/inner/step-1"),
        (folder / "best", folder / "best"),
    ]:
        assert command("tiepoint", "cp", folder / "latest", given).stdout == f"copied {made}\n"
    command("tiepoint", "cp", folder / "latest", f"{served}/named")
    assert listed(served) == ["named"] and ckpt.latest().name == "step-1"
    again = ["tiepoint", "cp", folder / "latest", tmp_path / "new"]
    assert "exists" in command(*again, check=False).stderr
    command(*again, "--overwrite")
    assert f"{folder}/latest" in command("tiepoint", "cp", folder, served, check=False).stderr


@pytest.mark.parametrize("file", ["model.safetensors", "notes.txt", "state/per_rank.bin"])
def test_a_damaged_source_commits_nothing(ckpt, tmp_path, file):
    extra = {"own": tiepoint.PerRank(1)}
    path = Path(save(ckpt, 1, files={"notes.txt": "text"}, extra=extra).path)
    data = bytearray((path / file).read_bytes())
    data[-1] ^= 1
    (path / file).write_bytes(data)
    with pytest.raises(tiepoint.CorruptionError, match=file):
        tiepoint.copy(path, tmp_path / "copy")
    assert not (tmp_path / "copy").exists()


def test_what_is_left_out_is_named(ckpt, tmp_path):
    path = Path(save(ckpt, 1, files={"empty": ""}).path)
    (path / "scores.csv").symlink_to("empty")
    with pytest.warns(tiepoint.CheckpointWarning, match="left out 'scores.csv'"):
        assert Path(tiepoint.copy(path, tmp_path / "copy").path, "empty").exists()


def test_its_memory_does_not_grow_with_the_checkpoint(ckpt, tmp_path):
    def peak_kib(mib):
        path = ckpt.save(f"a-{mib}", {"w": torch.zeros(1).expand(mib << 18)}).path
        pid = os.posix_spawnp("tiepoint", ["tiepoint", "cp", path, tmp_path / "copy"], os.environ)
        status, peak = Path(f"/proc/{pid}/status"), 0
        while os.waitpid(pid, os.WNOHANG) == (0, 0):
            peak = max([peak, *(int(line.split()[1]) for line in status.open() if "VmHWM" in line)])
            time.sleep(0.001)
        shutil.rmtree(tmp_path / "copy")
        ckpt.delete("latest")
        return peak

    assert peak_kib(1000) < peak_kib(100) + 30_000


def test_a_mirror_keeps_the_order_and_prunes_only_its_own(ckpt, folder, target, tmp_path):
    target = tmp_path / "mirror" if target == folder else target
    tiepoint.copy(save(ckpt, 0).path, target, "by-hand")
    save(ckpt, 1)
    save(ckpt, 2)
    copies = tiepoint.mirror(folder, target, keep_last=2, timeout=0.2)
    assert [next(copies).name for _ in range(2)] == ["step-1", "step-2"]
    copies.close()
    save(ckpt, 3)
    save(ckpt, 2, size=5, overwrite=True)
    copies = tiepoint.mirror(folder, target, keep_last=2, timeout=0.2)
    assert [next(copies).name for _ in range(2)] == ["step-3", "step-2"]
    with pytest.raises(tiepoint.TimeoutError):
        next(copies)
    assert listed(target) == ["by-hand", "step-3", "step-2"]
    assert len(tiepoint.open(target).load().model["w"]) == 5
    with pytest.raises(tiepoint.UsageError, match="its own mirror"):
        tiepoint.mirror(target, f"{target}/")


def saved_run(run, *steps):
    with tiepoint.Checkpointer(run) as ckpt:
        for step in steps:
            save(ckpt, step, files={"notes.txt": "a"})
    return run


def mirrored(source, target, **rules):
    """What a mirror copies until it has caught up."""
    names = []
    with pytest.raises(tiepoint.TimeoutError):
        for copy in tiepoint.mirror(source, target, timeout=0.2, **rules):
            names.append(copy.name)
    return names


def test_a_mirror_leaves_the_copies_of_another_run_alone(tmp_path):
    older, newer = saved_run(tmp_path / "older", 7, 8), saved_run(tmp_path / "newer", 1, 2)
    mirror = tmp_path / "mirror"
    assert mirrored(newer, mirror) == ["step-1", "step-2"]
    assert mirrored(older, mirror, keep_last=1) == ["step-8"]
    with pytest.raises(tiepoint.Error, match="another run's checkpoint"):
        mirrored(saved_run(tmp_path / "third", 2), mirror)
    assert sorted(listed(mirror)) == ["step-1", "step-2", "step-8"]


def test_a_mirror_goes_on_after_its_source_was_restored(tmp_path):
    run, mirror = saved_run(tmp_path / "run", 1), tmp_path / "mirror"
    shutil.copytree(run, tmp_path / "backup")
    assert len(mirrored(saved_run(run, 2, 3, 4), mirror)) == 4
    shutil.rmtree(run)
    (tmp_path / "backup").rename(run)
    assert mirrored(saved_run(run, 20, 30), mirror) == ["step-20", "step-30"]


def test_a_mirror_tells_of_damage(tmp_path):
    run, mirror = saved_run(tmp_path / "run", 1, 2, 3), tmp_path / "mirror"
    os.truncate(run / "step-3/model.safetensors", 10)
    (run / "step-1/tiepoint.json").write_text("x")
    with pytest.warns(tiepoint.CheckpointWarning) as caught:
        assert mirrored(run, mirror, keep_last=1) == ["step-2"]
    text = " ".join(str(warning.message) for warning in caught)
    assert "step-1" in text and "step-3" in text


def test_a_mirror_goes_on_beside_a_pinned_copy_whose_name_is_saved_again(ckpt, folder, tmp_path):
    mirror = tmp_path / "mirror"
    save(ckpt, 1)
    assert mirrored(folder, mirror) == ["step-1"]
    command("tiepoint", "pin", mirror / "step-1")
    save(ckpt, 1, size=5, overwrite=True)
    save(ckpt, 2)
    with pytest.warns(tiepoint.CheckpointWarning, match="in the mirror is pinned"):
        assert mirrored(folder, mirror) == ["step-1-commit-2", "step-2"]
    run = tiepoint.open(mirror)
    assert [len(run.load(info).model["w"]) for info in run.list()] == [10, 5, 10]
    assert mirrored(folder, mirror) == []


def test_a_link_to_a_checkpoint_makes_no_folder_a_run(tmp_path):
    run, home = saved_run(tmp_path / "run", 1, 2), tmp_path / "home"
    home.mkdir()
    (home / "best").symlink_to(run / "step-2")
    command("tiepoint", "cp", run / "step-1", home / "backup")
    assert listed(home / "backup") == ["step-1"]
    refused = command("tiepoint", "cp", run / "latest", home / "mirror", "--follow", check=False)
    assert "not a run" in refused.stderr
    words = ["diff", run / "step-1", run / "step-2", "--only=w", "--only=ww"]
    assert "no tensor with 'ww'" in command("tiepoint", *words, check=False).stderr


def test_a_mirror_that_is_killed_at_random_ends_with_the_newest(folder, tmp_path):
    chance, mirror, size, last = random.Random(0), tmp_path / "mirror", 1_000_000, 30

    def train():
        with tiepoint.Checkpointer(folder, keep_last=1) as ckpt:
            for step in range(1, last + 1):
                save(ckpt, step, size)
                time.sleep(0.1)

    def start():
        words = ["tiepoint", "cp", folder, mirror, "--follow", "--keep-last=2"]
        return subprocess.Popen(words, stdout=subprocess.PIPE, text=True)

    trainer, run = threading.Thread(target=train), tiepoint.open(mirror)
    trainer.start()
    while trainer.is_alive():
        with start() as process:
            time.sleep(chance.random() * 0.3)
            process.kill()
        for info in run.list():
            assert_same(run.load(info).model["w"], torch.full((size,), info.step))
    with start() as process:
        deadline = time.monotonic() + 60
        while listed(mirror)[-1:] != [f"step-{last}"] and time.monotonic() < deadline:
            time.sleep(0.05)
        time.sleep(0.5)
        process.terminate()
        assert process.wait() == 0
    assert run.latest().step == last and len(run.list()) <= 3
    assert not list(mirror.glob(".tiepoint/staging/*"))
