"""Ranks and writers on hosts of their own, joined by links of 800 Mbit/s."""

import hashlib
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import tiepoint
from bench.network import PORT, Network, answer, tell
from ranks import command
from remote import Job

JOB = Path(__file__).parents[1] / "jobs" / "told_job.py"
BYTES = 96_000_000
SPREAD_JOB, SPREAD_BYTES = JOB.with_name("spread_job.py"), 135_268_352


@pytest.fixture
def network():
    with Network(800) as network:
        yield network


def launch(hosts, target, coordinator="", job=JOB):
    environment = os.environ | {"TIEPOINT_TOKEN": "secret"}
    ranks = [
        host.start(sys.executable, job, target, rank, len(hosts), coordinator, env=environment)
        for rank, host in enumerate(hosts)
    ]
    assert outcomes(ranks) == {"joined"}
    return ranks


def outcomes(ranks):
    return {answer(rank) for rank in ranks}


def call(ranks, line):
    tell(ranks, line)
    return outcomes(ranks)


def received_during(hosts, ranks, line):
    """What each host receives, as a share of the tensor."""
    before = [host.received() for host in hosts]
    assert call(ranks, line) == {"ok"}
    return [(host.received() - start) / BYTES for host, start in zip(hosts, before, strict=True)]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def fingerprint(folder):
    file = folder / "model.safetensors"
    return hashlib.sha256(file.read_bytes()).digest()


class Cluster:
    """A coordinator that does not write, and two ranks."""

    def __init__(self, network, root):
        self.network, self.root = network, root
        self.coordinator = network.add_host()
        self.coordinator.daemon(root, "--coordinate-only")
        self.address = f"{self.coordinator.address}:{PORT}"
        self.writers = {}
        self.rank_hosts = [network.add_host(), network.add_host()]
        self.ranks = launch(self.rank_hosts, f"grpc://{self.address}/run")

    def add_writer(self, host=None):
        host = host or self.network.add_host()
        self.writers[host] = host.daemon(self.root, f"--writer-of={self.address}")
        return host

    def begin_save(self, name, writer):
        """Returns when the writer is in the middle of its share."""
        before = writer.received()
        tell(self.ranks, f"save {name} columns")
        wait_until(lambda: writer.received() > before + BYTES / 8)


@pytest.fixture
def cluster(network, tmp_path):
    return Cluster(network, tmp_path)


def test_writers_share_the_bytes_evenly_and_commit_the_same(cluster, tmp_path):
    for count in range(1, 5):
        cluster.add_writer()
        hosts = [cluster.coordinator, *cluster.writers]
        coordinator, *writers = received_during(hosts, cluster.ranks, f"save {count} columns")
        assert coordinator < 0.001
        assert writers == pytest.approx([1 / count] * count, abs=0.07)
        assert fingerprint(tmp_path / f"run/{count}") == fingerprint(tmp_path / "run/1")
    assert call(cluster.ranks, "load 4 replica") == {"ok"}


