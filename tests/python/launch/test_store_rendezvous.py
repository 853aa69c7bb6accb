"""Ranks meet in a launcher's store, whatever earlier launches left there."""

import concurrent.futures
import os
import subprocess
import sys
import threading
import time

import pytest
from torch.distributed import PrefixStore, TCPStore

import tiepoint
from tiepoint import _native
from tiepoint._launch import job as _job, launchers as _launch, rendezvous as _rendezvous


@pytest.fixture
def server():
    yield (store := TCPStore("127.0.0.1", 0, is_master=True))
    # A later board ends the threads of rank 0s whose offers nobody took.
    for key in store.list_keys():
        if key.endswith("/board"):
            store.set(key, "{}")
    for thread in reposting():
        thread.join()


@pytest.fixture
def pool():
    with concurrent.futures.ThreadPoolExecutor(8) as executor:
        yield executor


def reposting():
    return [thread for thread in threading.enumerate() if thread.name == "tiepoint-rendezvous"]


def launch(server, world_size):
    """A function for each rank of a new launch, which meets the others."""

    def process(rank):
        store = PrefixStore("", server)

        def meet(message=b"", target="run", job_id="", timeout=60):
            arguments = target, job_id, rank, world_size, timeout
            return _rendezvous.through_store(lambda: store, *arguments)(message)

        return meet

    return [process(rank) for rank in range(world_size)]


def rank_zero(server, script):
    """Starts rank 0 of 2 as a process under an agent's store."""
    variables = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_PORT": str(server.port)}
    environment = os.environ | variables | {"TORCHELASTIC_USE_AGENT_STORE": "True"}
    words = [sys.executable, "-c", f"import os, tiepoint\n{script}"]
    return subprocess.Popen(words, env=environment, stdout=subprocess.PIPE, text=True)


def test_a_dead_rank_zeros_message_is_not_believed(server, folder):
    with rank_zero(server, f"ckpt = tiepoint.Checkpointer({str(folder)!r}); os._exit(0)") as dead:
        assert dead.wait() == 0
    with pytest.raises(tiepoint.TimeoutError, match="rank 0 did not"):
        launch(server, 2)[1](target=str(folder), timeout=0.2)
    zero, one = launch(server, 2)
    assert (zero(b"new"), one()) == (b"new", b"new")


def test_the_failure_of_a_rank_zero_that_is_exiting_reaches_a_late_rank(server, folder):
    script = f"""
try:
    tiepoint.Checkpointer({str(folder)!r}, coordinator="no port")
except tiepoint.UsageError:
    print(flush=True)
"""
    with rank_zero(server, script) as failed:
        failed.stdout.readline()
        options = _native.JobOptions()
        with pytest.raises(tiepoint.UsageError, match="rank 0.*no port"):
            _job.join(str(folder), _launch.Launch(1, 2, store=lambda: server), options, 60)
    assert failed.returncode == 0


def test_rank_zero_waits_for_nobody_and_meetings_keep_their_order(server):
    zero, *others = launch(server, 3)
    messages = [b"\x00\xff", b"second", b"third"]
    assert [zero(message) for message in messages] == messages
    for rank in others:
        assert [rank() for _ in messages] == messages


def test_rank_zero_answers_while_its_job_waits_on_the_same_connection(server, pool):
    zero, one = launch(server, 2)[0], launch(connection := server.clone(), 2)[1]
    zero(b"m")
    late = pool.submit(lambda: (time.sleep(0.1), one(timeout=20), connection.set("barrier", "")))
    server.wait(["barrier"])
    assert late.result()[1] == b"m"


def test_half_finished_meetings_leave_no_growing_litter(server):
    before = server.num_keys()
    for restart in range(5):
        zero, one, _ = launch(server, 3)
        message = str(restart).encode()
        assert (zero(message), one(), zero(b"never taken")) == (message, message, b"never taken")
    zero, *others = launch(server, 3)
    assert [zero(b"last")] + [rank() for rank in others] == [b"last"] * 3
    for thread in reposting():
        thread.join()
    assert server.num_keys() == before + 2


def test_a_worker_that_outlived_its_launch_does_not_join_the_next(server):
    zero, orphan = launch(server, 2)
    assert zero(b"old") == orphan()
    zero, one = launch(server, 2)
    zero(b"a"), zero(b"b")
    with pytest.raises(tiepoint.TimeoutError, match="earlier launch"):
        orphan(timeout=0.5)
    assert (one(), one()) == (b"a", b"b")


def test_a_rank_that_gave_one_meeting_up_comes_to_the_next(server):
    zero, one = launch(server, 2)
    with pytest.raises(tiepoint.TimeoutError):
        one(timeout=0.01)
    zero(b"missed"), zero(b"next")
    assert one() == b"next"


@pytest.mark.parametrize("argument", ["target", "job_id"])
def test_threads_that_come_in_another_order_are_not_mixed_up(server, pool, argument):
    zero, one = launch(server, 2)
    pool.submit(zero, b"a", **{argument: "a"}).result()
    early = pool.submit(one, **{argument: "b"})
    assert not concurrent.futures.wait([early], 0.2).done
    assert pool.submit(one, **{argument: "a"}).result() == b"a"
    pool.submit(zero, b"b", **{argument: "b"}).result()
    assert early.result() == b"b"


def test_ranks_may_spell_the_target_differently(server, pool):
    zero, one = launch(server, 2)
    zero(b"a", "/mnt/a"), zero(b"b", "/mnt/b")
    assert one(target="/net/a") == b"a"
    assert pool.submit(one, target="/net/b", timeout=2).result() == b"b"


def test_rank_zeros_requests_do_not_grow_with_the_world(server):
    class Counting:
        def __init__(self):
            self.requests = []

        def __getattr__(self, name):
            self.requests.append(name)
            return getattr(server, name)

    def requests(world_size):
        store = Counting()
        _rendezvous.through_store(lambda: store, "run", str(world_size), 0, world_size, 60)(b"m")
        return store.requests

    assert requests(16_384) == requests(2)


def test_a_restart_with_the_same_job_id_does_not_meet_a_leftover_rank(server, served, monkeypatch):
    def checkpointer(rank, store):
        monkeypatch.setattr(_launch, "detect", lambda: _launch.Launch(rank, 2, store=lambda: store))
        return tiepoint.Checkpointer(served, job_id="same", timeout=20)

    old, new = PrefixStore("", server), PrefixStore("", server)
    with (
        checkpointer(0, old),
        checkpointer(0, new) as zero,
        checkpointer(1, new) as one,
        concurrent.futures.ThreadPoolExecutor(2) as pool,
    ):
        assert list(pool.map(lambda ckpt: ckpt.latest(), (zero, one))) == [None, None]


def test_a_checkpointer_of_one_rank_alone_does_not_use_the_store(server, folder, monkeypatch):
    monkeypatch.setattr(_launch, "detect", lambda: _launch.Launch(1, 2, store=lambda: server))
    before = server.num_keys()
    with tiepoint.Checkpointer(folder, rank=0, world_size=1) as ckpt:
        assert ckpt.latest() is None
    assert server.num_keys() == before
