"""What must hold on any file system that two hosts share."""

import contextlib
import os
import socket
import sys
import time
import types
import uuid
from pathlib import Path

import pytest

from bench.testbed import until
from remote import MANY_ROWS, Job

MOUNT = "/mnt/shared"
PORT = 7000
OVERWRITES = int(os.environ.get("TIEPOINT_TEST_OVERWRITES", "200"))


class Client:
    """A host that starts jobs. The test must have an address on the cluster's switch."""

    def __init__(self, host):
        self.host = host
        self.connections = contextlib.ExitStack()
        server = Path(__file__).with_name("job_server.py")
        variables = os.environ | {"MASTER_ADDR": host.address, "OPENBLAS_NUM_THREADS": "1"}
        host.service("jobs", sys.executable, server, PORT, env=variables)

    def start(self, _python, *arguments):
        connection = until(self._connect, f"the job server of {self.host.name}", 600)
        with connection:
            pipe = self.connections.enter_context(connection.makefile("w"))
            answers = self.connections.enter_context(connection.makefile("r"))
        print(*arguments, file=pipe, flush=True)
        return types.SimpleNamespace(stdin=pipe, stdout=answers)

    def job(self, run, **options):
        return Job([self.start]).join(run, **options)

    def _connect(self):
        with contextlib.suppress(ConnectionRefusedError):
            return socket.create_connection((self.host.address, PORT), timeout=300)


