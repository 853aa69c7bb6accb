"""Readers keep their checkpoints, and runs their saves and pruning, whatever others do there."""

import concurrent.futures
import os
import resource
import subprocess
import sys
import tempfile
import threading
import warnings
from pathlib import Path

import pytest

import programs
import tiepoint
from ranks import command
from runs import (
    by_both_routes,
    calling,
    eventually,
    leftovers,
    names,
    save,
    state,
    unprivileged,
    value_of,
)

NOBODY = 65534


@pytest.fixture
def many_descriptors():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 8192)), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.parametrize("kind", [tiepoint.Checkpointer, tiepoint.open])
def test_a_checkpoint_with_optimizer_state_is_not_pruned_during_its_load(target, kind, monkeypatch):
    import torch

    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    with tiepoint.Checkpointer(target, keep_last=1) as trainer:
        trainer.save("old", model, optimizer=optimizer)
        judge = tiepoint._load.load._Plan.judge_unused_state

        # No code of the caller's runs between the probing load and the real one.
        def prune_and_judge(*arguments):
            trainer.save("new", model, optimizer=optimizer)
            judge(*arguments)

        monkeypatch.setattr(tiepoint._load.load._Plan, "judge_unused_state", prune_and_judge)
        evaluator = kind(target)
        try:
            evaluator.load("old", model, optimizer=optimizer)
            assert names(target) == ["old", "new"]
            trainer.save("newest", model, optimizer=optimizer)
            assert eventually(lambda: names(target) == ["newest"])
        finally:
            if isinstance(evaluator, tiepoint.Checkpointer):
                evaluator.close()


def test_the_last_of_several_hundred_readers_keeps_its_checkpoint(target, many_descriptors):
    count, opened = 300, threading.Semaphore(0)
    most_may_go, last_may_go = threading.Event(), threading.Event()

    def read(may_go):
        def pause(name):
            opened.release()
            assert may_go.wait(120)
            return name

        model = state(0)
        tiepoint.open(target, timeout=60).load("old", model, rename=pause)
        return model["w"][0]

    with (
        tiepoint.Checkpointer(target, keep_last=1) as trainer,
        concurrent.futures.ThreadPoolExecutor(count) as pool,
    ):
        trainer.save("old", state(7))
        try:
            readers = []
            for may_go in [most_may_go] * (count - 1) + [last_may_go]:
                readers.append(pool.submit(read, may_go))
                assert opened.acquire(timeout=60), readers[-1].result(0)
            most_may_go.set()
            assert {reader.result() for reader in readers[:-1]} == {7}
            trainer.save("new", state(8))
            assert names(target) == ["old", "new"]
        finally:
            most_may_go.set()
            last_may_go.set()
        assert readers[-1].result() == 7
        trainer.save("newest", state(9))
        assert eventually(lambda: names(target) == ["newest"])


def test_a_reader_through_a_link_holds_off_pruning_where_the_link_leads(folder, tmp_path):
    folder.mkdir()
    (folder / "start").symlink_to(save(tmp_path / "base", "old").path)

    def prune(name):
        save(tmp_path / "base", "new", keep_last=1, overwrite=True)
        return name

    tiepoint.open(folder).load("start", state(1), rename=prune)
    assert names(tmp_path / "base") == ["old", "new"]


def work_beside_unreadable_folders(root):
    for target, run in by_both_routes(root):
        for name, mode in [("logs", 0), ("wandb", 0o444), ("tmp", 0o111), ("lost+found", 0)]:
            (run / name).mkdir(mode, parents=True)
        (run / "results").mkdir()
        (run / "results/state").mkdir(0)
        (run / "shortcut").symlink_to("logs/today")
        (run / "loop").symlink_to("loop")
        with tiepoint.Checkpointer(target, keep_last=1) as ckpt:
            assert (ckpt.latest(), ckpt.list()) == (None, [])
            ckpt.save("step-1", state(1))
            newest = ckpt.save("step-2", state(2))
            assert (ckpt.latest(), value_of(ckpt)) == (newest, 2)
            assert eventually(lambda ckpt=ckpt, newest=newest: ckpt.list() == [newest])
        assert len(programs.run("ls", target).stdout.splitlines()) == 2
        command("chmod", "-R", "u+rwX", run)


