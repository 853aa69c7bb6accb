"""A keeper commits the last snapshot of a job that has died."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import tiepoint
from checks import assert_same, weights
from ending import daemon_at, resumed, run, script, sidecar
from models import tiny, tokens
from ranks import command, on_threads
from remote import wait_until
from trainers import names, stopped, trained, trainer

CHAOS = Path(__file__).parents[1] / "jobs" / "rescue_chaos.py"


def test_jobs_that_are_killed_at_random_resume_from_their_last_snapshot(target):
    assert "'rescued'" in command(sys.executable, CHAOS, target, 15, 1).stdout


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("ckpt.snapshot(**at(1)); ckpt.snapshot(**at(2)); die()", ["step-2*"]),
        ("ckpt.snapshot(**at(1)); ckpt.save(**at(2)); die()", ["step-2"]),
        ("ckpt.save(**at(1)); ckpt.snapshot(**at(1)); die()", ["step-1", "step-1-rescued*"]),
        ("ckpt.save(**at(1) | {'name': 'a'}); ckpt.snapshot(**at(2) | {'name': 'a'}); die()",
         ["a", "a-rescued*"]),
        ("ckpt.snapshot(**at(1)); ckpt.close()", ["step-1*"]),
        ("ckpt.snapshot(**at(1))", ["step-1*"]),
        ("ckpt.snapshot(**at(1)); sys.exit(1)", ["step-1*"]),
        ("ckpt.snapshot(**at(1)); ckpt.save_async(**at(2)); ckpt.close()", ["step-2"]),
        ("die()", []),
        ("ckpt.snapshot(**at(1)); raise KeyError", ["step-1*"]),
        ("with ckpt: ckpt.snapshot(**at(1)); sys.exit(3)", ["step-1*"]),
        ("try: ckpt.snapshot(**at(1)); sys.exit(3)\nfinally: ckpt.close()", ["step-1*"]),
        ("ckpt.save(**at(1)); ckpt.snapshot(**at(2)); ckpt.save_async(**at(3, name='step-1'))",
         ["step-1", "step-2*"]),
        ("ckpt.snapshot(**at(1)); ckpt.request_stop()\n"
         "while not ckpt.should_stop(): ckpt.should_save(1)",
         ["step-1*"]),
        # A data loader's worker has the rank's descriptors, and outlives it.
        ("ckpt.snapshot(**at(1))\nif os.fork(): die()\n"
         "os.close(1); os.close(2); time.sleep(3); os._exit(0)",
         ["step-1*"]),
        ("ckpt.snapshot(**at(1))\ntry: ckpt.snapshot('a', 7)\nexcept tiepoint.Error: die()",
         ["step-1*"]),
    ],
)  # fmt: skip
def test_what_is_committed(folder, body, expected):
    run(folder, body)
    assert resumed(folder) == expected
    assert not list(folder.glob(".tiepoint/rescues/*"))


def test_a_kill_just_after_save_async_loses_nothing(target):
    run(target, "ckpt.save_async(**at(1), extra={'large': np.ones(5_000_000)}); die()")
    assert resumed(target) in (["step-1"], ["step-1*"])


def test_the_keeper_outlives_mpirun(folder):
    body = """
        for step in (1, 2): ckpt.snapshot(**at(step))
        ckpt.latest()
        die() if ckpt.rank == 1 else time.sleep(60)"""
    run(folder, body, launcher=["mpirun", "-n", "2"])
    assert resumed(folder) == ["step-2*"]


def test_a_crash_loop_rotates_no_save_away_and_a_later_save_prunes_the_rescue(folder):
    run(folder, "ckpt.save(**at(1)); ckpt.save(**at(2)); ckpt.close()", "keep_last=2")
    for step in (3, 4, 5):
        run(folder, f"ckpt.snapshot(**at({step})); die()", "keep_last=2")
    assert resumed(folder)[:2] == ["step-1", "step-2"]
    assert "rescued" in command("tiepoint", "ls", folder).stdout
    assert "rescued" in command("tiepoint", "show", folder / "latest").stdout
    run(folder, "ckpt.save(**at(6)); ckpt.close()", "keep_last=2")
    assert resumed(folder) == ["step-2", "step-6"]


def test_a_stop_that_was_never_served_commits_the_snapshot_or_warns(folder):
    with tiepoint.Checkpointer(folder, rescue=True) as ckpt:
        ckpt.snapshot("a", {"w": np.ones(2)})
        ckpt.request_stop()
    assert tiepoint.open(folder).latest().rescued
    for rescue in (False, True):
        with (
            pytest.warns(match="asked to stop.*without a save"),
            tiepoint.Checkpointer(folder, rescue=rescue) as ckpt,
        ):
            ckpt.request_stop()


def test_a_keeper_that_dies_costs_a_warning(folder, monkeypatch, tmp_path):
    with sidecar(monkeypatch, tmp_path / "socket") as keeper:
        with tiepoint.Checkpointer(folder, rescue=True) as ckpt:
            ckpt.snapshot("a", {"w": np.ones(2)})
            keeper.kill()
            keeper.wait()
            with pytest.warns(tiepoint.CheckpointWarning, match="keeper has failed"):
                ckpt.snapshot("b", {"w": np.ones(2)})
            ckpt.save_async("c", {"w": np.ones(2)}).result()
        # The next takes its place.
        with (
            sidecar(monkeypatch, tmp_path / "socket"),
            pytest.warns(match="no snapshot of it"),
            tiepoint.Checkpointer(folder) as ckpt,
        ):
            assert ckpt.latest().name == "c"


def test_a_late_rescue_is_fenced(target, monkeypatch):
    with sidecar(monkeypatch) as keeper:
        run(target, f"ckpt.snapshot(**at(9)); os.kill({keeper.pid}, signal.SIGSTOP); die()")
        with tiepoint.Checkpointer(target, timeout=1) as ckpt:
            with pytest.warns(tiepoint.CheckpointWarning, match="did not finish within 1s"):
                assert ckpt.latest() is None
            keeper.send_signal(signal.SIGCONT)
            keeper.terminate()
            assert keeper.wait(60) == 0
            assert ckpt.list() == []


@pytest.mark.parametrize("taken_for_dead", [False, True])
def test_a_job_that_has_outlived_its_daemon_is_still_rescued(tmp_path, taken_for_dead):
    body = """
        ckpt.snapshot(**at(1)); print(flush=True); input()
        ckpt.latest(); ckpt.snapshot(**at(2)); print(flush=True); input(); die()"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as exits:
        with daemon_at(tmp_path) as address:
            words = [sys.executable, "-c", script(f"grpc://{address}/run", body)]
            job = exits.enter_context(subprocess.Popen(words, **pipes))
            exits.callback(job.kill)
            assert job.stdout.readline() == "\n"
        if taken_for_dead:
            with pytest.warns(tiepoint.CheckpointWarning, match="no snapshot of it"):
                assert resumed(tmp_path / "run") == []
        # The new daemon makes these anew, once the job and its keeper have both come back.
        rescues = tmp_path / "run/.tiepoint/rescues"
        for lease in [*rescues.glob("*.job"), *rescues.glob("*.keepers")]:
            lease.unlink()
        exits.enter_context(daemon_at(tmp_path, address))
        print(file=job.stdin, flush=True)
        assert job.stdout.readline() == "\n"
        wait_until(lambda: {path.suffix for path in rescues.iterdir()} == {"", ".job", ".keepers"})
        print(file=job.stdin, flush=True)
        job.wait()
        assert resumed(f"grpc://{address}/run") == ["step-2*"]


