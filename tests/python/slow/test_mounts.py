"""Ranks and daemons on mounts that behave unlike a local disk. tests/mounts/mount.h has how."""

import functools
import os

import pytest

import tiepoint
from bench.network import PORT, Network, answer
from remote import MANY_ROWS, Job, bytes_written, stopped, wait_until

SHARE = MANY_ROWS * 1200 * 8 / 3


class Site:
    """Hosts that mount one folder."""

    def __init__(self, network, folder):
        self.network, self.folder = network, folder
        self.root = folder / "mount"
        self.root.mkdir()
        self.run = self.root / "run"
        self.first = network.add_host()

    def switch_on(self, *quirks, view="main"):
        (self.folder / view).mkdir(exist_ok=True)
        for quirk in quirks:
            (self.folder / view / quirk).touch()

    def start(self, *command, host=None, view="main", **variables):
        double = {
            "LD_PRELOAD": os.environ["TIEPOINT_TEST_MOUNT_DOUBLE"],
            "MOUNT_DOUBLE_ROOT": str(self.root),
            "MOUNT_DOUBLE_SWITCHES": str(self.folder / view),
            "TIEPOINT_TOKEN": "secret",
        }
        return (host or self.first).start(*command, env=os.environ | double | variables)

    def job(self, hosts=1, rows=4, view="main"):
        """One rank on each host."""
        places = [self.first, *(self.network.add_host() for _ in range(hosts - 1))]
        start = functools.partial(self.start, view=view, MASTER_ADDR=self.first.address)
        return Job([functools.partial(start, host=host) for host in places], rows)

    def daemon(self, *options, listen=f"127.0.0.1:{PORT}"):
        process = self.start("tiepointd", f"--root={self.root}", f"--listen={listen}", *options)
        assert answer(process)
        return process


@pytest.fixture
def site(tmp_path):
    with Network(10_000) as network:
        yield Site(network, tmp_path.resolve())


def writers_of_a_save(job, name):
    before = [bytes_written(rank) for rank in job.ranks]
    job(f"save({name!r})")
    return [bytes_written(rank) > at + SHARE for rank, at in zip(job.ranks, before, strict=True)]


def test_the_double_hides_a_name_until_its_folder_is_read(site):
    site.switch_on("cached-absence")
    job, system = site.job(), "__import__('os')"
    look = f"{system}.path.exists({str(site.run)!r})"
    assert not job(look)
    site.run.mkdir()
    assert not job(look)
    job(f"{system}.listdir({str(site.root)!r})")
    assert job(look)


def test_hosts_that_looked_for_a_run_too_early_have_their_writers(site):
    site.switch_on("cached-absence")
    job = site.job(hosts=2, rows=MANY_ROWS)
    assert not job(f"__import__('os').path.exists({str(site.run)!r})")
    job.join(site.run, coordinator=f"{site.first.address}:{PORT}")
    for name in "ab":
        assert writers_of_a_save(job, name) == [True, True]
        assert job(f"load({name!r})") == 0
    assert job.warnings == []


@pytest.mark.parametrize("early", [0, 1])
def test_ranks_meet_in_a_folder_whose_absences_are_cached(site, early):
    site.switch_on("cached-absence")
    job = site.job(hosts=2)
    assert not job(f"__import__('os').path.exists({str(site.run)!r})")
    job.tell(f"join({str(site.run)!r})", early)
    wait_until((site.run / ".tiepoint/rendezvous").exists)
    job.tell(f"join({str(site.run)!r})", 1 - early)
    assert [job.hear(0), job.hear(1)] == [(None, None)] * 2
    job("save('a')")
    assert job.warnings == []


def test_another_hosts_pin_is_seen(site):
    site.switch_on("cached-absence")
    job = site.job().join(site.run, keep_last=1)
    job("save('a')")
    job("save('a', 1, overwrite=True)")
    site.job().join(site.run)("ckpt.pin('a')")
    assert "pinned" in job.refused("save('a', 2, overwrite=True)")
    job("save('b')")
    assert job("load('a')") == 1