def test_an_unreadable_folder_in_the_run_does_not_matter(tmp_path):
    unprivileged(work_beside_unreadable_folders, tmp_path)


def work_beside_an_unreadable_checkpoint(root):
    for target, run in by_both_routes(root):
        save(target, "step-1", "final")
        for closed in (run / "final", run / "final/tiepoint.json"):
            closed.chmod(0)
            with tiepoint.Checkpointer(target, keep_last=1) as ckpt:
                with pytest.raises(tiepoint.Error, match="final.*[Pp]ermission denied"):
                    ckpt.latest()
                assert [info.name for info in ckpt.list() if info.damage] == ["final"]
                ckpt.save("step-2", state(2), overwrite=True)
                assert value_of(ckpt, "step-2") == 2
            closed.chmod(0o755)
        assert names(target) == ["final", "step-2"]


def test_an_unreadable_checkpoint_matters_to_latest_but_not_to_a_save(tmp_path):
    unprivileged(work_beside_an_unreadable_checkpoint, tmp_path)


def fail_to_prune(root):
    for target, run in by_both_routes(root):
        save(target, "step-0")
        (run / "step-0").chmod(0o555)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            save(target, "step-1", "step-2", "step-3", keep_last=1)
        (message,) = [str(warning.message) for warning in caught]
        assert all(words in message for words in ("prune", "step-0", "Permission denied")), message
        assert names(target) == ["step-0", "step-3"]
        (run / "step-0").chmod(0o755)
        save(target, "step-4", keep_last=1)
        assert names(target) == ["step-4"]


def test_a_prune_that_fails_reaches_the_user_once_with_the_cause(tmp_path):
    unprivileged(fail_to_prune, tmp_path)


def train_as_nobody(folder, scratch):
    save(scratch, "a")  # This imports what is needed, which may lie in root's home folder.
    os.setgroups([])
    os.setgid(NOBODY)
    os.setuid(NOBODY)
    save(folder, "a", "b", "c")
    print(flush=True)
    sys.stdin.read()
    save(folder, "d", "e", "e", keep_last=1, overwrite=True)
    with tiepoint.Checkpointer(folder) as ckpt:
        ckpt.pin("e")
        ckpt.unpin("e")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as two users")
def test_the_owner_goes_on_pruning_after_root_has_been_in_the_run(tmp_path):
    with tempfile.TemporaryDirectory() as top:
        os.chown(top, NOBODY, NOBODY)
        folder, pipe = Path(top, "run"), subprocess.PIPE
        with subprocess.Popen(
            calling(train_as_nobody, folder, tmp_path), stdin=pipe, stdout=pipe
        ) as owner:
            owner.stdout.readline()
            umask = os.umask(0o077)
            try:
                for deed in ("verify", "pin", "unpin", "rm"):
                    programs.run(deed, folder / "a")
                value_of(tiepoint.open(folder))
                with tiepoint.Checkpointer(folder) as ckpt:
                    value_of(ckpt)
            finally:
                os.umask(umask)
        assert (owner.returncode, names(folder), leftovers(folder)) == (0, ["e"], [])
        assert {path.lstat().st_uid for path in folder.rglob("*")} == {NOBODY}


RANKS = 200


def be_a_rank(folder, rank, timeout=60):
    job = {"rank": rank, "world_size": RANKS, "job_id": "j", "timeout": timeout}
    with tiepoint.Checkpointer(folder, **job) as ckpt:
        return ckpt.save("a", state(1)).world_size


def be_rank_zero(folder, hard_limit, timeout=60):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, int(hard_limit)))
    be_a_rank(folder, 0, int(timeout))


def test_rank_zero_serves_more_ranks_than_its_soft_limit_on_descriptors(folder, many_descriptors):
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with concurrent.futures.ThreadPoolExecutor(RANKS) as pool:
        first = pool.submit(command, *calling(be_rank_zero, folder, hard_limit))
        assert set(pool.map(be_a_rank, [folder] * RANKS, range(1, RANKS))) == {RANKS}
        first.result()


def test_a_hard_limit_on_descriptors_is_named(folder):
    errors = command(*calling(be_rank_zero, folder, 256, 1), check=False).stderr
    assert "file descriptors" in errors and "ulimit" in errors