def test_ranks_that_take_different_snapshots_are_told(folder):
    def body(ckpt):
        ckpt.snapshot(f"a-{ckpt.rank}", {})
        ckpt.snapshot("b", {})

    with pytest.warns(tiepoint.CheckpointWarning, match="different names or steps"):
        on_threads(folder, 2, body, rescue=True)


def test_what_cannot_work_is_refused_early(ckpt, folder, monkeypatch):
    with pytest.raises(tiepoint.UsageError, match="rescue=True"):
        ckpt.snapshot("a", {})
    huge = {"w": torch.zeros(1).expand(2**42)}
    with tiepoint.Checkpointer(folder, rescue=True) as rescued:
        for call in (lambda: rescued.prepare(huge), lambda: rescued.snapshot("a", huge)):
            with pytest.raises(tiepoint.LimitError, match=r"two snapshots of 17.6 TB.*has only"):
                call()
    monkeypatch.setenv("TIEPOINT_KEEPER", "keeper:7461")
    with pytest.raises(tiepoint.UsageError, match="no keeper's address"):
        tiepoint.Checkpointer(folder, rescue=True)


def test_the_keeper_ends_with_its_job(folder):
    def keepers():
        return Path("/proc/net/unix").read_text().count("@tiepoint-keeper-")

    with tiepoint.Checkpointer(folder, rescue=True) as ckpt:
        ckpt.snapshot("a", {"w": np.ones(2)})
        during = keepers()
    deadline = time.monotonic() + 30
    while keepers() >= during:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    links = (os.path.realpath(path) for path in Path("/proc/self/fd").iterdir())
    assert not any("tiepoint-snapshot" in link for link in links)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_model_and_its_optimizer_are_rescued_as_they_were_at_the_call(folder, overlap):
    def step(model, optimizer):
        model(tokens(0), labels=tokens(0)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    model, other = tiny("mixtral"), tiny("mixtral", seed=1)
    optimizer, fresh = (torch.optim.AdamW(one.parameters()) for one in (model, other))
    with contextlib.suppress(KeyError), tiepoint.Checkpointer(folder, rescue=True) as ckpt:
        ckpt.prepare(model, optimizer=optimizer)
        for number in range(4):
            take = ckpt.save_async if number == 1 else ckpt.snapshot
            take(f"step-{number}", model, optimizer=optimizer, overlap=overlap)
            step(model, optimizer)
        raise KeyError
    with tiepoint.Checkpointer(folder) as ckpt:
        info = ckpt.load("latest", other, optimizer=fresh).info
    assert (info.name, info.rescued, info.nan) == ("step-3", True, [])
    step(other, fresh)
    assert_same(weights(other), weights(model))


@pytest.mark.usefixtures("forget_the_accelerator")
@pytest.mark.parametrize(
    ("options", "step"), [({}, 5), ({"overlap": True}, 5), ({"snapshot_every": 2}, 4)]
)
def test_the_trainer_goes_on_from_its_last_snapshot(folder, tmp_path, options, step):
    def make(seed=0):
        given = {"checkpointer": {"rescue": True} | options}
        return trainer(folder, seed=seed, given=given, save_steps=3, save_total_limit=2)

    expected = trained(trainer(tmp_path / "unbroken"))
    stopped(make(), 6)
    with tiepoint.Checkpointer(folder) as ckpt:
        assert ckpt.latest().name == f"checkpoint-{step}"
    assert_same(trained(make(seed=1), True), expected)
    assert names(folder) == ["checkpoint-6", "checkpoint-8"]


@pytest.mark.usefixtures("forget_the_accelerator")
def test_the_trainer_goes_on_from_a_rescue_whose_name_was_taken(folder, tmp_path):
    def make(seed=0):
        return trainer(folder, seed=seed, given={"checkpointer": {"rescue": True}}, save_steps=3)

    expected = trained(trainer(tmp_path / "unbroken"))
    (folder / "checkpoint-5").mkdir(parents=True)
    (folder / "checkpoint-5" / "notes.txt").touch()
    stopped(make(), 6)
    with tiepoint.Checkpointer(folder) as ckpt:
        assert ckpt.latest().name == "checkpoint-5-rescued"
        ckpt.delete("checkpoint-3")
    assert_same(trained(make(seed=1), True), expected)
