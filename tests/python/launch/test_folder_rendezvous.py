"""Ranks meet in the run's folder: on NFS, as other users, and among files that are not theirs."""

import concurrent.futures
import errno
import hashlib
import io
import os
import stat
import threading
import time
from pathlib import Path

import pytest

import tiepoint
from tiepoint._launch import rendezvous as _rendezvous


def meet(folder, rank, world_size=2, message=b"m", timeout=10):
    broadcast = _rendezvous.through_folder(str(folder), "job", rank, world_size, timeout)
    return broadcast(b"" if rank else message)


def all_meet(folder, world_size=2):
    with concurrent.futures.ThreadPoolExecutor(world_size) as pool:
        messages = pool.map(lambda rank: meet(folder, rank, world_size), range(world_size))
        assert list(messages) == [b"m"] * world_size


def private_folders(folder):
    return [folder / ".tiepoint", folder / ".tiepoint" / "rendezvous"]


def stem(rank, name):
    return f"{hashlib.sha256(b'2 job').hexdigest()[:16]}-{rank}-{name}"


class NameCache(threading.local):
    """Each thread is an NFS client, which remembers whether a name exists until it lists the
    name's folder or changes the name itself."""

    def __init__(self):
        self.exists = {}

    def install(self, monkeypatch):
        for module, name in ((os, "stat"), (os, "lstat"), (os, "open"), (io, "open")):
            monkeypatch.setattr(module, name, self.looking(getattr(module, name), name))
        for name in ("listdir", "scandir"):
            monkeypatch.setattr(os, name, self.listing(getattr(os, name)))
        monkeypatch.setattr(os, "mkdir", self.making(os.mkdir))
        replace = os.replace

        def replacing(old, new, **options):
            replace(old, new, **options)
            self.exists[self.path(new, {"dir_fd": options.get("dst_dir_fd")})] = os.stat_result(
                [stat.S_IFREG] + [0] * 9
            )

        monkeypatch.setattr(os, "replace", replacing)

    def path(self, name, options):
        folder = options.get("dir_fd")
        return Path(os.readlink(f"/proc/self/fd/{folder}") if folder else "", name)

    def refuse_missing(self, *paths):
        for path in paths:
            if self.exists.get(path) is False:
                raise FileNotFoundError(errno.ENOENT, "cached", str(path))

    def looking(self, function, kind):
        def look(name, *arguments, **options):
            if isinstance(name, int):
                return function(name, *arguments, **options)
            path = self.path(name, options)
            self.refuse_missing(path, *path.parents)
            if kind != "open" and self.exists.get(path):
                return self.exists[path]
            try:
                return function(name, *arguments, **options)
            except FileNotFoundError:
                self.exists[path] = False
                raise

        return look

    def listing(self, function):
        def list_folder(name):
            self.refuse_missing(Path(name), *Path(name).parents)
            self.exists = {p: known for p, known in self.exists.items() if p.parent != Path(name)}
            return function(name)

        return list_folder

    def making(self, function):
        def make(name, *arguments, **options):
            path = self.path(name, options)
            self.refuse_missing(*path.parents)
            function(name, *arguments, **options)
            self.exists.pop(path, None)

        return make


@pytest.fixture
def nfs(monkeypatch):
    (cache := NameCache()).install(monkeypatch)
    return cache


@pytest.mark.parametrize("late", [0, 1])
def test_ranks_meet_on_nfs_though_one_looked_for_the_run_too_early(nfs, tmp_path, late):
    run = tmp_path / "new" / "run"
    with concurrent.futures.ThreadPoolExecutor(1) as other_host:
        for path in (*private_folders(run)[::-1], run, run.parent):
            assert not os.path.exists(path)
        early = other_host.submit(meet, run, 1 - late)
        assert not concurrent.futures.wait([early], 0.2).done
        assert (meet(run, late), early.result()) == (b"m", b"m")


def test_groups_of_ranks_meet_in_subfolders_and_leave_no_file(nfs, folder, monkeypatch):
    monkeypatch.setattr(_rendezvous, "_RANKS_PER_FOLDER", 2)
    for _ in range(2):
        all_meet(folder, 5)
    left = private_folders(folder)[1].rglob("*")
    assert sorted(path.name for path in left) == ["ranks-1", "ranks-2"]


@pytest.fixture
def strict_umask():
    before = os.umask(0o077)
    yield
    os.umask(before)


@pytest.mark.parametrize(("mode", "expected"), [(0o755, 0o755), (0o2770, 0o2770), (0o1777, 0o700)])
def test_the_private_folders_take_the_runs_mode_unless_sticky(folder, strict_umask, mode, expected):
    folder.mkdir()
    folder.chmod(mode)
    all_meet(folder)
    assert [stat.S_IMODE(path.stat().st_mode) for path in private_folders(folder)] == [expected] * 2


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
@pytest.mark.parametrize(("mode", "expected"), [(0o755, (1234, 5678)), (0o1777, (0, os.getegid()))])
def test_root_gives_the_private_folders_to_the_runs_owner_unless_sticky(folder, mode, expected):
    folder.mkdir()
    os.chown(folder, 1234, 5678)
    folder.chmod(mode)
    all_meet(folder)
    assert [(p.stat().st_uid, p.stat().st_gid) for p in private_folders(folder)] == [expected] * 2


def test_a_private_folder_that_exists_keeps_its_mode(folder):
    private_folders(folder)[0].mkdir(0o700, parents=True)
    all_meet(folder)
    assert stat.S_IMODE(private_folders(folder)[0].stat().st_mode) == 0o700


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("depth", [0, 1])
def test_a_private_folder_that_is_a_link_is_refused(folder, tmp_path, depth, rank):
    link, elsewhere = private_folders(folder)[depth], tmp_path / "elsewhere"
    link.parent.mkdir(parents=True)
    elsewhere.mkdir()
    (theirs := elsewhere / f"{stem(1, 'dead')}.ask").touch()
    link.symlink_to(elsewhere)
    with pytest.raises(tiepoint.StorageError, match=f"symbolic link.*{link.name}'"):
        meet(folder, rank, timeout=0.1)
    assert list(elsewhere.iterdir()) == [theirs]


def test_the_run_itself_may_be_a_link(folder, tmp_path):
    (tmp_path / "real").mkdir()
    folder.symlink_to(tmp_path / "real")
    all_meet(folder)


def test_stray_files_do_not_stop_rank_zero_and_are_kept(folder):
    (place := private_folders(folder)[1]).mkdir(parents=True)
    files = [f"{stem(rank, 'a')}.ask" for rank in ("x", "", "²", "9" * 100, 7)] + ["\udcff"]
    files += [f"{stem(1, 'b')}.partial", f"{stem(1, 'c')}.ask"]
    folders = [f"{stem(1, 'c')}.answer", f"{stem(1, 'd')}.ask"]
    for name in files:
        (place / name).touch()
    for name in folders:
        (place / name).mkdir()
    (place / f"{stem(1, 'b')}.ask").touch()
    all_meet(folder)
    assert set(os.listdir(place)) == {*files, *folders}


def test_what_other_launches_left_is_removed_after_a_day(folder):
    (place := private_folders(folder)[1]).mkdir(parents=True)
    old, recent = (place / f"{'0' * 16}-1-{name}.ask" for name in ("old", "recent"))
    for path in (old, recent, notes := place / "notes"):
        path.touch()
    for path in (old, notes):
        os.utime(path, (time.time() - 2 * 24 * 3600,) * 2)
    all_meet(folder)
    assert set(place.iterdir()) == {recent, notes}