class SharedFolderTests:
    """A subclass has the fixture `clients`: two of them, with the file system at MOUNT."""

    @pytest.fixture
    def run(self, clients):
        with clients[0].connections, clients[1].connections:
            yield f"{MOUNT}/{uuid.uuid4().hex}"

    def test_no_load_is_stale_after_an_overwrite(self, clients, run):
        saver, reader = (client.job(run) for client in clients)
        opened = f"int(tiepoint.open({run!r}).load('best').model['w'][0, 0])"
        loads = ["load('best')", "load('latest')", opened]
        for step in range(OVERWRITES):
            saver(f"save('best', {step}, overwrite=True)")
            assert reader(loads[step % 3]) == step
        assert saver.warnings + reader.warnings == []

    def test_a_name_is_seen_to_pass_on_while_its_old_folder_stays(self, clients, run):
        saver, reader = (client.job(run) for client in clients)
        saver("save('start')")
        looks = [
            "load('best')",
            f"tiepoint.open({run!r}).load('best').info.step",
            f"tiepoint.open({run!r}).load('latest').info.step",
            f"next(tiepoint.open({run!r}).follow(ckpt.list()[0], timeout=20)).step",
        ]
        for step, look in enumerate(looks * 2):
            saver(f"save('best', {step})")
            assert reader(look) == step
            assert reader("load('best')") == step
            saver("ckpt.rollback('start').name")
        assert reader("ckpt.latest().name") == "start"

    def test_a_run_that_was_moved_away_and_begun_again_is_seen(self, clients, run):
        saver, reader = clients[0].job(run), Job([clients[1].start])
        for step in range(2):
            saver.join(run)(f"save('a', {step})")
            assert reader(f"tiepoint.open({run!r}).load('a').info.step") == step
            saver(f"ckpt.close() or os.rename({run!r}, {f'{run}-{step}'!r})")

    def test_a_reader_beside_overwrites_gets_a_whole_checkpoint_or_is_told(self, clients, run):
        saver, reader = (client.job(run) for client in clients)
        saver("save('best')")
        last = OVERWRITES // 10
        saver.tell(f"[save('best', step, overwrite=True) for step in range(1, {last + 1})]", 0)
        step, end = 0, time.monotonic() + 600
        while step < last:
            assert time.monotonic() < end
            assert reader("ckpt.latest().step") >= step
            [(loaded, error)] = reader.outcomes("load('best')")
            if error:
                assert "has been deleted or replaced" in error
                continue
            assert loaded >= step
            step = loaded
        assert saver.hear(0)[1] is None
        assert saver.warnings + reader.warnings == []

    def test_a_kill_during_a_save_leaves_the_old_checkpoint_or_the_new(self, clients, run):
        readers = [client.job(run) for client in clients]
        readers[0]("save('best')")
        start = time.monotonic()
        clients[1].job(run)("save('best', overwrite=True)")
        pause, stored, outcomes = (time.monotonic() - start) / 2, 0, []
        for step in range(1, 21):
            victim = clients[step % 2].job(run)
            victim.tell(f"[die_in({pause}), save('best', {step}, overwrite=True)]", 0)
            with contextlib.suppress(ConnectionResetError):
                has_returned = bool(victim.ranks[0].stdout.read())
            found = readers[1 - step % 2]("load('best')")
            assert found == step or (found == stored and not has_returned)
            assert readers[step % 2]("load('latest')") == found
            stored = found
            outcomes.append(found == step)
            # So that the kills gather around the commit.
            pause *= 1.5 ** ((-1 if found == step else 1) / (1 + step / 10))
        assert set(outcomes) == {False, True}

    def test_an_overwrite_that_died_between_its_renames_is_made_good(self, clients, run):
        first, second = (client.job(run) for client in clients)
        for step in range(2):
            first(f"save('best', {step}, overwrite=True)")
        assert second("load('best')") == 1
        first(f"os.rename('{run}/best', '{run}/.tiepoint/replaced/best')")
        assert [second("load('best')"), second("load('latest')")] == [1, 1]
        second("save('best', 2, overwrite=True)")
        assert first("load('best')") == 2

    def test_another_hosts_pin_and_its_end_are_seen(self, clients, run):
        saver, other = clients[0].job(run, keep_last=1), clients[1].job(run)
        saver("save('a')")
        for step in (1, 2):
            other("ckpt.pin('a')")
            assert "pinned" in saver.refused("save('a', 9, overwrite=True)")
            other("ckpt.unpin('a')")
            saver(f"save('a', {step}, overwrite=True)")
        other("ckpt.pin('a')")
        saver("save('b')")
        saver("ckpt.close()")
        assert other("load('a')") == 2

    def test_another_hosts_lease_holds_until_it_ends(self, clients, run):
        check_a_lease(clients[0].job(run), Job([clients[1].start]), run)

    def test_an_overwrite_keeps_the_files_that_another_host_has_added(self, clients, run):
        saver, other = (client.job(run) for client in clients)
        saver("save('best')")
        other(f"os.mkdir('{run}/best/eval')")
        files = [f"{run}/best/tokenizer.json", f"{run}/best/eval/scores"]
        other(f"[__import__('pathlib').Path(file).write_text(file) for file in {files}]")
        for step in (1, 2):
            saver(f"save('best', {step}, overwrite=True)")
        saver("ckpt.close()")
        assert other("load('best')") == 2
        assert saver(f"[open(file).read() for file in {files}]") == files
        assert saver.warnings == []

    def test_a_file_that_is_open_is_pruned_silently_and_cleared_later(self, clients, run):
        job = clients[0].job(run, keep_last=1)
        opened = []
        for name in "abc":
            job(f"save({name!r})")
            opened.append(job(f"os.open('{run}/{name}/model.safetensors', os.O_RDONLY)"))
        job("ckpt.delete('c')")
        job("save('d')")
        assert all(job(f"len(os.read({fd}, 8))") == 8 for fd in opened)
        job(f"[os.close(fd) for fd in {opened}]")
        job("save('e')")
        job("ckpt.close()")
        assert job(f"os.listdir('{run}/.tiepoint/trash')") == []
        assert job.warnings == []

    @pytest.mark.parametrize("early", [0, 1])
    def test_ranks_that_looked_for_a_run_too_early_meet_and_both_write(self, clients, run, early):
        job = Job([client.start for client in clients], MANY_ROWS)
        assert not job(f"os.path.exists({run!r})")
        job.tell(f"join({run!r})", early)
        watcher = Job([clients[early].start])
        until(lambda: watcher(f"os.path.exists('{run}/.tiepoint/rendezvous')"), "the first rank")
        job.tell(f"join({run!r})", 1 - early)
        assert [job.hear(0), job.hear(1)] == [(None, None)] * 2
        assert min(bytes_written_by(job, "save('a')")) > 8 << 20
        assert job("load('a')") == 0
        assert job.warnings == []

    def test_two_hosts_share_no_block_of_a_file(self, clients, run):
        job = Job([client.start for client in clients]).join(run)
        size, cut = 20 << 20, (9 << 20) + (80 << 10)
        own = f"np.ones([{cut}, {size - cut}][rank], np.uint8), [{size}], [rank * {cut}]"
        first, _ = bytes_written_by(job, f"ckpt.save('a', {{'w': tiepoint.Shard({own})}}).name")
        block = job(f"os.stat('{run}/a/model.safetensors').st_blksize")
        assert block > 64 << 10
        assert abs(first - cut) < block
        # The rest is the manifest, and what wakes threads.
        assert first % block < 32 << 10


def bytes_written_by(job, line):
    before = job.outcomes("written()")
    job(line)
    return [now[0] - then[0] for now, then in zip(job.outcomes("written()"), before, strict=True)]


def check_a_lease(saver, reader, run):
    saver("save('a')")
    reader(f"globals().update(commits=tiepoint.open({run!r}).follow())")
    assert reader("next(commits).name") == "a"
    saver("save('b')")
    assert saver("ckpt.prune(1) or names()") == ["a", "b"]
    reader("commits.close()")
    assert saver("ckpt.prune(1) or names()") == ["b"]