def test_where_whole_files_are_uploaded_rank_0_writes_alone_with_one_warning(site):
    site.switch_on("whole-files")
    job = site.job(hosts=2, rows=MANY_ROWS).join(site.run)
    for name in "ab":
        writers = writers_of_a_save(job, name)
        tiepoint.open(site.run).verify(name)
        assert writers == [True, False]
    [warning] = job.warnings
    assert "does not keep what two hosts write to one file" in warning


def test_a_mount_that_loses_writes_only_after_the_probe_is_noticed_at_the_commit(site):
    job = site.job(hosts=2, rows=MANY_ROWS).join(site.run)
    assert writers_of_a_save(job, "a") == [True, True]
    site.switch_on("whole-files")
    job("save('b')")
    tiepoint.open(site.run).verify("b")
    assert writers_of_a_save(job, "c") == [True, False]
    tiepoint.open(site.run).verify("c")
    [warning] = job.warnings
    assert "has not kept what a writer wrote" in warning
    assert "with one writer" in warning


def test_a_mount_that_cannot_rename_a_folder_is_refused_before_any_data(site):
    site.switch_on("fixed-folders")
    job = site.job(rows=MANY_ROWS).join(site.run)
    [warning] = job.take_warnings()
    assert "renaming a folder" in warning
    before = bytes_written(job.ranks[0])
    assert "renaming a folder" in job.refused("save('a')")
    assert bytes_written(job.ranks[0]) < before + SHARE / 100


def test_a_save_under_way_on_another_mount_of_the_host_is_not_cleared(site):
    site.switch_on("second-mount", view="second")
    site.daemon("--coordinate-only")
    writer = site.daemon(f"--writer-of=127.0.0.1:{PORT}", listen="127.0.0.1:0")
    slow = site.job().join(f"grpc://127.0.0.1:{PORT}/run")
    other = site.job(view="second").join(site.run)
    slow("save('a')")
    with stopped(writer):
        slow.tell("save('b', 1)", 0)
        wait_until(lambda: list(site.run.glob(".tiepoint/staging/*/*.safetensors")))
        [staging] = site.run.glob(".tiepoint/staging/*")
        other("save('c')")
        assert staging.exists()
    assert slow.hear(0) == (None, None)
    assert other("load('b')") == 1


def test_an_overwrite_without_rename_flags_keeps_a_users_files(site):
    site.switch_on("no-rename-flags", "cached-absence")
    job = site.job().join(site.run)
    job("save('best')")
    (site.run / "best/eval").mkdir()
    files = [site.run / "best/tokenizer.json", site.run / "best/eval/scores"]
    for file in files:
        file.write_text(file.name)
    for step in (1, 2):
        job(f"save('best', {step}, overwrite=True)")
        assert job("load('best')") == step
    job("ckpt.close()")
    assert [file.read_text() for file in files] == [file.name for file in files]
    assert job.warnings == []


def test_a_writer_may_advertise_an_ipv6_address_without_brackets(site):
    site.daemon("--coordinate-only")
    site.daemon(f"--writer-of=127.0.0.1:{PORT}", "--advertise=::1", listen="[::1]:0")
    job = site.job().join(f"grpc://127.0.0.1:{PORT}/run", transport="grpc")
    job("save('a')")
    assert job("load()") == 0


def test_a_name_that_only_the_systems_resolver_knows_is_found(site):
    site.switch_on("private-name")
    address = f"node.invalid:{PORT}"
    site.daemon("--coordinate-only")
    site.daemon(f"--writer-of={address}", "--advertise=node.invalid", listen="127.0.0.1:0")
    job = site.job().join(f"grpc://{address}/run", transport="grpc")
    job("save('a')")
    assert site.start("tiepoint", "verify", f"grpc://{address}/run/a").wait(60) == 0