@pytest.mark.parametrize("fault", ["kill", "cut", "freeze"])
def test_a_lost_writers_save_is_committed_by_the_others(cluster, tmp_path, fault):
    cluster.add_writer()
    victim = cluster.add_writer()
    cluster.begin_save("a", victim)
    if fault == "cut":
        victim.set_connected(False)
    else:
        cluster.writers[victim].send_signal(signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
    assert outcomes(cluster.ranks) == {"ok"}

    def stamps():
        return {path: path.stat().st_ctime_ns for path in (tmp_path / "run/a").rglob("*")}

    committed = stamps()
    if fault != "kill":
        victim.set_connected(True)
        cluster.writers[victim].send_signal(signal.SIGCONT)
        # Once it takes part again, it is done with all that it had in hand.
        names = iter(range(1000))
        wait_until(
            lambda: (
                received_during([victim], cluster.ranks, f"save {next(names)} columns")[0] > 0.45
            )
        )
    assert stamps() == committed
    assert call(cluster.ranks, "load a replica") == {"ok"}
    assert not list((tmp_path / "run/.tiepoint/staging").iterdir())


def test_losing_the_only_writer_fails_every_rank_cleanly(cluster, tmp_path):
    only = cluster.add_writer()
    cluster.begin_save("a", only)
    cluster.writers[only].kill()
    for outcome in outcomes(cluster.ranks):
        assert "writer" in outcome
    assert tiepoint.open(tmp_path / "run").list() == []
    cluster.add_writer()
    assert call(cluster.ranks, "save a columns") == {"ok"}


def test_a_writer_with_another_folder_at_the_same_path_is_refused(cluster, tmp_path, capfd):
    stranger = cluster.network.add_host()
    stranger.hide(tmp_path)
    cluster.add_writer(stranger)
    assert cluster.writers[stranger].wait(30) == 1
    assert "is not the store of the coordinator" in capfd.readouterr().err


def test_without_a_daemon_each_host_that_shares_the_folder_writes(network, tmp_path):
    first, second = network.add_host(), network.add_host()
    ranks = launch([first, first, second, second], tmp_path / "run", f"{first.address}:{PORT}")

    # Each host writes half, and has half of the columns of that.
    shares = received_during([first, second], ranks, "save a columns")
    assert shares == pytest.approx([0.25, 0.25], abs=0.04)
    assert max(received_during([first, second], ranks, "save b replica")) < 0.001
    assert max(received_during([first, second], ranks, "load a replica")) < 0.001
    assert fingerprint(tmp_path / "run/a") == fingerprint(tmp_path / "run/b")


def test_a_host_that_does_not_share_it_saves_and_loads_through_rank_0(network, tmp_path, capfd):
    first, second = network.add_host(), network.add_host()
    second.hide(tmp_path)
    ranks = launch([first, second], tmp_path / "run", f"{first.address}:{PORT}")

    shares = received_during([first, second], ranks, "save a columns")
    assert shares == pytest.approx([0.5, 0], abs=0.04)
    assert received_during([second], ranks, "load a replica") == pytest.approx([1], abs=0.04)
    tiepoint.open(tmp_path / "run").verify("a")
    [warning] = [line for line in capfd.readouterr().err.splitlines() if "Warning: " in line]
    assert "the host of rank 1 has no writer" in warning
    assert "a writer must see the same files" in warning


def contents(folder):
    """All that is committed, but for the manifest, which has the time."""
    files = (path for path in folder.rglob("*.*") if path.name != "tiepoint.json")
    return {path.name: hashlib.sha256(path.read_bytes()).digest() for path in files}


@pytest.mark.parametrize("daemon", [False, True], ids=["folder", "daemon"])
def test_bytes_stay_on_their_host(network, tmp_path, daemon):
    hosts = [network.add_host() for _ in range(4)]
    address, placed = f"{hosts[0].address}:{PORT}", [hosts[rank // 2] for rank in range(8)]
    if daemon:
        hosts[0].daemon(tmp_path)
        for host in hosts[1:]:
            host.daemon(tmp_path, f"--writer-of={address}")
        ranks = launch(placed, f"grpc://{address}/run", job=SPREAD_JOB)
    else:
        ranks = launch(placed, tmp_path / "run", address, SPREAD_JOB)
    for kind in ("rows", "hybrid", "tensor", "flat"):
        crossing = sum(received_during(hosts, ranks, f"{kind} {kind}")) * BYTES
        assert crossing < 0.02 * SPREAD_BYTES, kind
        assert contents(tmp_path / "run" / kind) == contents(tmp_path / "run/rows")


def test_random_shardings_on_random_hosts_commit_the_same_bytes(network, tmp_path):
    hosts, chosen = [network.add_host() for _ in range(4)], random.Random(12)
    for count in (1, 2, 4):
        placed = [hosts[rank % count] for rank in range(8)]
        chosen.shuffle(placed)
        ranks = launch(placed, tmp_path / "run", f"{placed[0].address}:{PORT + count}", SPREAD_JOB)
        for number in range(3):
            assert call(ranks, f"{count}-{number} {chosen.randrange(1000)}") == {"ok"}
            assert contents(tmp_path / f"run/{count}-{number}") == contents(tmp_path / "run/1-0")
        for rank in ranks:
            rank.stdin.close()
        assert [rank.wait(60) for rank in ranks] == [0] * 8
    stored = load_file(tmp_path / "run/1-0/model.safetensors")
    values = np.concatenate([stored[f"w{number}"].ravel() for number in range(4)])
    assert np.array_equal(values, np.arange(SPREAD_BYTES // 8))


def test_a_writer_may_advertise_an_ipv6_address_without_brackets(network, tmp_path):
    host, address = network.add_host(), f"127.0.0.1:{PORT}"
    host.daemon(tmp_path, "--coordinate-only")
    options = ["--listen=[::1]:0", f"--writer-of={address}", "--advertise=::1"]
    assert answer(host.start("tiepointd", f"--root={tmp_path}", *options))
    job = Job([host.start]).join(f"grpc://{address}/run", transport="grpc")
    job("save('a')")
    assert job("load()") == 0


@pytest.mark.parametrize(("seed", "mode"), list(enumerate(["folder", "daemon", "apart"])))
def test_whole_hosts_are_lost_at_random(tmp_path, seed, mode):
    rounds = os.environ.get("TIEPOINT_TEST_LOSSES", "7")
    words = [sys.executable, JOB.with_name("host_chaos.py"), tmp_path / "run", rounds, seed, mode]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    seen = command(*words, timeout=60 * int(rounds), env=environment).stdout
    print(seen)
    assert "'two of a group'" in seen
